"""Retention while Ray is not running: for a finished run, and for what Ray could not remove."""

from collections.abc import Callable

from raywake.checkpoint import atomic
from raywake.checkpoint.scan import Survey, clear_leftovers
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.events import Note
from raywake.storage.path import Folder
from raywake.training.ray import checkpoint_fs
from raywake_service.runs.run import Record


def prune(run: Folder, config: Config, tell: Callable[[Note], None]) -> list[int]:
    """Returns the steps that were removed."""
    clear_leftovers(run, config)
    survey = Survey(run, config)
    for checkpoint in (surplus := survey.surplus()):
        atomic.remove(checkpoint)
    survey.set_aside(tell)
    checkpoint_fs.drop_missing(run)
    return sorted(checkpoint.step for checkpoint in surplus)


def lower_keep(run: Folder, record: Record, keep: int | None, tell: Callable[[Note], None]) -> None:
    """That takes neither workers nor data. The rest of the run's config stays as it was."""
    record.config["checkpoint"]["keep"] = keep
    removed = prune(run, validate(Config, record.config), tell)
    record.write(run)
    steps = f"step{'s' * (len(removed) > 1)} {', '.join(map(str, removed))}" if removed else "nothing"
    tell(Note(f"checkpoint.keep is now {keep}, which removes {steps}."))
