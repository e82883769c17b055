"""Reads documents from tables and WebDataset tars: the text in one column of each row."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any

from raywake import InputError
from raywake.files import read_pieces, read_rows, read_text
from raywake.recipes.language_model.text import File
from raywake.recipes.language_model.tokens import COLUMNS as TOKEN_COLUMNS
from raywake.streaming import StreamingDataset

COLUMNS = ("text", "content", "txt")  # the usual names
TABLES = (".jsonl", ".ndjson", ".parquet", ".pq")
MAYBE_TABLES = (".json", ".csv", ".tsv")
TARS = (".tar", ".tgz")


def suffix_of(file: File) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|zst)$", "", file.name.lower())).suffix


def holds_documents(file: File, column: str | None) -> bool:
    """JSON and CSV files also lie among source code, so they count only with a column of text."""
    suffix, wanted = suffix_of(file), {column} if column else set(COLUMNS)
    if suffix in (".csv", ".tsv"):
        header = next(read_pieces(file, errors="replace"), "").partition("\n")[0]
        return not wanted.isdisjoint(name.strip(' "') for name in re.split("[,;\t]", header))
    if suffix == ".json":
        try:
            _, first = next(read_rows(file), ("", {}))
        except InputError:  # it has no rows
            if any(name in wanted for name in map(str, _whole_table_columns(file))):
                fix = 'Save it with a row for each document, as pandas\' to_json(orient="records") does'
                raise InputError(f"{file} holds a whole table in one object. {fix}.") from None
            return False
        return any(isinstance(first.get(name), str) for name in wanted)
    return suffix in TABLES + TARS


def _whole_table_columns(file: File) -> Collection[Any]:
    """The columns, if the file is one object, as pandas' `to_json` writes with most values of `orient`."""
    try:
        table = json.loads(read_text(file, errors="replace"))
    except (ValueError, RecursionError):
        return ()
    match table:
        case {"columns": list(names), "data": list()}:
            return names
        case {"schema": dict(), "data": [dict(row), *_]}:
            return row
        case dict() if _is_numbered(table):
            return next((row for row in table.values() if isinstance(row, dict)), ())
        case dict():
            return [name for name, cells in table.items() if _is_numbered(cells)]
    return ()


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdigit, value))


def documents(file: File, column: str | None) -> Iterator[tuple[str, str]]:
    """Each row's place and its text, which is empty for a null."""
    for where, name, text in (_tar_values if suffix_of(file) in TARS else _table_values)(file, column):
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        if not isinstance(text, str | None):
            raise InputError(f"{where}: {name} must be text; got {text!r:.60}. {_advice([name])}")
        yield where, text or ""


def _table_values(file: File, column: str | None) -> Iterator[tuple[str, str, Any]]:
    if (first := next(read_rows(file), None)) is not None:
        name = _text_column(first[0], first[1].keys(), column)
        yield from ((where, name, row[name]) for where, row in read_rows(file, columns=[name]))


def _tar_values(file: File, column: str | None) -> Iterator[tuple[str, str, Any]]:
    name = _text_column(str(file), StreamingDataset(file, columns=[]).columns, column)
    for sample in StreamingDataset(file, columns=["__key__", name]):
        yield f"{file}, sample {sample['__key__']}", name, sample[name]


def _text_column(where: str, names: Collection[str], column: str | None) -> str:
    wanted = [column] if column else COLUMNS
    if found := next((name for name in wanted if name in names), None):
        return found
    raise InputError(f"{where} has no column {wanted[0]}, only: {', '.join(names):.200}. {_advice(names)}")


def _advice(names: Collection[str]) -> str:
    if any(name in names for name in TOKEN_COLUMNS):
        return "To train on token ids, save them as Parquet, or make shards with `raywake shard write`."
    return (
        "Set task.column to the one that holds each document's text, or its token ids. "
        "Chats need the column messages, or prompt and completion."
    )
