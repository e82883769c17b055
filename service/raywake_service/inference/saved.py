"""Opens a run or an exported folder, with the job that it belongs to."""

import os
from collections.abc import Sequence

from raywake.checkpoint.manifest import MANIFEST, Checkpoint
from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.data.sampling.skips import NO_SKIPS
from raywake.errors import InputError
from raywake.events import Message
from raywake.inference.weights import SavedModel, read_export
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import EXPORT
from raywake.task import Task
from raywake_service.config.compose import override
from raywake_service.config.redaction import is_redacted, restore_secrets
from raywake_service.console.progress import print_message
from raywake_service.runs.run import StoredRun


def open_saved(
    location: str | os.PathLike[str],
    which: str | int = "best",
    overrides: Sequence[str] = (),
    task: type[Task] | None = None,
) -> SavedModel:
    """`which` is "best", "last" or a step."""
    folder, exported_from, exported_name = StoragePath.at(location), None, None
    skips = NO_SKIPS
    if folder.has(EXPORT) and folder.has(MANIFEST):
        record, checkpoint = read_export(folder), Checkpoint.read(folder)
        if str(which) not in ("best", "last", str(checkpoint.step)):
            raise InputError(f"{folder} is an export of step {checkpoint.step}. Leave --checkpoint out.")
        config, directory = validate(Config, record["config"]), record["directory"]
        exported_from, exported_name = record["run"], record["weights"]
    else:
        run = StoredRun(folder)
        run.record.refuse_unfinished_rollback(folder)
        config, directory, checkpoint = run.config, run.record.directory, run.checkpoint(which)
        skips = run.record.skips  # --recompute-bn reads training batches
    if not os.path.isdir(directory):  # the run was submitted to a cluster, or has moved
        directory = os.getcwd()
    task_keys = [item.partition("=")[0].split(".")[1] for item in overrides if item.startswith("task.")]
    paths = PathContext(directory, must_exist=False, typed_here=frozenset(task_keys))
    job = Job(_with_overrides(config, overrides), paths, folder, exported_from, given_task=task, skips=skips)
    return SavedModel(job, checkpoint, exported_name)


def _with_overrides(stored: Config, overrides: Sequence[str]) -> Config:
    for item in overrides:
        if item.startswith(("ema", "optim")):
            raise InputError(
                f"{item} cannot change saved weights. Choose some with --weights or --sigma-rel."
            )
    config = override(validate(Config, restore_secrets(stored.model_dump(mode="json"))), overrides)
    for key, value in (config.task.model_extra or {}).items():
        if is_redacted(value):
            fix = f"If the task needs it here, add task.{key}=..."
            print_message(Message(f"task.{key} is a secret, which was not stored. {fix}", warning=True))
    return config
