"""Reads input files as rows of Python values. An error names the file and the line."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

import pyarrow as pa

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.errors import InputError
from raywake.files.json_rows import json_rows
from raywake.files.lines import Row, Where, located_lines, text_rows
from raywake.files.parquet_rows import parquet_rows
from raywake.streaming.mds import images
from raywake.streaming.mds.decoding import UNDECODABLE

FIRST_ROWS = 1000  # from which the columns' types are taken
# A leading zero or sign, as in a postcode or a telephone number, makes it text.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_NUMBER = re.compile(r"-?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|-?inf|nan|", re.ASCII | re.I)
_CODE = re.compile(r"[+0]\d+|\d{19,}")
_AS_WRITTEN = re.compile(r"-?(\d{1,3}([.,'\s]\d{3})+|\d+)([.,\uff0e]\d+)?")  # a number in some country's way


@dataclass(frozen=True)
class RowReader:
    """Reads the rows of files of one format. `cells` parses each CSV column that is not text."""

    format: str
    classes: Sequence[str] = ()
    cells: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs, given: Mapping[str, Callable[[str], Any]]) -> "RowReader":
        """A reader for these files. A CSV column that is not `given` gets the type of its first rows."""
        reader = cls(inputs.format, inputs.classes)
        cells: dict[str, Callable[[str], Any]] = {}
        if inputs.format == "csv" and (rows := reader.first(inputs.sources)):
            for name in rows[0]:
                values = [row.get(name, "").strip() for row in rows]
                if all(map(_INTEGER.fullmatch, values)):
                    cells[name] = to_integer
                elif _are_numbers(list(filter(None, values))):
                    cells[name] = to_number
        return cls(inputs.format, reader.classes, {**cells, **given})

    @property
    def first_count(self) -> int:
        """How many rows the columns are taken from. All rows of images have the same columns."""
        return 1 if self.format == "images" else FIRST_ROWS

    def first(self, sources: Sequence[InputFile]) -> list[Row]:
        return [row for row, _ in islice(self.read(sources), self.first_count)]

    def read(self, sources: Sequence[InputFile]) -> Iterator[tuple[Row, Where]]:
        formats: dict[str, Callable[[InputFile], Iterator[tuple[Row, Where]]]] = {
            "jsonl": lambda source: json_rows(source.file, source.span),
            "text": lambda source: text_rows(source.file, source.span),
            "parquet": lambda source: parquet_rows(source.file, source.span),
            "csv": self._csv,
            "images": self._image,
        }
        for source in sources:
            try:
                yield from formats[self.format](source)
            except (OSError, pa.ArrowException) as error:
                raise InputError(f"Cannot read {source.file} as {self.format}: {error}") from None

    def _image(self, source: InputFile) -> Iterator[tuple[Row, Where]]:
        data = source.file.parent.read(source.file.name)
        try:
            images.decode_file(data)
        except UNDECODABLE as error:
            raise InputError(f"Cannot read the image {source.file}: {error}. Remove or replace it.") from None
        label = {"label": self.classes.index(source.label)} if self.classes else {}
        yield {"image": data, "path": source.name, **label}, source.file.__str__

    def _csv(self, source: InputFile) -> Iterator[tuple[Row, Where]]:
        lines = (line for line, _ in located_lines(source.file))
        first = next(lines, "")
        delimiter = "\t" if source.suffix == ".tsv" else max(",;\t", key=re.sub('"[^"]*"', "", first).count)
        csv.field_size_limit(2**31 - 1)
        spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
        table = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)

        def where(line: int) -> str:
            return f"{source.file}, line {line}"

        try:
            names = [name.strip() for name in next(dropwhile(_is_blank, table), [])]
            while names and not names[-1]:  # after a delimiter at the line's end
                names.pop()
            if not all(names) or len(set(names)) < len(names):
                raise ValueError(f"the first line must give each column a name of its own; got {names}")
            for cells in table:
                if _is_blank(cells):
                    continue
                if len(cells) < len(names) or not _is_blank(cells[len(names) :]):
                    fix = "The first line must name the columns, with no title above it"
                    raise ValueError(f"it has {len(cells)} cells, and the first line has {len(names)}. {fix}")
                yield dict(map(self._cell, names, cells)), partial(where, table.line_num)
        except InputError:
            raise
        except (csv.Error, ValueError) as error:
            raise InputError(f"{where(table.line_num)}: {error}.") from None

    def _cell(self, name: str, text: str) -> tuple[str, Any]:
        try:
            return name, self.cells.get(name, str)(text)
        except ValueError as error:
            fix = f"Correct it; `raywake shard write` also takes --column {name}=str"
            raise ValueError(f"the column {name} has {text!r:.60}, but {error}. {fix}") from None


def to_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text.strip()):
        raise ValueError("its type is a whole number")
    return int(text)


def to_number(text: str) -> float:
    if not _NUMBER.fullmatch(text.strip()):
        raise ValueError("its type is a number")
    return float(text.strip() or "nan")


def _are_numbers(values: Sequence[str]) -> bool:
    """Whether most values look like numbers. Then "n/a" or "1,5" among them is an error, and not text."""
    like = sum(bool(_NUMBER.fullmatch(value) or _AS_WRITTEN.fullmatch(value)) for value in values)
    return 2 * like > len(values) and not any(map(_CODE.fullmatch, values))


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))
