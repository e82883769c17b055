"""Reads input files as rows of Python values. An error names the file and the line."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.errors import InputError
from raywake.files.streams import CHUNK_BYTES, open_bytes, unpacked_chunks
from raywake.files.text import decode_lines
from raywake.streaming.mds import images
from raywake.streaming.mds.decoding import UNDECODABLE

FIRST_ROWS = 1000  # from which the columns' types are taken
Row = dict[str, Any]
Where = Callable[[], str]  # names a row's file and line, which are worked out only for an error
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


def _jsonl(source: InputFile) -> Iterator[tuple[Row, Where]]:
    for line, where in _lines(source):
        if line.strip():
            try:
                row = json.loads(line)
                if not isinstance(row, dict):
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
    """A Parquet column as Python values. Numbers keep their type, and lists of them become arrays."""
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


def _lines(source: InputFile) -> Iterator[tuple[str, Where]]:
    """The lines that start in the source's span, or in all of it, with their ends as they are."""
    with open_bytes(source.file) as file:
        if source.span:
            start, data = _whole_lines(file, source.span)
            chunks = iter([data])
        else:
            start, chunks = 0, unpacked_chunks(file)
        where = partial(_name_line, source, start)
        lines = decode_lines(chunks, where, translate_ends=False, longest=None)
        for number, line in enumerate(_split_old_mac_lines(lines), 1):
            # Files that were joined with `cat` have a byte order mark where each began.
            yield line.removeprefix("\ufeff"), partial(where, number)


def _whole_lines(file: io.BufferedReader, span: range) -> tuple[int, bytes]:
    """The offset of the first line that starts in the span, and the bytes of all that do."""
    if span.start:
        file.seek(span.start - 1)
        file.readline()
    start = file.tell()
    data = file.read(max(0, span.stop - start))
    if data and not data.endswith(b"\n"):
        data += file.readline()
    return start, data


def _split_old_mac_lines(lines: Iterator[str]) -> Iterator[str]:
    """Split a last line at its carriage returns: a file that has no other line ends comes as one line."""
    for line in lines:
        if line.endswith("\n"):
            yield line
        else:
            yield from io.StringIO(line, newline="")


def _name_line(source: InputFile, start: int, number: int) -> str:
    """The file, and the line that is `number` when counted from the byte offset `start`."""
    with open_bytes(source.file) as file:
        for offset in range(0, start, CHUNK_BYTES):
            number += file.read(min(CHUNK_BYTES, start - offset)).count(b"\n")
    return f"{source.file}, line {number}"
