"""What a sweep's folder holds beside its trials, which are ordinary runs."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from raywake.errors import DamageError, InputError
from raywake.storage.path import StoragePath

SWEEP = "sweep.json"
FORMAT, VERSION = "raywake.sweep", 1
TrialStatus = Literal["running", "stopped", "finished", "pruned", "failed"]


class Validation(NamedTuple):
    step: int
    steps: int  # of the whole run
    score: float | None  # None if it is not finite


@dataclass
class Trial:
    number: int
    settings: dict[str, str]  # by key, as an override gives them
    status: TrialStatus = "running"
    validations: list[Validation] = field(default_factory=list)
    score: float | None = None  # its best checkpoint's once it has finished, and until then its best so far
    error: str | None = None

    @property
    def name(self) -> str:
        """Its run's folder."""
        return f"trial-{self.number:03d}"

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items()]

    @property
    def has_ended(self) -> bool:
        """Whether a sweep that goes on leaves it as it is. One that has failed gets another try."""
        return self.status in ("finished", "pruned")


@dataclass
class SweepRecord:
    """What `sweep.json` holds. Only the sweep's driver writes it."""

    space: dict[str, str]  # by key, such as "loguniform(0.0001,0.01)"
    search: str
    config: dict[str, Any]  # with each key of the space at its first value, and without secrets
    monitor: str
    mode: Literal["min", "max"]
    trials: list[Trial] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)  # digests of the task's code when the sweep began
    workers: list[str] = field(default_factory=list)  # the overrides that the latest trials were given

    @classmethod
    def read(cls, folder: StoragePath) -> "SweepRecord":
        try:
            return _RECORD.validate_python(folder.read_record(SWEEP, FORMAT, VERSION))
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise DamageError(f"{folder / SWEEP} is damaged: it has no valid {key!r}.") from None

    def write(self, folder: StoragePath) -> None:
        folder.write_record(SWEEP, FORMAT, VERSION, asdict(self))

    @property
    def sign(self) -> int:
        """The factor by which lower scores are the better ones."""
        return -1 if self.mode == "max" else 1

    def ranked(self) -> list[Trial]:
        """The finished trials and then the others, each from the best to those with no score."""

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            return trial.score is None, trial.status != "finished", self.sign * (trial.score or 0)

        return sorted(self.trials, key=rank)

    @property
    def best(self) -> Trial | None:
        """Of the trials that have finished with a score."""
        finished = (trial for trial in self.ranked() if trial.status == "finished")
        return next((trial for trial in finished if trial.score is not None), None)


_RECORD = TypeAdapter(SweepRecord)


def refuse_sweep_folder(folder: StoragePath) -> None:
    """For a new run, whose files would mix with the sweep's."""
    if folder.has(SWEEP):
        raise InputError(f"run.dir: {folder} holds a sweep, which `raywake tune` resumes. Choose another.")
