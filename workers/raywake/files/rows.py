"""Reads one file of any table format as rows."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from raywake.errors import InputError, suggest
from raywake.files.cell_types import CellSurvey, parse_row
from raywake.files.csv_rows import csv_rows
from raywake.files.formats import format_of
from raywake.files.json_rows import json_rows
from raywake.files.lines import Row, Where, text_rows
from raywake.files.parquet_rows import open_parquet, parquet_rows
from raywake.files.streams import Location, as_storage_path
from raywake.storage.path import StoragePath

ROW_FORMATS = "jsonl", "csv", "parquet", "text"


def read_rows(
    location: Location, format: str | None = None, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Stream a file's rows, each after a text that names the file and the line or row.

    A CSV file is read twice, since all its rows decide which columns are numbers.

    Args:
        location: a path or a URI. A compressed file is unpacked.
        format: jsonl (also a JSON array), csv (also TSV), parquet or text. By default, the name tells.
        columns: the only ones to give. A JSON object that lacks one has None there.

    Raises:
        InputError: the file cannot be read, a row is malformed, or a table lacks one of `columns`.
    """
    path = as_storage_path(location)
    if format is not None and format not in ROW_FORMATS:
        raise InputError(f"There is no format of rows {format}. {suggest(format, ROW_FORMATS)}")
    if (format := format or format_of(path.name)) not in ROW_FORMATS:
        raise InputError(f"Cannot tell the format of {path}. Name it: {', '.join(ROW_FORMATS)}.")
    if isinstance(columns, str):
        columns = [columns]
    if format == "csv":
        rows = _typed_csv_rows(path, columns)
    elif format == "parquet":
        with open_parquet(path) as file:
            _check_columns(path, columns, file.schema_arrow.names)
        rows = parquet_rows(path, columns=columns)
    elif format == "text":
        _check_columns(path, columns, ["text"])
        rows = text_rows(path)
    else:
        rows = json_rows(path)
    for row, where in rows:
        yield where(), row if columns is None else {name: row.get(name) for name in columns}


def _typed_csv_rows(path: StoragePath, columns: Sequence[str] | None) -> Iterator[tuple[Row, Where]]:
    if first := next(csv_rows(path), None):
        _check_columns(path, columns, list(first[0]))
    survey = CellSurvey.of([path], columns)
    for note in survey.notes():
        warnings.warn(note, stacklevel=1)
    parsers = survey.parsers()
    return ((parse_row(row, where, parsers), where) for row, where in csv_rows(path))


def _check_columns(path: StoragePath, wanted: Sequence[str] | None, names: Sequence[str]) -> None:
    for name in wanted or ():
        if name not in names:
            raise InputError(f"{path} has no column {name}. {suggest(name, names)}")
