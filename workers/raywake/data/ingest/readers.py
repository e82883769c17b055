"""Reads the input files of one format as rows, with the columns that their folders add."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raywake.data.ingest.discovery import InputFile
from raywake.files.cell_types import Parsers, parse_row
from raywake.files.csv_rows import csv_rows
from raywake.files.json_rows import json_rows
from raywake.files.lines import Row, Where, text_rows
from raywake.files.parquet_rows import open_parquet, parquet_rows
from raywake.files.streams import open_bytes

LAST_YEAR = 32767


@dataclass(frozen=True)
class RowReader:
    """`parsers` are for the CSV columns that are not text. `skipped` columns are null, and not decoded."""

    format: str
    classes: Sequence[str] = ()
    parsers: Parsers = field(default_factory=dict)
    skipped: frozenset[str] = frozenset()

    def read(self, sources: Sequence[InputFile]) -> Iterator[tuple[Row, Where]]:
        for source in sources:
            for row, where in self._rows(source):
                for name, value in source.partition.items():
                    row.setdefault(name, value)
                for name in self.skipped & row.keys():
                    row[name] = None
                yield row, where

    def _rows(self, source: InputFile) -> Iterator[tuple[Row, Where]]:
        if self.format == "csv":
            return ((parse_row(row, where, self.parsers), where) for row, where in csv_rows(source.file))
        if self.format == "parquet":
            return self._parquet(source)
        if self.format == "images":
            return self._image(source)
        return (json_rows if self.format == "jsonl" else text_rows)(source.file, source.span)

    def _image(self, source: InputFile) -> Iterator[tuple[Row, Where]]:
        with open_bytes(source.file) as file:
            data = file.read()
        label = {"label": self.classes.index(source.label)} if self.classes else {}
        yield {"image": data, "path": source.name, **label}, source.file.__str__

    def _parquet(self, source: InputFile) -> Iterator[tuple[Row, Where]]:
        """The rows as MDS can hold them: times and decimals as text, and Hugging Face's files as bytes."""
        with open_parquet(source.file) as file:
            unread = dict.fromkeys(self.skipped.intersection(file.schema_arrow.names))
            fields = [item for item in file.schema_arrow if item.name not in unread]
        files = [item.name for item in fields if _is_file(item.type)]
        names = [item.name for item in fields]
        for row, where in parquet_rows(source.file, source.span, names, _as_text):
            for name in files:
                if row[name] is not None and row[name]["bytes"] is not None:
                    row[name] = row[name]["bytes"]
            yield row | unread, where


def _is_file(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {item.name for item in kind} == {"bytes", "path"}


def _as_text(column: pa.Array) -> list[Any]:
    kind = column.type
    if kind == pa.uuid():
        return [value and str(value) for value in column.to_pylist()]
    if not (pa.types.is_decimal(kind) or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind))):
        return column.to_pylist()
    texts = column.cast(pa.string())
    if _outlasts_text(column) or pc.any(pc.starts_with(texts, "<")).as_py():  # <value out of range>
        fix = "Correct its unit, or leave it out with --column NAME=skip"
        raise ValueError(f"it has a time past the year 32767, or as long before the year 0. {fix}")
    return texts.to_pylist()


def _outlasts_text(column: pa.Array) -> bool:
    """Whether it has a year that Arrow would write as `<value out of range>`, or wrap around in silence."""
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return False
    years = column.drop_null().to_numpy(zero_copy_only=False).astype("datetime64[Y]").astype(np.int64) + 1970
    return bool((abs(years) > LAST_YEAR).any())
