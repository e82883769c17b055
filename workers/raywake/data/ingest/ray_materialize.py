"""Runs a task's Ray dataset once, into shards that give back the very rows that it would stream.

MDS has no encoding for a bool, a null or a nested value, so a whole row is one MessagePack value.
"""

from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from importlib import import_module
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from raywake.data.ingest.ray_blocks import block_columns
from raywake.data.ingest.ray_write import record_table, write_records
from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.streaming.dataset import StreamingDataset, reader_of
from raywake.streaming.mds.index import INDEX
from raywake.streaming.mds.packing import ShardEncoder

COLUMN = "row-v1"  # the name carries the version of what follows
ARRAY, SCALAR, OBJECTS, TEXT = 1, 2, 3, 4  # MessagePack extension types
# The values that are stored as their type's name and their text. An int is, if it has over 64 bits.
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": int,
    "Decimal": Decimal,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda text: timedelta(microseconds=int(text)),
    "Timestamp": lambda text: import_module("pandas").Timestamp(text),
    "Timedelta": lambda text: import_module("pandas").Timedelta(text),
}


def is_written(folder: StoragePath) -> bool:
    return folder.has(INDEX)


def write_rows(dataset: Any, folder: StoragePath, counted: Callable[[int], None] = lambda rows: None) -> None:
    encoder = ShardEncoder.of({COLUMN: "bytes"})
    records = dataset.map_batches(partial(_records, encoder), batch_size=None, batch_format=None)
    write_records(records, encoder, folder, {}, lambda rows, work: counted(rows))


class StoredRows(StreamingDataset):
    """The rows that `write_rows` has stored."""

    def __init__(self, folder: StoragePath) -> None:
        super().__init__(folder, columns=[COLUMN])
        reader_of(self).unpack = _unpack_row


def _unpack_row(sample: dict[str, Any]) -> dict[str, Any]:
    return _unpack(sample[COLUMN])


def _records(encoder: ShardEncoder, block: Any) -> Iterator[pa.Table]:
    columns = block_columns(block)
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    yield record_table([encoder.record({COLUMN: _pack(row)}) for row in rows])


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_extension, strict_types=True)


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False)


def _extension(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    if (name := type(value).__name__) in _FROM_TEXT:
        text = str(value // timedelta(microseconds=1) if name == "timedelta" else value)
        return msgpack.ExtType(TEXT, _pack([name, text]))
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(
            f"data.ray_data=shards cannot store a {type(value).__name__}. Have the dataset give numbers, "
            "text, bytes, times, arrays, or lists and dicts of them."
        )
    if value.dtype.hasobject:
        return msgpack.ExtType(OBJECTS, _pack([value.shape, list(value.flat)]))
    kind = ARRAY if isinstance(value, np.ndarray) else SCALAR
    return msgpack.ExtType(kind, _pack([value.shape, value.dtype.str, value.tobytes()]))


def _from_extension(kind: int, data: bytes) -> Any:
    if kind == TEXT:
        name, text = _unpack(data)
        return _FROM_TEXT[name](text)
    shape, *fields = _unpack(data)
    if kind == OBJECTS:
        return np.fromiter(fields[0], object, len(fields[0])).reshape(shape)
    array = np.frombuffer(bytearray(fields[1]), fields[0]).reshape(shape)
    return array if kind == ARRAY else array[()]
