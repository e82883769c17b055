"""Finds the Parquet or tar files that a folder, a file, a glob or a range such as `{000..127}` names."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

import pathspec
from pyarrow import fs

from raywake.errors import InputError
from raywake.files.finding import kind_of, list_folder
from raywake.files.formats import format_of
from raywake.files.streams import Location, as_storage_path
from raywake.storage.path import StoragePath
from raywake.streaming.remote import is_url

FileFormat = Literal["parquet", "webdataset"]
TAR_SUFFIXES = ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.zst"
_UNREAD_TARS = ".tar.xz", ".txz", ".tar.lz4", ".tar.lzma"
MOST_IN_RANGE = 10**6
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SPLIT = re.compile(r"(?:^|[/=_.-])(train|test|validation|valid|val|dev)(?=[/_.-])")
# What marks a folder whose Parquet files include rows that have been replaced or deleted.
_TABLE_LOGS = {"Delta Lake": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/version-hint.text"}


class DataFiles(NamedTuple):
    """Files of one format, by their paths from `folder`, in order."""

    format: FileFormat
    folder: Location
    names: list[str]


def find_data_files(location: Location) -> DataFiles | None:
    """None if the location names no such files. A URL is judged by its text alone."""
    if is_url(location):
        url = urlsplit(str(location))
        root, pattern = _split(unquote(url.path), _RANGE)
        return _of_one_format(url._replace(path=root).geturl(), _expand(pattern), url.path)
    path = as_storage_path(location)
    kind = kind_of(path)
    if kind == fs.FileType.File:
        return _of_one_format(path.parent, [path.name], str(path))
    if kind == fs.FileType.Directory:
        if files := _of_one_format(path, _visible(list_folder(path)), str(path)):
            _check_whole_folder(path, files.names)
        return files
    if _RANGE.search(path.path):
        root, pattern = _split(path.path, _RANGE)
        return _of_one_format(replace(path, path=root), _expand(pattern), str(path))
    if not glob.has_magic(path.path):
        return None
    root, pattern = _split(path.path, re.compile(r"[*?[]"))
    folder = replace(path, path=root)
    return _of_one_format(folder, _matches(folder, pattern), str(path))


def _split(path: str, special: re.Pattern[str]) -> tuple[str, str]:
    """The deepest folder whose path has nothing special in it, and the rest."""
    parts = path.split("/")
    plain = list(takewhile(lambda part: not special.search(part), parts[:-1]))
    return "/".join(plain) or "/", "/".join(parts[len(plain) :])


def _expand(pattern: str) -> list[str]:
    """The names that a pattern's ranges stand for. Numbers are padded as the first one is."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    ends = _expand(pattern[match.end() :])
    if not 0 < len(numbers) * len(ends) <= MOST_IN_RANGE:
        raise InputError(f"{pattern}: a range must count upwards, and name at most {MOST_IN_RANGE:,} files.")
    return [f"{pattern[: match.start()]}{number:0{len(match[1])}}{end}" for number in numbers for end in ends]


def _matches(folder: StoragePath, pattern: str) -> list[str]:
    """The files that match a glob, and those in the folders that do."""
    if not folder.is_local:
        spec = pathspec.GitIgnoreSpec.from_lines([f"/{pattern}"])
        return _visible(spec.match_files(list_folder(folder)))
    names = set[str]()
    for name in glob.glob(pattern, root_dir=folder.path, recursive=True):
        if os.path.isdir((folder / name).path):
            names.update(posixpath.join(name, inner) for inner in list_folder(folder / name))
        else:
            names.add(name)
    return _visible(names)


def _visible(names: Iterable[str]) -> list[str]:
    """Sorted, and without what Spark leaves in `_temporary` and the like."""
    return sorted(
        name
        for name in names
        if not any(part.startswith("_") and "=" not in part for part in name.split("/"))
    )


def _of_one_format(folder: Location, names: list[str], where: str) -> DataFiles | None:
    by_format: dict[FileFormat, list[str]] = {
        "parquet": [name for name in names if format_of(name) == "parquet"],
        "webdataset": [name for name in names if name.lower().endswith(TAR_SUFFIXES)],
    }
    unread = next((name for name in names if name.lower().endswith(_UNREAD_TARS)), None)
    if unread and (by_format["webdataset"] or len(names) == 1):
        raise InputError(
            f"{where}: {unread} has a compression that is not read. Use gzip, bzip2, zstd or none."
        )
    found = [DataFiles(format, folder, matching) for format, matching in by_format.items() if matching]
    if len(found) > 1:
        examples = " and ".join(files.names[0] for files in found)
        raise InputError(
            f"{where} has both Parquet and tar files: {examples}. Choose with a glob, as in *.tar."
        )
    return found[0] if found else None


def _check_whole_folder(folder: StoragePath, names: list[str]) -> None:
    """Refuse a folder whose files, taken together, are not the data that its user means."""
    for kind, log in _TABLE_LOGS.items():
        if folder.has(log):
            problem = f"{folder} is a table of {kind}, whose files also hold replaced and deleted rows"
            raise InputError(f"{problem}. Export it as plain Parquet.")
    by_split = {match[1]: name for name in reversed(names) if (match := _SPLIT.search(name.lower()))}
    if "train" in by_split and len(by_split) > 1:
        other = next(name for split, name in by_split.items() if split != "train")
        raise InputError(
            f"{folder} holds several splits: {by_split['train']} and {other}. Give one split's folder, or a "
            f"glob such as {folder}/**/*train*."
        )
