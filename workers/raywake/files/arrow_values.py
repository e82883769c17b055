"""The exact values of an Arrow column, as Python and numpy objects."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

Scalars = Callable[[pa.Array], list[Any]]  # the values of a column that has no columns within it
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_RAY_TENSORS = "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"


def exact_scalars(column: pa.Array) -> list[Any]:
    """What pyarrow gives, and numpy's types for the times that Python's cannot hold."""
    if column.type == pa.time64("ns"):  # as the time since midnight
        counts = column.cast(pa.int64()).to_pylist()
        return [None if count is None else np.timedelta64(count, "ns") for count in counts]
    try:
        return column.to_pylist()
    except OverflowError:  # such as a year after 9999
        return list(map(_time, column, column.to_numpy(zero_copy_only=False)))


def python_values(column: pa.Array | pa.ChunkedArray, scalars: Scalars = exact_scalars) -> Sequence[Any]:
    """One value for each row, which does not depend on the other rows. A null is None.

    Numbers keep their numpy type, and a list of numbers without a null is an array. A struct is a dict, a
    map is a list of pairs, and what is within them, or within any other list, is a plain Python value.
    """
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks == 1:
            return python_values(column.chunk(0), scalars)
        return [value for chunk in column.chunks for value in python_values(chunk, scalars)]
    kind = column.type
    if pa.types.is_dictionary(kind):
        return python_values(column.dictionary_decode(), scalars)
    if isinstance(kind, pa.FixedShapeTensorType) or getattr(kind, "extension_name", "") in _RAY_TENSORS:
        return [_tensor(flat, kind) for flat in python_values(column.storage, scalars)]
    if _is_number(kind):
        return _with_nulls(column, _numbers(column.drop_null()))
    if isinstance(kind, _LISTS) and _is_number(kind.value_type):
        return _with_nulls(column, _arrays(column.drop_null()))
    return _plain(column, scalars)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _numbers(column: pa.Array) -> Any:
    return column.to_numpy(zero_copy_only=False, writable=True)


def _with_nulls(column: pa.Array, values: Any) -> Any:
    """Put None between `values`, which are those of the rows that are not null."""
    if not column.null_count:
        return values
    remaining = iter(values)
    return [next(remaining) if is_valid else None for is_valid in column.is_valid().to_pylist()]


def _split(items: Any, lists: pa.Array) -> list[Any]:
    bounds = accumulate(lists.value_lengths().to_pylist(), initial=0)
    return [items[start:stop] for start, stop in pairwise(bounds)]


def _arrays(lists: pa.Array) -> list[Any]:
    items = lists.flatten()
    if not items.null_count:
        return _split(_numbers(items), lists)
    return [row.to_pylist() if row.null_count else _numbers(row) for row in _split(items, lists)]


def _tensor(flat: Any, kind: Any) -> Any:
    if flat is None:
        return None
    array = np.asarray(flat).reshape(kind.shape)
    return array.transpose(kind.permutation) if getattr(kind, "permutation", None) else array


def _plain(column: pa.Array, scalars: Scalars) -> list[Any]:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.dictionary_decode(), scalars)
    if isinstance(kind, pa.BaseExtensionType) and kind not in (pa.uuid(), pa.bool8()):
        return _plain(column.storage, scalars)  # a library's own conversion may unpickle
    if pa.types.is_struct(kind) and kind.num_fields:
        names = [field.name for field in kind]
        fields = [_plain(field, scalars) for field in column.drop_null().flatten()]
        return _with_nulls(column, [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)])
    if pa.types.is_map(kind):
        entries = _plain(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), scalars)
        return [row and [tuple(entry.values()) for entry in row] for row in entries]
    if isinstance(kind, _LISTS):
        lists = column.drop_null()
        return _with_nulls(column, _split(_plain(lists.flatten(), scalars), lists))
    return scalars(column)


def _time(scalar: pa.Scalar, in_numpy: np.generic) -> Any:
    try:
        return scalar.as_py()
    except OverflowError:
        return in_numpy
