"""Reads a `StreamingDataset`: in lanes, with its shards fetched ahead, and a whole batch at a time."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from raywake.data import collate as batches
from raywake.data.batch_layout import PROBE_ROWS, Collator, holds_arrays
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import Partitioner
from raywake.data.sampling.shard_order import ShufflePlanner, lanes_taken
from raywake.data.sources.map_style import (
    WORKER_BATCHES,
    BatchBuilder,
    BatchRequest,
    MapStyleSource,
    probe_rows,
    spread_indices,
)
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host
from raywake.streaming.cache.prefetch import Prefetcher
from raywake.streaming.dataset import StreamingDataset, reader_of
from raywake.streaming.mds.encodings import PICKLE


def open_source(
    dataset: Any, collate: batches.Collate, rank: int, workers: int = 0, persistent: bool = False
) -> MapStyleSource:
    kind = ShardSource if isinstance(dataset, StreamingDataset) else MapStyleSource
    return kind(dataset, collate, rank, workers, persistent)


def ranks_on_node(rank: int, world_size: int) -> range:
    """The ranks that share this rank's cache, by the variables that torchrun and Ray Train set."""
    first = rank - int(os.environ.get("LOCAL_RANK", 0))
    ranks = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return ranks if first >= 0 and rank < ranks.stop <= world_size else range(rank, rank + 1)


def _is_value(columns: Mapping[str, str], field: batches.Field, values: Sequence[Any]) -> bool:
    """Whether these lists or dicts stay whole, as the column decoder leaves them.

    That is so for a stored column, and for a list under any name. What a transform has built around
    tensors, such as two views of an image, is batched as in any other dataset.
    """
    encoding = columns.get(field[0]) if len(field) == 1 else None
    if encoding == PICKLE:
        return True
    kinds = (list, dict) if encoding else (list,)
    if not any(isinstance(value, kinds) for value in values):
        return False
    if not field and isinstance(values[0], list) and {int, str} <= set(map(type, values[0])):
        return False  # the sample is [text, label]
    return not holds_arrays(values)


class _ColumnBatchBuilder(BatchBuilder):
    """Decodes a whole batch at once, unless code of the user's must see each sample."""

    def samples(self, indices: np.ndarray) -> Iterator[Any]:
        reader = reader_of(self.dataset)
        transform = reader.transform
        if reader.runs_user_code or transform is None:
            return super().samples(indices)
        return (transform(sample) for sample in reader.iterate(indices))

    def batch(self, request: BatchRequest, indices: np.ndarray) -> Any:
        reader = reader_of(self.dataset)
        if reader.runs_user_code or reader.transform is not None:
            return super().batch(request, indices)
        if self.collate.is_default and reader.has_columns:
            columns = reader.read_columns(indices)
            if columns is not None:
                return batches.collate_columns(columns)
        samples = reader.read_samples(indices)
        with host_generators_kept():  # only `collate` can draw, and it follows the last sample
            seed_host(derive(request.seed, SeedDomain.SAMPLE, request.epoch, int(indices[-1])))
            return self.collate(samples)


class ShardSource(MapStyleSource):
    builder_class = _ColumnBatchBuilder

    def __init__(self, dataset: StreamingDataset, *arguments: Any) -> None:
        super().__init__(dataset, *arguments)
        if self.samples != StreamingDataset.__len__(dataset):
            raise InputError(f"{type(dataset).__name__} must not change __len__. Wrap the dataset instead.")
        self._reader = reader_of(dataset)
        self._planner = ShufflePlanner(self._reader)
        self._in_flight = self._workers * WORKER_BATCHES
        self._cache_ranks: Sequence[int] = [self._rank]
        self._prefetcher: Prefetcher | None = None

    def _new_collator(self, dataset: StreamingDataset, collate: batches.Collate) -> Collator:
        reader = reader_of(dataset)
        if not reader.has_columns:  # the rows of a Ray dataset, which are batched as when it is streamed
            return Collator(collate, partial(probe_rows, dataset, range(min(self.samples, PROBE_ROWS))))
        first_shard = next(filter(None, reader.shard_samples().tolist()), 0)  # so only one is fetched
        rows = partial(probe_rows, dataset, spread_indices(first_shard))
        return Collator(collate, rows, partial(_is_value, dataset.columns))

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        return self._planner.order(batch_size, **settings)

    def claim_cache(
        self, order: SampleOrder, partitioner: Partitioner, ranks: Sequence[int], prefix: str = ""
    ) -> None:
        """Check that the cache is large enough for these ranks. This rank then prefetches only its part."""
        self._planner.check_cache(order, partitioner, ranks, self._in_flight + 1, prefix)
        self._cache_ranks = ranks

    def prefetch_depth(self) -> int:
        return self._prefetcher.depth if self._prefetcher else 0

    def requests(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Generator[BatchRequest, None, None]:
        budget = self._reader.cache_limit
        if budget is not None:
            own_lanes = lanes_taken(order, partitioner, [self._rank])
            budget = budget * own_lanes // lanes_taken(order, partitioner, self._cache_ranks)
        ahead = max(1, self._planner.batches_ahead(order) - self._in_flight)
        self._prefetcher = Prefetcher(self._reader.open_shards, ahead, self._in_flight, budget)
        return self._prefetcher.follow(super().requests(order, partitioner, epochs, start), self._shards_of)

    def _shards_of(self, requests: Sequence[BatchRequest]) -> Iterable[int]:
        """The numbers of the shards that these requests read, in the order in which they are needed."""
        indices = [indices for request in requests for _, indices in request.parts]
        if not indices:
            return ()
        numbers, _ = self._reader.locate(np.concatenate(indices))
        return dict.fromkeys(numbers.tolist())
