"""A run in storage: its record, checkpoints and metric history."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from raywake.checkpoint import store
from raywake.checkpoint.manifest import MANIFEST, Checkpoint, list_checkpoints, read_final
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.data.sampling.skips import Skips, Span
from raywake.errors import DamageError, InputError
from raywake.storage.metrics_log import MetricsRow, last_step, read_history
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import EXPORT, RECORD
from raywake_service.runs.lock import has_driver
from raywake_service.runs.sweep_record import SWEEP

FORMAT, VERSION = "raywake.run", 2
WITHOUT_ROLLBACKS = 1  # the version of a record that has none, which older releases can read
Status = Literal["running", "finished", "stopped", "failed"]
_NO_DRIVER = "Its driver was killed, or the storage was full or down. The same command resumes it."


@dataclass
class Rollback:
    step: int  # of the checkpoint that the run went back to
    from_step: int
    steps: list[Span]  # whose batches are skipped, as the user gave them
    batches: list[Span]  # those batches. The numbers differ from the steps' after an earlier skip
    folder: str  # in the run: where the later steps' files are
    mark: str  # the record's at the time, which stays the same until the run is trained again
    is_finished: bool = False

    def cut_short(self, run: str) -> str:
        skips = "".join(f" --skip {first}-{last}" for first, last in self.steps)
        command = f"raywake rollback {shlex.quote(run)} --to {self.step}{skips}"
        return f"A rollback is unfinished. To finish it, run: {command}"


@dataclass
class RunRecord:
    """What `run.json` holds. Only the driver writes it."""

    status: Status
    config: dict[str, Any]
    directory: str  # where the run was started: its relative paths and its task's module are there
    test: Mapping[str, int | float | None] | None = None
    error: str | None = None
    mark: str = ""  # new for each command, so that a worker can tell this record from a stale copy
    code: dict[str, str] = field(default_factory=dict)  # digests of the task's own code, by name
    stop_reason: str | None = None  # if patience or the task has finished the run
    rollbacks: list[Rollback] = field(default_factory=list)
    inherited_skips: list[Span] = field(default_factory=list)  # batches, from `init.checkpoint`

    @property
    def skips(self) -> Skips:
        return Skips.of([*self.inherited_skips, *(span for item in self.rollbacks for span in item.batches)])

    def refuse_unfinished_rollback(self, run: StoragePath) -> None:
        """Such a run may still list the checkpoints that were to be set aside."""
        if self.rollbacks and not self.rollbacks[-1].is_finished:
            raise InputError(self.rollbacks[-1].cut_short(run.address))

    @classmethod
    def read(cls, folder: StoragePath) -> "RunRecord":
        try:
            record = _RECORD.validate_python(folder.read_record(RECORD, FORMAT, VERSION))
        except ValidationError as error:
            raise DamageError(
                f"{folder / RECORD} is damaged: it has no valid {error.errors()[0]['loc'][0]!r}."
            ) from None
        if isinstance(train := record.config.get("train"), dict):
            train.setdefault("tf32", None)  # a run that is older than the key had torch's own settings
        return record

    def write(self, folder: StoragePath) -> None:
        fields, version = asdict(self), VERSION
        if not (self.rollbacks or self.inherited_skips):
            del fields["rollbacks"], fields["inherited_skips"]
            version = WITHOUT_ROLLBACKS
        folder.write_record(RECORD, FORMAT, version, fields)


_RECORD = TypeAdapter(RunRecord)


class Run:
    """A run as it stood in storage when this object was made.

    Attributes:
        path: its absolute directory, or its URI.
        status: "running", "finished", "stopped" or "failed".
        stop_reason: why `train.patience` or `context.stop` has finished it; else None.
        checkpoints: those that are kept, oldest first; each has `step`, `path` and `metrics`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._read(StoragePath.at(location))

    def _read(self, folder: StoragePath) -> None:
        self._folder = folder
        self.path = self._folder.address
        if not self._folder.has(RECORD):
            raise InputError(f"{self.path} is not a run: it has no {RECORD}. {_hint(self._folder)}")
        self._record = RunRecord.read(self._folder)
        if self._record.status == "running" and not has_driver(self._folder):
            self._record = RunRecord.read(self._folder)  # it may have ended just now
            if self._record.status == "running":
                self._record.status, self._record.error = "failed", _NO_DRIVER
        self._config = validate(Config, self._record.config)
        self.status, self.stop_reason = self._record.status, self._record.stop_reason
        self.checkpoints = list_checkpoints(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def metrics(self) -> list[MetricsRow]:
        """One row for each step with metrics. A finished run's test scores are a last row."""
        return [*self._rows, dict(self._record.test)] if self._record.test else list(self._rows)

    @property
    def step(self) -> int:
        """The last step that was logged or saved."""
        return max([self._last_logged, *(item.step for item in self.checkpoints)])

    @property
    def best_step(self) -> int | None:
        return store.best(self.checkpoints, self._config).step if self.checkpoints else None

    @property
    def final(self) -> Checkpoint | None:
        """The final model of a finished run: base and averages, without training state."""
        return (
            read_final(self._folder) if self.status == "finished" and self._config.checkpoint.final else None
        )

    def checkpoint(self, which: str | int = "best") -> Checkpoint:
        """The "best" one, the "last" one, or the one of a step."""
        if not self.checkpoints:
            raise InputError(f"{self.path} has no checkpoint yet.")
        step = {"best": self.best_step, "last": self.checkpoints[-1].step}.get(str(which), which)
        for checkpoint in self.checkpoints:
            if str(checkpoint.step) == (str(step).lstrip("0") or "0"):
                return checkpoint
        steps = ", ".join(str(item.step) for item in self.checkpoints)
        raise InputError(f"{self.path} has no checkpoint {which}. Choose best, last or a step: {steps}.")

    def to_dict(self) -> dict[str, Any]:
        """What `raywake show --json` prints."""
        final = self.final
        kept = [{"step": item.step, "path": item.path, "metrics": item.metrics} for item in self.checkpoints]
        return {
            "path": self.path,
            "status": self.status,
            "error": self._record.error,
            "stop_reason": self.stop_reason,
            "step": self.step,
            "checkpoints": kept,
            "monitor": self._config.monitor,
            "best_step": self.best_step,
            "final": final and {"step": final.step, "path": final.path},
            "rollbacks": [
                {
                    "step": item.step,
                    "from_step": item.from_step,
                    "skipped_steps": list(map(list, item.steps)),
                    "path": str(self._folder / item.folder),
                }
                for item in self._record.rollbacks
            ],
            "skipped_batches": list(map(list, self._record.skips.spans)),
            "config": self._record.config,
            "metrics": self.metrics,
        }

    @cached_property
    def _rows(self) -> list[MetricsRow]:
        return read_history(self._folder)

    @cached_property
    def _last_logged(self) -> int:
        return last_step(self._folder)


class StoredRun(Run):
    """A run for the service's own use, with the parts that are not public."""

    def __init__(self, folder: StoragePath) -> None:
        self._read(folder)  # and so it shares the folder's connection

    @property
    def last_logged(self) -> int:
        return self._last_logged

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Self:
        return cls(StoragePath.at(location))

    @property
    def folder(self) -> StoragePath:
        return self._folder

    @property
    def record(self) -> RunRecord:
        return self._record

    @property
    def config(self) -> Config:
        return self._config

    @property
    def history(self) -> list[MetricsRow]:
        """The logged metrics, without the test scores."""
        return self._rows


def _hint(folder: StoragePath) -> str:
    if folder.has(EXPORT):
        return "It is an exported folder, which eval and predict take."
    if folder.has(SWEEP):
        return f"It is a sweep. Give one of its trials, which `raywake runs {folder}` lists."
    if folder.has(MANIFEST):
        step = Checkpoint.read(folder).step
        run = folder.parent if folder.parent.has(RECORD) else folder.parent.parent
        return f"For this checkpoint, give {run} and --checkpoint {step}."
    if folder.name.endswith(".safetensors"):
        return "Weights alone are not enough: give their run, or export it to a folder."
    return "Give the run.dir of a job."
