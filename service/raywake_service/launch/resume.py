"""Decides what a config means for the directory that it names: a new run, a resume, or a refusal."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from raywake.checkpoint import store
from raywake.checkpoint.manifest import Checkpoint, list_checkpoints
from raywake.checkpoint.scan import CheckpointScan, require_averages
from raywake.config.optimizers import section_of
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.data.sampling.skips import Span
from raywake.errors import DamageError, InputError
from raywake.job import Job
from raywake.source_code import MAIN
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake.training.init_lookup import InitSource, find_init_source, inherited_skips, is_run
from raywake.training.preflight import monitored_mode, steps_in_epoch
from raywake_service.config.redaction import is_redacted, redacted_config
from raywake_service.runs.run import Rollback, RunRecord, StoredRun
from raywake_service.runs.sweep_record import refuse_sweep_folder

# A change to one of these would give a run that is neither the old one nor a new one.
FIXED = (
    "run.seed",
    "task.",
    "init.",
    "data.shuffle",
    "data.shuffle_rows",
    "data.drop_last",
    "data.lanes",
    "data.window",
    "data.ray_data",
    "train.batch_size",
    "train.limit_batches",
    "optim.name",
)
# So would one to which optimizer has which parameters, since their state would not fit.
FIXED_IN_PHASES = re.compile(r"optim\.(phases|phases\.[^.]+\.(name|match))|.*\.groups with an optimizer")
# These say where and how a run is carried out, and not what it is.
INCIDENTAL = (
    "run.dir",
    "run.resume",
    "run.retry_seconds",
    "workers.",
    "data.loader_workers",
    "data.max_bad_samples",
    "data.cache_",
    "ema.restart_if_missing",
)
KEEP = "checkpoint.keep"
# These say how a step is taken. With no step left, a new value in the record would misdescribe the run.
SHAPES_STEPS = re.compile(r"(optim|ema|train)\.(?!(max_steps|epochs|patience)$).*")
# With another value of these, a run that has stopped early may go on.
DECIDES_PATIENCE = {"train.patience", "checkpoint.monitor", "checkpoint.mode"}


@dataclass
class ResumePlan:
    previous: RunRecord | None = None
    latest: Checkpoint | None = None  # the workers fall back to an earlier one if its hash is wrong
    init_source: InitSource | None = None
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # by key: before, now
    no_steps: str | None = None  # why there is nothing to train
    rollbacks: list[Rollback] = field(default_factory=list)
    inherited_skips: list[Span] = field(default_factory=list)

    def changes_scores(self, config: Config) -> bool:
        """Whether the monitored metric will be measured on other samples than it was."""
        keys = (
            {"eval.limit_batches", "eval.batch_size"} if config.eval.limit_batches else {"eval.limit_batches"}
        )
        return config.monitor is not None and not keys.isdisjoint(self.changes)

    @property
    def lowers_keep(self) -> bool:
        before, now = self.changes.get(KEEP, (None, None))
        return now is not None and (before is None or now < before)


def with_stored_settings(job: Job) -> Job:
    """Where the config leaves a choice to Raywake, a run that has begun keeps the one that it had.

    So a default that changes applies to new runs only.
    """
    if not (
        job.run.has(RECORD) and (list_checkpoints(job.run) or RunRecord.read(job.run).status == "finished")
    ):
        return job
    before, config = validate(Config, RunRecord.read(job.run).config), job.config.model_copy(deep=True)
    if config.workers.count == "auto" and not before.workers.in_process:
        config.workers.count = before.workers.count
    if config.checkpoint.every == "auto":
        config.checkpoint.every = before.checkpoint.every
    if config.checkpoint.every_seconds == "auto":
        config.checkpoint.every_seconds = before.checkpoint.every_seconds
    if config.train.precision == "auto":
        config.train.precision = before.train.precision
    if config.train.tf32 == "auto":
        config.train.tf32 = before.train.tf32
    return replace(job, config=config)


def with_declared_mode(job: Job) -> Job:
    """The direction that the task declares for the monitor goes into the config, for all who read the run."""
    config, task = job.config.model_copy(deep=True), job.new_task()
    declared = task.metric_modes.get(config.monitored_name)
    if declared not in (None, "min", "max"):
        raise InputError(f"The task's metric_modes must hold 'min' or 'max'; got {declared!r}.")
    config.checkpoint.mode = config.checkpoint.mode or declared or monitored_mode(job, task)
    return replace(job, config=config)


def plan_resume(job: Job, overwrite: bool = False) -> ResumePlan:
    """Decide where the job starts. This changes nothing in storage."""
    run, config = job.run, job.config
    if not run.has(RECORD):
        refuse_sweep_folder(run)
        if taken := store.reserved_names_in(run):
            raise InputError(f"run.dir: {run} is not a run, but holds {taken[0]}. Choose another directory.")
        return _first_start(job, None)
    if overwrite:
        return _start_anew(job)
    previous = RunRecord.read(run)
    previous.refuse_unfinished_rollback(run)
    scan = CheckpointScan(run, config)
    if scan.latest is None and previous.status == "finished":
        if _changes(job, previous):
            raise InputError(
                f"{run} has finished, and has no checkpoint left. Choose another run.dir, or use --overwrite."
            )
        return ResumePlan(previous, no_steps="has already finished")
    if scan.latest is None:
        return _first_start(job, previous)
    if config.run.resume == "never":
        raise InputError(f"run.resume is never, but {run} has checkpoints. Choose another run.dir.")
    start = ResumePlan(previous, changes=_changes(job, previous))
    start.rollbacks, start.inherited_skips = previous.rollbacks, previous.inherited_skips
    while (latest := scan.latest) is not None:
        require_averages(latest, list(config.tracked), config)
        try:
            start.latest, start.no_steps = latest, _why_no_steps(config, start, latest)
            if start.no_steps:
                latest.verify()  # no worker will
            break
        except DamageError as error:
            scan.mark_corrupt(latest, str(error))
    return start


def check_changes(job: Job) -> None:
    """Raises if the config would spoil the resume of a run that is there. No checkpoint is verified."""
    if list_checkpoints(job.run):
        _changes(job, RunRecord.read(job.run))


def _first_start(job: Job, previous: RunRecord | None) -> ResumePlan:
    if job.config.run.resume == "must":
        raise InputError(f"run.resume is must, but {job.run} has no checkpoint. Check run.dir.")
    source = find_init_source(job.config, _checkpoint_of_run)
    skips = inherited_skips(job.config, source)
    if (origin := job.config.init.checkpoint) and source and is_run(place := StoragePath.at(origin)):
        skips = RunRecord.read(place).skips  # also those of a rollback since that checkpoint
    return ResumePlan(previous, init_source=source, inherited_skips=[*skips.spans])


def _checkpoint_of_run(location: str, which: str | int) -> Checkpoint:
    run = StoredRun(StoragePath.at(location))
    run.record.refuse_unfinished_rollback(run.folder)
    return run.checkpoint(which)


def _start_anew(job: Job) -> ResumePlan:
    if job.config.run.resume == "must":
        raise InputError("--overwrite starts the run anew, but run.resume is must. Leave one of them out.")
    plan = _first_start(job, None)
    if plan.init_source is not None and plan.init_source.is_checkpoint_in(job.run):
        raise InputError(
            f"--overwrite would delete {plan.init_source}, which `init` names. Export it first, or choose "
            "another run.dir."
        )
    return plan


def _changes(job: Job, previous: RunRecord) -> dict[str, tuple[Any, Any]]:
    stored = validate(Config, previous.config)
    if _has_moved(stored.task.name, job.config.task.name):
        stored.task.name = job.config.task.name
    before, now = _flat_keys(job, stored), _flat_keys(job, job.config)
    # `init` has done its work, so it may be left out. Another one would be ignored, so that is refused.
    has_init = job.config.init.checkpoint or job.config.init.weights
    changes = {
        key: (before.get(key), now.get(key))
        for key in before | now
        if before.get(key) != now.get(key) and not key.startswith(INCIDENTAL)
        if not (is_redacted(before.get(key)) and is_redacted(now.get(key)))  # a secret may be renewed
        if has_init or not key.startswith("init.")
    }
    fixed = [key for key in changes if key.startswith(FIXED) or FIXED_IN_PHASES.fullmatch(key)]
    fixed = next(([key] for key in ("task.name", "optim.phases") if key in changes), fixed)
    if fixed:
        lines = [
            "{} was {} when the run was started, and is now {}.".format(key, *changes[key]) for key in fixed
        ]
        them = "them" if len(fixed) > 1 else "it"
        fix = f"Set {them} back to resume {job.run}, choose another run.dir, or start anew with --overwrite."
        raise InputError("\n".join([*lines, fix]))
    return changes


def _has_moved(before: str, now: str) -> bool:
    """Whether two task names may be one class, moved between a script or notebook and a module."""
    (old_module, _, old_class), (new_module, _, new_class) = before.partition(":"), now.partition(":")
    return old_class == new_class and MAIN in (old_module, new_module)


def _why_no_steps(config: Config, start: ResumePlan, latest: Checkpoint) -> str | None:
    steps = config.train.total_steps(steps_in_epoch(latest))
    finished = start.previous is not None and start.previous.status == "finished"
    stopped_early = start.previous is not None and start.previous.stop_reason is not None
    is_over = finished and (
        latest.step >= steps or (stopped_early and DECIDES_PATIENCE.isdisjoint(start.changes))
    )
    if start.changes.keys() <= {KEEP}:
        return "has already finished" if is_over else None
    if latest.step > steps:
        return f"is already at step {latest.step}, past this config's end at {steps}"
    if is_over and (unused := [key for key in start.changes if SHAPES_STEPS.fullmatch(key)]):
        return f"has already finished, so no step is left for the new {', '.join(unused)}"
    return None


def _flat_keys(job: Job, config: Config) -> dict[str, Any]:
    keys = redacted_config(config)
    if config.task.name == job.config.task.name:  # with defaults, so that spelling one out is no change
        fields = job.task_class().Config.model_fields.items()
        keys["task"] = {name: item.default for name, item in fields if not item.is_required()} | keys["task"]
    flat = flatten(keys) | {"optim.phases": list(config.optim.phases)}
    for phase, update in config.optim.updates.items():
        named = {", ".join(rule.match): rule.name for rule in update.groups if rule.name}
        flat[f"{section_of(phase)}.groups with an optimizer"] = list(named.items())
    return flat


def flatten(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
