"""Finds the runs in a folder, at any depth."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ABANDONED, FOLDERS, RECORD


def find_runs(root: StoragePath) -> Iterator[tuple[str, StoragePath]]:
    """Each run with its path from `root`, in the order of those paths. A run may lie inside another."""
    if not root.entries() and not (root.is_local and os.path.isdir(root.path)):
        raise InputError(f"There is no folder {root}. Give the one that holds the runs.")
    return _search(root, "", set())


def _search(folder: StoragePath, path: str, seen: set[str]) -> Iterator[tuple[str, StoragePath]]:
    if folder.is_local:  # links may go in a circle
        real_path = os.path.realpath(folder.path)
        if real_path in seen:
            return
        seen.add(real_path)
    with suppress(PermissionError):  # someone else's
        is_run = folder.has(RECORD)
        if is_run:
            yield path, folder
        for inner in folder.folders():
            if not (inner.name.startswith(".") or (is_run and inner.name in (*FOLDERS, ABANDONED))):
                yield from _search(inner, posixpath.join(path, inner.name), seen)
