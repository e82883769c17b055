"""Retention while Ray is not running: for a finished run, and for what Ray could not remove."""

from collections.abc import Callable

from raywake.checkpoint import atomic
from raywake.checkpoint.scan import CheckpointScan, clear_leftovers
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.training.ray import checkpoint_fs
from raywake_service.runs.run import RunRecord


def prune(run: StoragePath, config: Config, emit: Callable[[Message], None]) -> list[int]:
    """Returns the steps that were removed."""
    clear_leftovers(run, config)
    scan = CheckpointScan(run, config)
    for checkpoint in (to_prune := scan.to_prune()):
        atomic.remove(checkpoint)
    scan.quarantine(emit)
    checkpoint_fs.drop_missing(run)
    return sorted(checkpoint.step for checkpoint in to_prune)


def lower_keep(
    run: StoragePath, record: RunRecord, keep: int | None, emit: Callable[[Message], None]
) -> None:
    """That takes neither workers nor data. The rest of the run's config stays as it was."""
    record.config["checkpoint"]["keep"] = keep
    removed = prune(run, validate(Config, record.config), emit)
    record.write(run)
    steps = f"step{'s' * (len(removed) > 1)} {', '.join(map(str, removed))}" if removed else "nothing"
    emit(Message(f"checkpoint.keep is now {keep}, which removes {steps}."))
