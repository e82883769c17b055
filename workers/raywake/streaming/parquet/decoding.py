"""Reads single rows of a row group that is mapped as Arrow, and makes samples or batches of them.

A value depends on its row alone: it is what `python_values` gives for a column of that one row. Numbers,
lists of numbers, text and bytes are taken straight from Arrow's buffers, which is many times faster.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.errors import InputError
from raywake.files.arrow_values import python_values
from raywake.streaming.interface import Map
from raywake.streaming.parquet.schema import image_columns
from raywake.streaming.values import UNDECODABLE, Reading, undecodable

Getter = Callable[[int], Any]  # from a row to a column's value. An array is a view of the mapped file.
Flat = tuple[memoryview, Sequence[int]]  # a column's lists of numbers, end to end, and where each starts
Record = tuple[Sequence[Getter], Sequence[Flat], int]


class MappedRowGroup:
    """The `OpenShard` of a row group."""

    def __init__(self, path: str, batches: Sequence[pa.RecordBatch]) -> None:
        self.path = path
        self.record = _record_maker(batches)


def _record_maker(batches: Sequence[pa.RecordBatch]) -> Callable[[int], Record]:
    getters = [list(map(_getter, batch.columns)) for batch in batches] or [[]]
    flats = [list(map(_flat, batch.columns)) for batch in batches] or [[]]
    starts = list(accumulate(map(len, batches[:-1]), initial=0))

    def record(row: int) -> Record:
        number = bisect_right(starts, row) - 1
        return getters[number], flats[number], row - starts[number]

    if len(batches) > 1:
        return record
    own_getters, own_flats = getters[0], flats[0]
    return lambda row: (own_getters, own_flats, row)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _item_type(kind: pa.DataType) -> np.dtype[Any] | None:
    """For a list of numbers, their type."""
    is_list = pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return np.dtype(kind.value_type.to_pandas_dtype()) if is_list and _is_number(kind.value_type) else None


def _is_plain_lists(column: pa.Array) -> bool:
    return _item_type(column.type) is not None and not column.null_count and not column.values.null_count


def _flat(column: pa.Array) -> Flat:
    """For any other column, or one with nulls, each row is empty."""
    if not _is_plain_lists(column):
        return memoryview(b""), bytes(len(column) + 1)
    if pa.types.is_fixed_size_list(column.type):
        size = column.type.list_size or 1
        return memoryview(column.flatten().to_numpy()), range(0, (len(column) + 1) * size, size)
    offsets = column.offsets.to_numpy()
    size = int(offsets[-1] - offsets[0]) // max(1, len(column))
    if size and (np.diff(offsets) == size).all():  # then no row needs its offsets read
        return memoryview(column.values.to_numpy()), range(offsets[0], offsets[-1] + 1, size)
    return memoryview(column.values.to_numpy()), memoryview(offsets)


def _getter(column: pa.Array) -> Getter:
    kind = column.type
    if column.null_count:
        return partial(_any_value, column)
    if _is_number(kind):
        return column.to_numpy().__getitem__
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _text_getter(column)
    if not _is_plain_lists(column):
        return partial(_any_value, column)
    if pa.types.is_fixed_size_list(kind):
        return column.flatten().to_numpy().reshape(len(column), kind.list_size).__getitem__
    values, offsets = column.values.to_numpy(), memoryview(column.offsets.to_numpy())
    return lambda row: values[offsets[row] : offsets[row + 1]]


def _text_getter(column: pa.Array) -> Getter:
    _, offset_bytes, data_bytes = column.buffers()
    is_large = column.type in (pa.large_string(), pa.large_binary())
    offsets = np.frombuffer(offset_bytes, np.int64 if is_large else np.int32)[column.offset :].data
    data = memoryview(data_bytes or b"")
    if column.type in (pa.binary(), pa.large_binary()):
        return lambda row: data[offsets[row] : offsets[row + 1]].tobytes()
    return lambda row: str(data[offsets[row] : offsets[row + 1]], "utf-8")


def _any_value(column: pa.Array, row: int) -> Any:
    return python_values(column.slice(row, 1))[0]


class RowDecoder:
    """The `Decoder` of rows that have this schema."""

    def __init__(self, schema: pa.Schema, reading: Reading) -> None:
        self._schema, self._reading = schema, reading
        self._names: list[str] = schema.names
        self._item_types = list(map(_item_type, schema.types))
        noted_images = image_columns(schema)
        self._decoders: dict[str, Callable[[Any], Any]] = {}
        self._images = set()
        for field in schema:
            stored = "jpeg" if field.name in noted_images else "bytes"
            if field.name in noted_images or field.name in reading.decoders:
                _check_has_bytes(field)
                encoding = reading.encoding(field.name, stored, upright=True)
                self._decoders[field.name] = partial(_decode, encoding.decode)
                if reading.is_image(field.name, stored):
                    self._images.add(field.name)
        self.layout: Hashable = tuple(self._names), tuple(schema.types), frozenset(self._images)
        self.has_images = bool(self._images)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowDecoder, (self._schema, self._reading)

    def sample(self, record: Record) -> dict[str, Any]:
        getters, _, row = record
        sample = {}
        for name, get in zip(self._names, getters, strict=True):
            try:
                sample[name] = self._decoders.get(name, _owned)(get(row))
            except UNDECODABLE as error:
                raise undecodable(name, error) from error
        return sample

    def batch(self, records: Sequence[Record], map_images: Map = map) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for place, name in enumerate(self._names):
            if (joined := _joined(records, place, self._item_types[place])) is not None:
                batch[name] = joined
                continue
            values = [getters[place](row) for getters, _, row in records]
            if decode := self._decoders.get(name):
                batch[name] = list((map_images if name in self._images else map)(decode, values))
            else:
                batch[name] = _stacked(values)
        return batch

    def samples(self, records: Sequence[Record], map_images: Map = map) -> list[dict[str, Any]]:
        return list(map_images(self.sample, records))


def _check_has_bytes(field: pa.Field) -> None:
    kind = field.type
    is_file = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
    if not (is_file or any(word in str(kind).partition("<")[0] for word in ("binary", "string"))):
        raise InputError(f"decoders: the column {field.name} is {kind}, not bytes or text. Use a transform.")


def _decode(decode: Callable[[memoryview], Any], value: Any) -> Any:
    """Decode bytes, text, or a file as Hugging Face stores it: {bytes, path}."""
    if isinstance(value, dict):
        if value["bytes"] is None and value.get("path"):
            raise ValueError(f"it holds only the path {value['path']}, and not the file")
        value = value["bytes"]
    if value is None:
        return None
    return decode(memoryview(value.encode() if isinstance(value, str) else value))


def _owned(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _joined(records: Sequence[Record], place: int, item_type: np.dtype[Any] | None) -> np.ndarray | None:
    """What `_stacked` gives for lists of numbers of one length, without an array for each. Else None."""
    if item_type is None:
        return None
    rows = [
        items[starts[row] : starts[row + 1]] for _, flats, row in records for items, starts in [flats[place]]
    ]
    if not len(rows[0]) or len(set(map(len, rows))) > 1:
        return None
    return np.frombuffer(bytearray().join(rows), item_type).reshape(len(rows), -1)


def _stacked(values: list[Any]) -> Any:
    """One array of numbers, or of arrays of one shape. Anything else stays a list."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and issubclass(next(iter(kinds)), np.number) and values[0].dtype.kind in "iuf":
        return np.array(values)
    if np.ndarray not in kinds:
        return values
    if len(kinds) == 1 and values[0].dtype.kind in "biuf" and len({value.shape for value in values}) == 1:
        return np.concatenate(values).reshape(len(values), *values[0].shape)
    return list(map(_owned, values))
