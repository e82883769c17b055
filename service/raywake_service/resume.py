"""Decides what a config means for the directory that it names: a new run, a resume, or a refusal."""

from dataclasses import dataclass, field
from typing import Any

from raywake.checkpoint import files
from raywake.checkpoint.manifest import Checkpoint, list_checkpoints
from raywake.config import Config
from raywake.data.order import SampleOrder
from raywake.errors import InputError
from raywake.job import Job
from raywake.layout import ASSETS, CHECKPOINTS, METRICS, RECORD, SNAPSHOTS, WORK
from raywake.validation import validate
from raywake_service.runs import Record

# A change to one of these would give a run that is neither the old one nor a new one.
FIXED = (
    "run.seed",
    "task.",
    "data.shuffle",
    "data.shuffle_rows",
    "data.drop_last",
    "train.batch_size",
    "train.limit_batches",
    "optim.name",
)
# These say where and how a run is carried out, and not what it is.
INCIDENTAL = ("run.dir", "run.resume", "workers.", "data.loader_workers")


@dataclass
class Start:
    previous: Record | None = None
    latest: Checkpoint | None = None
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # by key: before, now

    nothing_to_do: str | None = None  # the reason


def plan_start(job: Job) -> Start:
    run, config = job.run, job.config
    start = Start()
    if run.has(RECORD):
        start = Start(Record.read(run), next(reversed(list_checkpoints(run)), None))
    elif taken := [name for name in (CHECKPOINTS, SNAPSHOTS, METRICS, ASSETS, WORK) if run.has(name)]:
        raise InputError(f"run.dir: {run} is not a run, but holds {taken[0]}. Choose another directory.")
    if start.previous is None or start.latest is None:
        if config.run.resume == "must":
            raise InputError(f"run.resume is must, but {run} has no checkpoint. Check run.dir.")
        return start
    if config.run.resume == "never":
        raise InputError(f"run.resume is never, but {run} has checkpoints. Choose another run.dir.")

    before, now = _flat_keys(job, validate(Config, start.previous.config)), _flat_keys(job, config)
    for key in before | now:
        if before.get(key) != now.get(key) and not key.startswith(INCIDENTAL):
            start.changes[key] = before.get(key), now.get(key)
    for key in sorted(start.changes, key=lambda key: key != "task.name"):
        if key.startswith(FIXED):
            old, new = start.changes[key]
            raise InputError(
                f"{key} was {old} when {run} was started, and is now {new}. "
                "Set it back to resume, or choose another run.dir for a new run."
            )
    for name in config.tracked:
        if name not in start.latest.weights:
            raise InputError(
                f"Unable to find the associated EMA weights ({name}) in {start.latest.path}. "
                "Turn that average off to resume, or choose another run.dir."
            )
    start.nothing_to_do = _why_idle(config, start.previous, start.latest, bool(start.changes))
    return start


def _why_idle(config: Config, previous: Record, latest: Checkpoint, changed: bool) -> str | None:
    if previous.status == "finished" and not changed:
        return "has already finished"
    order = files.load_component(latest, "data")
    epoch = SampleOrder(
        (order["samples"],), order["batch_size"], drop_last=order["drop_last"], limit=order["limit"]
    )
    if latest.step > (steps := config.train.total_steps(epoch.batches)):
        return f"is already at step {latest.step}, past this config's end at {steps}"
    return None


def _flat_keys(job: Job, config: Config) -> dict[str, Any]:
    keys = config.model_dump(mode="json")
    if config.task.name == job.config.task.name:  # with defaults, so that spelling one out is no change
        fields = job.task_class().Config.model_fields.items()
        keys["task"] = {name: item.default for name, item in fields if not item.is_required()} | keys["task"]
    return _flatten(keys)


def _flatten(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
