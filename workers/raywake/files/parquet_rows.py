"""The rows of a Parquet file."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from raywake.errors import InputError
from raywake.files.arrow_values import Scalars, exact_scalars, python_values
from raywake.files.lines import Row, Where
from raywake.files.streams import CHUNK_BYTES, open_bytes
from raywake.storage.path import StoragePath

BATCH_ROWS = 256


@contextmanager
def open_parquet(path: StoragePath) -> Iterator[pq.ParquetFile]:
    """Open a file so that it is read a page at a time, however large its row groups are."""
    with open_bytes(path) as stream:
        try:
            opened = partial(pq.ParquetFile, stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
            file = opened()
            if int96_columns(file) and _outlasts_nanoseconds(
                wide := opened(coerce_int96_timestamp_unit="us")
            ):
                file = wide
            if twice := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
            yield file
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def int96_columns(file: pq.ParquetFile) -> list[str]:
    """The columns of times in the form that Spark, Hive and Impala write."""
    return [column.path for column in file.schema if column.physical_type == "INT96"]


def _outlasts_nanoseconds(file: pq.ParquetFile) -> bool:
    """Whether a time, such as 9999-12-31, would wrap around in pyarrow's default unit for INT96."""
    for batch in file.iter_batches(columns=int96_columns(file), use_threads=False):
        pending = list(batch.columns)
        while pending:
            column = pending.pop()
            if pa.types.is_struct(column.type):
                pending += column.flatten()
            elif pa.types.is_nested(column.type):
                pending.append(column.values)
            elif pa.types.is_timestamp(column.type):
                counts = column.drop_null().cast(pa.int64()).to_numpy()
                if abs(counts).max(initial=0) >= 2**63 // 1000:
                    return True
    return False


def parquet_rows(
    path: StoragePath,
    span: range | None = None,
    columns: Collection[str] | None = None,
    scalars: Scalars = exact_scalars,
) -> Iterator[tuple[Row, Where]]:
    """The rows of the row groups in `span`, or of all, with those of `columns` that the file has."""

    def where(row: int) -> str:
        return f"{path}, row {row}"

    with open_parquet(path) as file:
        groups = span or range(file.num_row_groups)
        names = [name for name in file.schema_arrow.names if columns is None or name in columns]
        number = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        for group in groups:
            for batch in file.iter_batches(BATCH_ROWS, [group], names, use_threads=False):
                values = {}
                for name in names:
                    try:
                        values[name] = python_values(batch[name], scalars)
                    except (ValueError, pa.ArrowException) as error:
                        raise InputError(f"Cannot read the column {name} of {path}: {error}.") from None
                for at in range(batch.num_rows):
                    number += 1
                    yield {name: column[at] for name, column in values.items()}, partial(where, number)
