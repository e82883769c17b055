"""The rows of a Parquet file."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raywake.files.lines import Row, Where
from raywake.storage.path import StoragePath


def parquet_rows(path: StoragePath, span: range | None = None) -> Iterator[tuple[Row, Where]]:
    def where(row: int) -> str:
        return f"{path}, row {row}"

    with pq.ParquetFile(path.path, filesystem=path.filesystem) as file:
        groups = span or range(file.num_row_groups)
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
