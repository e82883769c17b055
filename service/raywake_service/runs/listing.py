"""Finds the runs in a folder, at any depth."""

import os
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from pyarrow import fs

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ABANDONED, FOLDERS, RECORD


class Contents(NamedTuple):
    identity: str
    is_run: bool
    folders: list[str]  # those that may hold runs


def find_runs(root: StoragePath) -> Iterator[tuple[str, StoragePath]]:
    """Each run with its path from `root`, in the order of those paths. A run may lie inside another."""
    if not root.entries() and not (root.is_local and os.path.isdir(root.path)):
        raise InputError(f"There is no folder {root}. Give the one that holds the runs.")
    return _search(root, "", set())


def identity_of(folder: StoragePath) -> str:
    """The same by any link, since links may go in a circle."""
    return os.path.realpath(folder.path) if folder.is_local else folder.path


def contents_of(folder: StoragePath) -> Contents:
    try:
        entries = folder.entries()
    except (PermissionError, NotADirectoryError, FileNotFoundError):  # someone else's, or gone just now
        entries = {}
    except UnicodeError:  # Arrow cannot list a folder that has a name which is not UTF-8
        entries = {RECORD: (folder / RECORD).info()}
    is_run = RECORD in entries and entries[RECORD].is_file
    folders = [
        name
        for name, info in entries.items()
        if info.type == fs.FileType.Directory
        if not (name.startswith(".") or (is_run and name in (*FOLDERS, ABANDONED)))
    ]
    return Contents(identity_of(folder), is_run, folders)


def _search(folder: StoragePath, path: str, seen: set[str]) -> Iterator[tuple[str, StoragePath]]:
    contents = contents_of(folder)
    if contents.identity in seen:
        return
    seen.add(contents.identity)
    if contents.is_run:
        yield path, folder
    for name in contents.folders:
        yield from _search(folder / name, posixpath.join(path, name), seen)
