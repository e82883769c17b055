"""Files of rows or images as a Ray dataset."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from PIL import ImageOps

from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.readers import RowReader
from raywake.errors import InputError
from raywake.streaming.mds import images

ColumnBatch = dict[str, Any]
BATCH_ROWS = 256


def read_files(*locations: str | os.PathLike[str], format: str | None = None) -> Any:
    """A `ray.data.Dataset` of Parquet, JSONL, CSV or text files, or of images, for a task's `dataset`.

    Args:
        locations: files, folders, local globs or URIs.
        format: parquet, jsonl, csv, text or images. By default, the files' names tell.
    """
    inputs = Inputs.find(locations, format)
    if inputs.format == "parquet":
        import ray.data

        if len({source.file.scheme for source in inputs.sources}) > 1:
            raise InputError("Parquet files that are read together must be on one kind of storage.")
        return ray.data.read_parquet(
            [source.file.path for source in inputs.sources],
            filesystem=inputs.sources[0].file.filesystem,
            file_extensions=None,
        )
    reader = RowReader.of(inputs, {})
    names = list(dict.fromkeys(name for row in reader.first(inputs.sources) for name in row))
    return map_parts(inputs.parts(), partial(_batches, reader, names))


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


def _batches(reader: RowReader, names: Sequence[str], part: Sequence[InputFile]) -> Iterator[ColumnBatch]:
    rows = reader.read(part)
    while chunk := list(islice(rows, BATCH_ROWS)):
        for row, where in chunk:
            if extra := row.keys() - names:
                raise InputError(f"{where()}: the first rows have no {min(extra)}. Give all the same keys.")
        batch = {name: [row.get(name) for row, _ in chunk] for name in names}
        if reader.format == "images":
            batch["image"] = list(map(_pixels, batch["image"]))
        yield batch


def _pixels(data: Any) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(images.decode_file(data)).convert("RGB"))
