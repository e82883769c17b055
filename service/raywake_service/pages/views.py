"""A run as the API and the pages give it."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from raywake.storage.path import StoragePath
from raywake.storage.run_layout import LOGS
from raywake_service.config.redaction import redact
from raywake_service.jobs.info import JobInfo
from raywake_service.runs.posthoc_scores import Sweep, read_sweeps
from raywake_service.runs.run import Run

LOG_FILES, LOG_BYTES = 3, 2**16


class Summary(BaseModel):
    name: str
    path: str
    status: Literal["pending", "running", "finished", "stopped", "failed", "unreadable"]
    error: str | None = None
    task: str | None = None
    step: int = 0
    monitor: str | None = None
    best_step: int | None = None
    best_score: float | None = None
    job: JobInfo | None = Field(None, description="Its latest job, if the cluster remembers one.")

    @classmethod
    def of(cls, name: str, run: Run, **more: Any) -> Self:
        monitor = run._config.monitor
        return cls(
            name=name,
            path=run.path,
            status=run.status,
            error=run._record.error,
            task=run._config.task.name,
            step=run.step,
            monitor=monitor,
            best_step=run.best_step,
            best_score=run.checkpoint("best").score(monitor) if run.checkpoints else None,
            **more,
        )


class Kept(BaseModel):
    step: int
    path: str
    best: bool
    weights: list[str]
    metrics: dict[str, float | None]


class Details(Summary):
    config: dict[str, Any] | None = None
    checkpoints: list[Kept] = []
    test: dict[str, float | None] | None = Field(None, description="Of the best checkpoint, at the end.")
    sweeps: list[Sweep] = []


class Log(BaseModel):
    name: str
    text: str
    cut: bool = Field(default=False, description="If true, this is only its end.")


def details(name: str, run: Run) -> Details:
    best = run.best_step
    kept = [
        Kept(
            step=item.step,
            path=item.path,
            best=item.step == best,
            weights=[*item.weights],
            metrics={**item.metrics},
        )
        for item in run.checkpoints
    ]
    record = run._record
    return Details.of(
        name, run, config=record.config, checkpoints=kept, test=record.test, sweeps=read_sweeps(run._folder)
    )


def end_of_log(name: str, text: str) -> Log:
    cut = len(text) >= LOG_BYTES
    return Log(name=name, text=redact(text)[-LOG_BYTES:].partition("\n")[2] if cut else redact(text), cut=cut)


def stored_logs(run: StoragePath) -> list[Log]:
    """The latest, first."""
    logs, files = [], [(name, info) for name, info in (run / LOGS).entries().items() if info.is_file]
    for name, info in files[: -LOG_FILES - 1 : -1]:
        with run.filesystem.open_input_file(info.path) as file:
            file.seek(max(0, file.size() - 4 * LOG_BYTES))  # a character has up to 4
            logs.append(end_of_log(f"{LOGS}/{name}", file.read().decode(errors="replace")))
    return logs
