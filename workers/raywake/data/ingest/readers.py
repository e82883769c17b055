"""Reads input files as rows of Python values. An error names the file and the line."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.errors import InputError
from raywake.streaming.mds import images
from raywake.streaming.mds.decoding import UNDECODABLE

FIRST_ROWS = 1000  # from which the columns' types are taken
BUFFER_BYTES = 2**20
Row = dict[str, Any]
Where = Callable[[], str]  # worked out only for an error
# A leading zero or sign, as in a postcode or a telephone number, makes it text.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_NUMBER = re.compile(r"-?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|-?inf|nan|", re.ASCII | re.I)
_CODE = re.compile(r"[+0]\d+|\d{19,}")
_AS_WRITTEN = re.compile(r"-?(\d{1,3}([.,'\s]\d{3})+|\d+)([.,\uff0e]\d+)?")  # a number in some country's way


@dataclass(frozen=True)
class RowReader:
    """`cells` has the type of each CSV column that is not text."""

    format: str
    classes: Sequence[str] = ()
    cells: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs, given: Mapping[str, Callable[[str], Any]]) -> "RowReader":
        """The types of CSV columns that are not `given` are those that fit their first rows."""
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

    def first(self, sources: Sequence[InputFile]) -> list[Row]:
        return [row for row, _ in islice(self.read(sources), 1 if self.format == "images" else FIRST_ROWS)]

    def read(self, sources: Sequence[InputFile]) -> Iterator[tuple[Row, Where]]:
        formats = {
            "jsonl": _jsonl,
            "text": _text,
            "parquet": _parquet,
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
        lines = (line for line, _ in _lines(source))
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
                if (len(cells) < len(names) and not _is_blank(cells)) or not _is_blank(cells[len(names) :]):
                    raise ValueError(f"it has {len(cells)} cells, and the first line has {len(names)}")
                if not _is_blank(cells):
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
    """If most look so, one such as "n/a" or "1,5" is an error, and does not turn the column into text."""
    like = sum(bool(_NUMBER.fullmatch(value) or _AS_WRITTEN.fullmatch(value)) for value in values)
    return 2 * like > len(values) and not any(map(_CODE.fullmatch, values))


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def _jsonl(source: InputFile) -> Iterator[tuple[Row, Where]]:
    for line, where in _lines(source):
        if line.strip():
            try:
                if not isinstance(row := json.loads(line), dict):
                    raise ValueError(f"it is a {type(row).__name__}")
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{where()}: expected one JSON object on each line ({reason}).") from None
            yield row, where


def _text(source: InputFile) -> Iterator[tuple[Row, Where]]:
    return (({"text": line.rstrip("\r\n")}, where) for line, where in _lines(source) if line.strip())


def _parquet(source: InputFile) -> Iterator[tuple[Row, Where]]:
    def where(row: int) -> str:
        return f"{source.file}, row {row}"

    with pq.ParquetFile(source.file.path, filesystem=source.file.filesystem) as file:
        groups = source.span or range(file.num_row_groups)
        number = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        for batch in file.iter_batches(256, row_groups=groups):
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                yield dict(zip(batch.schema.names, values, strict=True)), partial(where, number)


def _values(column: pa.Array) -> Sequence[Any]:
    """Numbers keep their type, and lists of them become arrays."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    listed = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    leaves = column.flatten() if listed else column
    numeric = pa.types.is_integer(leaves.type) or pa.types.is_floating(leaves.type)
    if numeric and not (column.null_count or leaves.null_count):
        return column.to_numpy(zero_copy_only=False)
    if pa.types.is_struct(kind) and {item.name for item in kind} == {"bytes", "path"}:
        return column.flatten()[kind.get_field_index("bytes")].to_pylist()  # a file, from Hugging Face
    as_text = pa.types.is_decimal(kind) or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind))
    return (column.cast(pa.string()) if as_text else column).to_pylist()


@contextmanager
def _opened(source: InputFile) -> Iterator[io.BufferedReader]:
    filesystem, path = source.file.filesystem, source.file.path
    with filesystem.open_input_file(path) as file:
        stream = pa.CompressedInputStream(file, source.codec) if source.codec else file
        yield io.BufferedReader(stream, BUFFER_BYTES)


def _lines(source: InputFile) -> Iterator[tuple[str, Where]]:
    """Those that start in the source's span, with their ends."""

    def where(offset: int, further: int) -> str:
        with _opened(source) as again:
            sizes = (min(BUFFER_BYTES, offset - at) for at in range(0, offset, BUFFER_BYTES))
            return f"{source.file}, line " + str(
                1 + further + sum(again.read(size).count(b"\n") for size in sizes)
            )

    with _opened(source) as file:
        if offset := source.span.start if source.span else 0:
            offset = file.seek(offset - 1) + len(file.readline())
        for line in file:
            if source.span and offset >= source.span.stop:
                return
            # A file with old Macs' line ends comes as one line.
            for further, part in enumerate([line] if line.endswith(b"\n") else line.splitlines(True)):
                try:
                    if "\0" in (text := part.removeprefix(codecs.BOM_UTF8).decode()):
                        raise ValueError
                except ValueError:
                    problem = "this is not a line of UTF-8 text. Save the file as UTF-8."
                    raise InputError(f"{where(offset, further)}: {problem}") from None
                yield text, partial(where, offset, further)
            offset += len(line)
