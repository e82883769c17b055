"""Chooses an encoding for each column of some input files, and encodes their rows as records."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.ray_write import record_table
from raywake.data.ingest.readers import RowReader, to_number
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
    reader: RowReader
    columns: Mapping[str, str]
    skipped: frozenset[str]

    @classmethod
    def of(cls, inputs: Inputs, options: Sequence[str]) -> "Conversion":
        """`options` are those of --column."""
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
        """For `write_records`. The work is counted in bytes of input."""
        records, size = list[bytes](), 0
        for record in self.records(encoder, part):
            if size > BATCH_BYTES:
                yield record_table(records)
                records, size = [], 0
            records.append(record)
            size += len(record) + 100
        yield record_table(records, work=sum(source.size for source in part))

    def records(self, encoder: ShardEncoder, part: Sequence[InputFile]) -> Iterator[bytes]:
        binary = {name for name, encoding in self.columns.items() if encoding in _BINARY}
        for row, where in self.reader.read(part):
            # A writer stores bytes as they are, so they would come back as something else, or not at all.
            for name, encoding in self.columns.items():
                value = row.get(name)
                if value is None if name in binary else isinstance(value, bytes) and encoding == "json":
                    what = "null, which MDS cannot store among bytes" if value is None else "bytes, not JSON"
                    raise InputError(
                        f"{where()}: {name} is {what}. Correct it, or add --column {name}={SKIP}."
                    )
            try:
                if extra := row.keys() - self.columns.keys() - self.skipped:
                    name = min(extra)
                    raise ValueError(f"the first rows have no {name}. Add --column {name}=json, or ={SKIP}")
                yield encoder.record({name: row.get(name) for name in self.columns})
            except ValueError as error:
                fix = "" if extra else ". Correct it, or choose another encoding, as in --column NAME=json"
                raise InputError(f"{where()}: {error}{fix}.") from None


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
    return (
        json.loads if encoding.startswith(("json", "ndarray")) else str.encode if encoding == "bytes" else str
    )


def _encoding(values: Sequence[Any]) -> str:
    """The one that fits a column's first values; json if no other does."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return "str"
    if kinds == {int, float} and any(type(item) is int and abs(item) > 2**53 for item in values):
        return "json"  # a float would round it
    if kinds - {type(None)} == {bytes}:
        given = [item for item in values if item is not None]
        found = [
            next((name for magic, name in _MAGIC.items() if item.startswith(magic)), None) for item in given
        ]
        return (found[0] if all(found) else None) or "bytes"
    try:
        arrays = [np.asarray(value) for value in values if not _has_flags(value)]
    except ValueError:  # ragged
        return "json"
    dtypes = {array.dtype.name for array in arrays if array.size}
    if len(arrays) < len(values) or not dtypes or not dtypes <= DTYPES.keys():
        return "json"
    dtype, are_arrays = np.result_type(*dtypes).name, {array.ndim > 0 for array in arrays}
    if len(are_arrays) > 1 or (len(dtypes) > 1 and "uint64" in dtypes):
        return "json"
    return f"ndarray:{dtype}" if any(are_arrays) else "int" if dtype == "int64" else dtype


def _has_flags(value: Any) -> bool:
    """numpy would take them for numbers."""
    return any(map(_has_flags, value)) if isinstance(value, list) else isinstance(value, bool)
