"""Finds the files that a path, a glob or a URI names."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from raywake.errors import InputError
from raywake.files.streams import Location, as_storage_path
from raywake.storage.path import StoragePath

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# The starts of names that are hidden, or that a tool has left in a folder of data.
_HIDDEN = (".", "__MACOSX", "__pycache__", "lost+found")


def cache_directory() -> Path:
    """Where Raywake keeps what it can make again: `$XDG_CACHE_HOME/raywake`, or `~/.cache/raywake`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raywake").expanduser()


def find_files(location: Location, suffixes: Sequence[str] | None = None) -> list[StoragePath]:
    """The files that a file's name, a folder, a local glob or a URI stands for, sorted by path.

    A folder is searched at every depth, without its hidden files, and may give none.

    Args:
        suffixes: of the files in a folder, only those with one of these endings are taken, in any case. A
            file that is named, or that a glob matches, is always taken.

    Raises:
        InputError: nothing is there.
    """
    path = as_storage_path(location)
    if kind_of(path) != fs.FileType.NotFound:
        named = [path]
    elif isinstance(location, StoragePath) or not path.is_local:
        named = []
    else:
        named = [StoragePath.at(match) for match in glob_matches(os.fspath(location))]
    if not named:
        raise InputError(f"There is no file or folder {location}.")
    found: dict[str, StoragePath] = {}
    for item in named:
        if kind_of(item) == fs.FileType.Directory:
            files = [item / name for name in list_folder(item, suffixes)]
        else:
            files = [item]
        found.update((file.path, file) for file in files)
    return [found[name] for name in sorted(found)]


def kind_of(path: StoragePath) -> fs.FileType:
    """Whether the path is a file, a directory, something else such as a pipe, or not there."""
    if not path.is_local:
        try:
            return path.info().type
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot open {path}: {error}") from None
    # A local path is looked up without pyarrow, which refuses a name that is not UTF-8.
    if os.path.isdir(path.path):
        return fs.FileType.Directory
    if os.path.isfile(path.path):
        return fs.FileType.File
    return fs.FileType.Unknown if os.path.exists(path.path) else fs.FileType.NotFound


def glob_matches(pattern: str) -> list[str]:
    """The local files and folders that match, sorted. `**` stands for any depth."""
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))


def list_folder(folder: StoragePath, suffixes: Sequence[str] | None = None) -> dict[str, int]:
    """The size of each file under a folder that is not hidden, by its path from there, sorted."""
    endings = ("",) if suffixes is None else tuple(suffix.lower() for suffix in suffixes)
    try:
        files = _local_files(folder.path, "", endings) if folder.is_local else _remote_files(folder, endings)
        return dict(sorted(files))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot list {folder}: {error}") from None


def _local_files(directory: str, prefix: str, endings: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Walk a folder, following links. Hidden folders are not entered: they can be as large as `.git`."""
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(_HIDDEN)]
    for entry in entries:
        if entry.is_dir():
            yield from _local_files(entry.path, f"{prefix}{entry.name}/", endings)
        elif entry.name.lower().endswith(endings) and entry.is_file():
            yield prefix + entry.name, entry.stat().st_size


def _remote_files(folder: StoragePath, endings: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    for name, info in folder.entries(recursive=True).items():
        is_hidden = any(part.startswith(_HIDDEN) for part in name.split("/"))
        if info.is_file and name.lower().endswith(endings) and not is_hidden:
            yield name, info.size
