"""Files of rows or images as a Ray dataset."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.parquet_tables import ParquetTables
from raywake.data.ingest.readers import RowReader
from raywake.data.ingest.survey import Survey
from raywake.errors import InputError
from raywake.files.images import read_image

BATCH_ROWS = 256
BATCH_BYTES = 32 * 2**20


def read_files(*locations: str | os.PathLike[str], format: str | None = None) -> Any:
    """A `ray.data.Dataset` of Parquet, JSONL, CSV or text files, or of images, for a task's `dataset`.

    JSON and CSV files are read through here, once, to find their columns and types.

    Args:
        locations: files, folders, local globs or URIs.
        format: parquet, jsonl, csv, text or images. By default, the files' names tell.
    """
    inputs = Inputs.find(locations, format)
    if inputs.format == "parquet":
        return _parquet(inputs)
    reader = RowReader(inputs.format, inputs.classes)
    if inputs.format == "images":
        return map_parts(inputs.parts(), partial(_image_batches, reader))
    survey = Survey.of(inputs, reader)
    for note in survey.cells.notes():
        warnings.warn(note, stacklevel=2)
    types = {name: column.arrow_type() for name, column in survey.columns.items()}
    return map_parts(inputs.parts(), partial(_tables, replace(reader, parsers=survey.cells.parsers()), types))


def _parquet(inputs: Inputs) -> Any:
    import ray.data

    tables = ParquetTables.of(inputs.sources)
    if not tables.are_alike or len({source.file.scheme for source in inputs.sources}) > 1:
        return map_parts(inputs.parts(), tables.read)
    # Ray's own reader skips the columns and row groups that a pipeline does not use.
    return ray.data.read_parquet(
        [source.file.path for source in inputs.sources],
        filesystem=inputs.sources[0].file.filesystem,
        file_extensions=None,
        partitioning=None,
    )


def map_parts(
    parts: Sequence[Sequence[InputFile]], read: Callable[[Sequence[InputFile]], Iterator[Any]]
) -> Any:
    """A Ray dataset of the batches that `read` gives for each part, in a task of its own."""
    import ray.data

    class Parts(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *arguments: Any, **options: Any) -> list[Any]:
            unknown = ray.data.block.BlockMetadata(None, None, None, None)
            return [ray.data.ReadTask(partial(_blocks, read, part), unknown) for part in parts]

    return ray.data.read_datasource(Parts(), override_num_blocks=len(parts))


def _blocks(read: Callable[[Sequence[InputFile]], Iterator[Any]], part: Sequence[InputFile]) -> Iterator[Any]:
    from ray.data.block import BlockAccessor

    return map(BlockAccessor.batch_to_block, read(part))


def _tables(
    reader: RowReader, types: Mapping[str, pa.DataType | None], part: Sequence[InputFile]
) -> Iterator[pa.Table]:
    """A column that no Arrow type would give back as it is holds Python objects."""
    from ray.data.extensions import ArrowPythonObjectArray

    rows = reader.read(part)
    while chunk := list(islice(rows, BATCH_ROWS)):
        for row, where in chunk:
            if extra := row.keys() - types.keys():
                raise InputError(f"{where()}: the column {min(extra)} is new. Has the file changed?")
        columns = {}
        for name, kind in types.items():
            values = [row.get(name) for row, _ in chunk]
            columns[name] = (
                ArrowPythonObjectArray.from_objects(values) if kind is None else pa.array(values, kind)
            )
        yield pa.table(columns)


def _image_batches(reader: RowReader, part: Sequence[InputFile]) -> Iterator[dict[str, list[Any]]]:
    """A batch ends at `BATCH_BYTES` of pixels, since a photo has many times the size of its file."""
    batch: dict[str, list[Any]] = {}
    size = 0
    for row, where in reader.read(part):
        row["image"] = np.asarray(read_image(row["image"], where()).convert("RGB"))
        for name, value in row.items():
            batch.setdefault(name, []).append(value)
        size += row["image"].nbytes
        if size >= BATCH_BYTES or len(batch["image"]) == BATCH_ROWS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
