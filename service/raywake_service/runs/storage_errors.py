"""Explains the errors of the storage that holds a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from raywake.errors import InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.tracebacks import is_from_users_code


@contextmanager
def storage_errors(run: StoragePath, key: str = "run.dir") -> Iterator[None]:
    try:
        if run.is_local and os.path.exists(run.path) and not os.path.isdir(run.path):
            raise NotADirectoryError("it is a file")
        yield
    except OSError as error:
        if is_from_users_code(error):
            raise
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError):
            raise InputError(f"{key}: cannot use {run}: {error}") from None
        raise RaywakeError(f"Cannot use the storage of {run}: {error}") from None
