"""A run as the API and the pages give it."""

import posixpath
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from raywake.checkpoint import store
from raywake.errors import DamageError
from raywake.storage import metrics_log
from raywake.storage.log_parts import logs_in, read_end
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import LOGS, METRICS
from raywake_service.config.redaction import redact
from raywake_service.jobs.info import JobInfo
from raywake_service.pages.history_parts import read_part
from raywake_service.pages.trials import Trials, trials_beside
from raywake_service.runs.listing import find_runs
from raywake_service.runs.posthoc_scores import Sweep, read_sweeps
from raywake_service.runs.run import StoredRun

LOG_FILES, LOG_BYTES = 3, 2**16


class Summary(BaseModel):
    name: str
    path: str
    status: Literal["pending", "running", "finished", "stopped", "failed", "unreadable"]
    error: str | None = None
    stop_reason: str | None = Field(default=None, description="Why patience or the task has finished it.")
    task: str | None = None
    step: int = 0
    monitor: str | None = None
    mode: Literal["min", "max"] | None = Field(default=None, description="Which end of `monitor` is best.")
    best_step: int | None = None
    best_score: float | None = None
    job: JobInfo | None = Field(default=None, description="Its latest job, if the cluster remembers one.")
    warnings: list[str] = Field(default=[], description="Damage that leaves the rest of the run readable.")

    @classmethod
    def of(cls, name: str, run: StoredRun, **more: Any) -> Self:
        monitor = run.config.monitor
        step, history_warnings = _step_reached(run)
        return cls(
            name=name,
            path=run.path,
            status=run.status,
            error=run.record.error,
            stop_reason=run.stop_reason,
            task=run.config.task.name,
            step=step,
            monitor=monitor,
            mode=run.config.mode if monitor else None,
            best_step=run.best_step,
            best_score=run.checkpoint("best").score(monitor) if run.checkpoints else None,
            warnings=[*_checkpoint_warnings(run), *history_warnings],
            **more,
        )


def _step_reached(run: StoredRun) -> tuple[int, list[str]]:
    """With a warning if the history's last file is damaged, or its end is missing."""
    try:
        # A run logs its last step. One that goes on from another run may have taken none.
        has_trained = run.last_logged > 0 or not run.config.init.checkpoint
        is_cut = run.status == "finished" and has_trained and run.last_logged < run.step
        problem = f"The history in {run.folder / METRICS} lacks the steps after {run.last_logged}."
        return run.step, [problem] if is_cut else []
    except DamageError as error:
        part = read_part(run.folder, 4, metrics_log.segments(run.folder)[-1])
        steps = int(part.last_step), part.resumed_from or 0, *(item.step for item in run.checkpoints)
        return max(steps), [part.damage or str(error)]


def _checkpoint_warnings(run: StoredRun) -> list[str]:
    problems = list(store.problems(run.folder, run.config))
    if problems and run.status == "running":  # one that is being saved or pruned looks damaged for a moment
        return [problem for problem in store.problems(run.folder, run.config) if problem in problems]
    return problems


# A checkpoint that the run has kept. The name is in the OpenAPI schema, and so is public.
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
    trial_of: Trials | None = Field(None, description="The hyperparameter sweep that it is a trial of.")


class Log(BaseModel):
    name: str
    text: str
    cut: bool = Field(default=False, description="If true, this is only its end.")


def summaries_under(location: str) -> list[Summary]:
    """The runs in a folder at any depth, each named by its path from where the user is."""
    summaries = []
    for path, folder in find_runs(StoragePath.at(location)):
        name = redact(posixpath.join(location.partition("?")[0], path)).removeprefix("./").rstrip("/")
        try:
            summaries.append(Summary.of(name or ".", StoredRun(folder)))
        except (ValueError, OSError) as error:
            summaries.append(
                Summary(name=name or ".", path=folder.address, status="unreadable", error=str(error))
            )
    return summaries


def details(name: str, run: StoredRun) -> Details:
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
    sweeps, warnings = read_sweeps(run.folder, run.config)
    found = Details.of(
        name, run, config=run.record.config, checkpoints=kept, test=run.record.test, sweeps=sweeps
    )
    found.trial_of, record_warnings = trials_beside(run.folder)
    found.warnings += warnings + record_warnings
    return found


def end_of_log(name: str, text: str) -> Log:
    cut = len(text) >= LOG_BYTES
    return Log(name=name, text=redact(text)[-LOG_BYTES:].partition("\n")[2] if cut else redact(text), cut=cut)


def stored_logs(run: StoragePath) -> list[Log]:
    """The latest, first."""
    folder, logs = run / LOGS, []
    for name, parts in list(logs_in(folder).items())[: -LOG_FILES - 1 : -1]:
        end = read_end(folder, parts, 4 * LOG_BYTES)  # a character has up to 4
        logs.append(end_of_log(f"{LOGS}/{name}", end.decode(errors="replace")))
    return logs
