"""Chooses an encoding for each column of some input files, and encodes their rows as records."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.ray_write import record_table
from raywake.data.ingest.readers import Row, RowReader, Where, to_number
from raywake.errors import InputError, suggest
from raywake.streaming.mds.columns import encoding_of
from raywake.streaming.mds.encodings import DTYPES
from raywake.streaming.mds.packing import ShardEncoder

SKIP = "skip"
BATCH_BYTES = 16 * 2**20
_BINARY = "bytes", "jpeg", "png"
_MAGIC = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png"}


@dataclass(frozen=True)
class Conversion:
    """How rows become records: the encoding of each column that is kept, and the columns left out."""

    reader: RowReader
    columns: Mapping[str, str]
    skipped: frozenset[str]

    @classmethod
    def of(cls, inputs: Inputs, options: Sequence[str]) -> "Conversion":
        """Choose the encodings from the first rows. `options` are the values of --column, which win."""
        given = dict(map(_parse_option, options))
        reader = RowReader.of(inputs, {name: _cell_type(encoding) for name, encoding in given.items()})
        if not (rows := reader.first(inputs.sources)):
            raise InputError(f"{inputs.sources[0].file} has no rows.")
        names = dict.fromkeys(name for row in rows for name in row)
        for name in given.keys() - names:
            if inputs.format != "jsonl" or given[name] not in ("json", SKIP):  # a key may first come later
                raise InputError(f"--column: the input has no column {name}. {suggest(name, names)}")
        columns = {name: _encoding([row.get(name) for row in rows]) for name in names}
        if columns.get("image") == "bytes" and inputs.format == "images":
            columns["image"] = "jpeg"  # readers tell a file's format from its bytes
        skipped = frozenset(name for name, encoding in given.items() if encoding == SKIP)
        columns = {name: encoding for name, encoding in (columns | given).items() if name not in skipped}
        return cls(reader, columns, skipped)

    def batches(self, encoder: ShardEncoder, part: Sequence[InputFile]) -> Iterator[pa.Table]:
        """A part's records in tables for `write_records`. The work is counted in bytes of input."""
        records: list[bytes] = []
        size = 0
        for record in self.records(encoder, part):
            if size > BATCH_BYTES:
                yield record_table(records)
                records, size = [], 0
            records.append(record)
            size += len(record) + 100
        yield record_table(records, work=sum(source.size for source in part))

    def records(self, encoder: ShardEncoder, part: Sequence[InputFile]) -> Iterator[bytes]:
        for row, where in self.reader.read(part):
            self._check(row, where)
            try:
                yield encoder.record({name: row.get(name) for name in self.columns})
            except ValueError as error:
                fix = "Correct it, or choose another encoding, as in --column NAME=json"
                raise InputError(f"{where()}: {error}. {fix}.") from None

    def _check(self, row: Row, where: Where) -> None:
        """Refuse a row that would come back from the shards as something else, or not at all."""
        for name, encoding in self.columns.items():
            value = row.get(name)
            if value is None and encoding in _BINARY:
                problem = "null, which MDS cannot store among bytes"
            elif isinstance(value, bytes) and encoding == "json":  # a writer stores bytes as they are
                problem = "bytes, not JSON"
            else:
                continue
            raise InputError(f"{where()}: {name} is {problem}. Correct it, or add --column {name}={SKIP}.")
        if extra := row.keys() - self.columns.keys() - self.skipped:
            name = min(extra)
            fix = f"Add --column {name}=json, or ={SKIP}"
            raise InputError(f"{where()}: the first rows have no {name}. {fix}.")


def _parse_option(option: str) -> tuple[str, str]:
    name, _, encoding = option.rpartition("=")
    if not name:
        raise InputError(f"--column takes NAME=ENCODING, such as tokens=ndarray:int32; got {option}.")
    if encoding != SKIP:
        encoding_of(name, encoding)
    return name, encoding


def _cell_type(encoding: str) -> Callable[[str], Any]:
    """How a CSV cell is read for an encoding that the user has chosen."""
    if encoding.startswith(("int", "uint", "str_int")):
        return int
    if encoding.startswith(("float", "str_float")):
        return to_number
    if encoding.startswith(("json", "ndarray")):
        return json.loads
    return str.encode if encoding == "bytes" else str


def _encoding(values: Sequence[Any]) -> str:
    """The encoding that fits a column's first values; json if no other does."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return "str"
    if kinds == {int, float} and any(type(item) is int and abs(item) > 2**53 for item in values):
        return "json"  # a float would round it
    if kinds - {type(None)} == {bytes}:
        formats = [_image_format(item) for item in values if item is not None]
        return "bytes" if "bytes" in formats else formats[0]
    try:
        arrays = [np.asarray(value) for value in values if not _has_booleans(value)]
    except ValueError:  # ragged
        return "json"
    dtypes = {array.dtype.name for array in arrays if array.size}
    if len(arrays) < len(values) or not dtypes or not dtypes <= DTYPES.keys():
        return "json"
    dtype = np.result_type(*dtypes).name
    are_arrays = {array.ndim > 0 for array in arrays}
    if len(are_arrays) > 1 or (len(dtypes) > 1 and "uint64" in dtypes):
        return "json"
    if any(are_arrays):
        return f"ndarray:{dtype}"
    return "int" if dtype == "int64" else dtype


def _image_format(data: bytes) -> str:
    """jpeg or png, or bytes for anything else."""
    return next((name for magic, name in _MAGIC.items() if data.startswith(magic)), "bytes")


def _has_booleans(value: Any) -> bool:
    """Whether the value is or holds a boolean, which numpy would take for a number."""
    return any(map(_has_booleans, value)) if isinstance(value, list) else isinstance(value, bool)
