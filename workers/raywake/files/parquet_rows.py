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
            file = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
            if twice := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
            yield file
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise InputError(f"Cannot read {path} as Parquet: {error}") from None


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
                values = {name: python_values(batch[name], scalars) for name in names}
                for at in range(batch.num_rows):
                    number += 1
                    yield {name: column[at] for name, column in values.items()}, partial(where, number)
