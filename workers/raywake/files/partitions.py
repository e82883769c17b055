"""The columns that Hive's layout keeps in the names of folders, as in `year=2024/part-0.parquet`."""

import posixpath
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raywake.errors import InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(relative_paths: Sequence[str]) -> list[dict[str, Any]]:
    """Each file's values, given its path from the dataset's folder. No file is opened.

    All files get the same keys, with None for one that a path lacks. As in pyarrow, a column is of ints
    if all its values are whole numbers of 32 bits, and else of text.
    """
    folders = [posixpath.dirname(path) for path in relative_paths]
    texts = {folder: _texts(folder) for folder in folders}
    names = dict.fromkeys(name for found in texts.values() for name in found)
    columns = {name: _typed([found.get(name) for found in texts.values()]) for name in names}
    rows = {folder: {name: columns[name][at] for name in names} for at, folder in enumerate(texts)}
    return [dict(rows[folder]) for folder in folders]


def _texts(folder: str) -> dict[str, str | None]:
    pairs = [part.split("=", 1) for part in folder.split("/") if "=" in part[1:]]
    try:
        found = {unquote(key, errors="strict"): unquote(text, errors="strict") for key, text in pairs}
    except UnicodeError:
        raise InputError(f"The folder {folder} has a % escape that is not UTF-8. Rename it.") from None
    return {name: None if text == _NULL else text for name, text in found.items()}


def _typed(texts: list[str | None]) -> list[Any]:
    try:
        return pa.array(texts, pa.string()).cast(pa.int32()).to_pylist()
    except pa.ArrowInvalid:
        return texts
