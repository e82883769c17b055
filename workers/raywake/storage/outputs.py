"""Stores a file that a task's hook writes, on a disk or in an object store."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.errors import InputError
from raywake.storage.path import StoragePath


def store_written(target: StoragePath, hook: str, write: Callable[[Path], None]) -> None:
    """A task's hook writes a local file of the target's name, which is stored once it is whole."""
    with TemporaryDirectory(prefix="raywake-") as staging:
        write(written := Path(staging, target.name))
        if not written.is_file():
            raise InputError(f"The task's {hook}() wrote no file at the output path that it was given.")
        target.parent.upload(written, target.name)
