"""`--overwrite`: deletes what Raywake wrote in a run, and nothing else."""

import re
from dataclasses import replace

from raywake.checkpoint import store
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import DamageError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FILE_PATTERNS, MICRO_BATCHES, RECORD
from raywake_service.runs.run import RunRecord

_HALF_DELETED = "--overwrite was cut short. Run the same command again."


def clear_run(run: StoragePath, new_config: Config) -> None:
    """The caller holds the run's lock, and writes the new record. `prepare` clears the task's work_dir."""
    if not run.has(RECORD):
        return
    try:
        record = RunRecord.read(run)
        config = validate(Config, record.config)
        replace(record, status="failed", error=_HALF_DELETED, test=None, stop_reason=None).write(run)
        abandoned = [run / item.folder for item in record.rollbacks]
    except DamageError:
        config, abandoned = new_config, []
    for folder in abandoned:
        _clear_abandoned(folder, config)
    _clear_files(run, config)


def _clear_files(run: StoragePath, config: Config) -> None:
    store.remove_all(run, config)
    run.delete(MICRO_BATCHES)
    for name, pattern in FILE_PATTERNS.items():
        folder = run / name
        for file, info in folder.entries().items():
            if info.is_file and re.fullmatch(pattern, file):
                folder.delete(file)
        folder.delete_if_empty()


def _clear_abandoned(folder: StoragePath, config: Config) -> None:
    _clear_files(folder, config)
    folder.delete(RECORD)
    folder.delete_if_empty()
    folder.parent.delete_if_empty()
