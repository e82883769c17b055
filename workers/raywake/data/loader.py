"""The sample order for any PyTorch loop: as batches, or as a sampler for torch's own loader."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from raywake.data.collate import Collate, collate
from raywake.data.device_prefetch import on_device
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import equal_partition, even_partition
from raywake.data.sampling.samplers import Sampler, with_sampler
from raywake.data.sources.map_style import MapStyleSource
from raywake.data.sources.streaming import ShardSource, open_source, ranks_on_node
from raywake.errors import InputError


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    in_group = dist.is_available() and dist.is_initialized()
    if rank is None:
        rank = dist.get_rank() if in_group else 0
    if world_size is None:
        world_size = dist.get_world_size() if in_group else 1
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be at least 0 and below world_size ({world_size}); got {rank}.")
    return rank, world_size


class _Epochs:
    """A rank's position in an order."""

    def __init__(
        self,
        source: MapStyleSource,
        rank: int,
        world_size: int,
        pad: bool,
        sampler: Sampler | None,
        **settings: Any,
    ) -> None:
        self._source = source
        self._sampler = sampler
        self._settings = settings
        self._cache_ranks = ranks_on_node(rank, world_size)
        self._partitioner = equal_partition(world_size) if pad else even_partition(world_size)
        self._use(self._new_order(settings))
        self._epoch = self._batch = 0

    def __len__(self) -> int:
        return self._order.batches

    def set_epoch(self, epoch: int) -> None:
        """Go to an epoch's start, unless the position is in it. Epochs also advance by themselves."""
        if epoch != self._epoch:
            self._epoch, self._batch = epoch, 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. `lanes` and `window` are taken from the state, unless they were given."""
        epoch, batch = state.get("epoch"), state.get("batch")
        order = self._order
        if "shards" in state and isinstance(self._source, ShardSource):
            stored: dict[str, Any] = {
                name: state.get(name) for name in ("lanes", "window") if self._settings[name] is None
            }
            order = self._new_order(self._settings | stored)
        if changes := order.changes(state):
            name, (before, now) = next(iter(changes.items()))
            raise InputError(f"This position was saved with {name}={before}, not {now}.")
        if not (isinstance(epoch, int) and isinstance(batch, int) and 0 <= batch < max(1, len(self))):
            raise InputError(f"There is no batch {batch} of epoch {epoch}: an epoch has {len(self)}.")
        self._use(order)
        self._epoch, self._batch = epoch, batch

    def _new_order(self, settings: Mapping[str, Any]) -> SampleOrder:
        return with_sampler(self._source.order(**settings), self._sampler, self._source.samples)

    def _use(self, order: SampleOrder) -> None:
        if isinstance(self._source, ShardSource):
            self._source.claim_cache(order, self._partitioner, self._cache_ranks)
        self._order = order

    def _state(self, epoch: int, batch: int) -> dict[str, Any]:
        finished, batch = divmod(batch, max(1, len(self)))
        return self._order.settings() | {"epoch": epoch + finished, "batch": batch}

    def _advance(self) -> None:
        finished, self._batch = divmod(self._batch + 1, self._order.batches)
        self._epoch += finished


class Loader(_Epochs):
    """Yields this rank's part of each global batch of an indexable dataset.

    `batch_size` is global. Each `for` goes on from the loader's position to the end of that epoch.
    `rank` and `world_size` default to those of torch's process group, if there is one.

    Args:
        pad: whether to pad each rank's part to the size of the largest.
        lanes: for a `StreamingDataset`, into how many parts an epoch's shuffled shards are cut. Each batch
            draws on all of them. mosaicml-streaming calls them canonical nodes; see docs/data.md.
        window: how many samples of a lane are shuffled together: mosaicml-streaming's shuffle block.
        device: where batches go. To a GPU, that is through pinned memory, one batch ahead.
        sampler: a `WeightedSampler` or a `LengthSampler`.

    Attributes:
        padding: how many samples at the end of the last batch yielded are padding. They belong in
            neither loss nor metrics. Without `pad`, only a rank that would get no sample gets one.
        wait_seconds: the time that the loop has waited for batches.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
        *,
        collate_fn: Collate = collate,
        persistent_workers: bool = False,
        pad: bool = False,
        lanes: int | None = None,
        window: int | None = None,
        device: torch.device | str = "cpu",
        sampler: Sampler | None = None,
    ) -> None:
        rank, world_size = _rank_and_world_size(rank, world_size)
        source = open_source(dataset, collate_fn, rank, num_workers, persistent_workers)
        settings = {"batch_size": batch_size, "seed": seed, "shuffle": shuffle, "drop_last": drop_last}
        super().__init__(source, rank, world_size, pad, sampler, lanes=lanes, window=window, **settings)
        self._device = torch.device(device)
        self.padding = 0
        self.wait_seconds = 0.0

    def __iter__(self) -> Iterator[Any]:
        asked = time.perf_counter()
        steps = self._source.read(self._order, self._partitioner, [self._epoch], self._batch)
        for (micro_batch,) in on_device(steps, self._device):
            self._advance()
            self.padding = micro_batch.batch_slice.padding
            self.wait_seconds += time.perf_counter() - asked
            yield micro_batch.batch
            asked = time.perf_counter()

    @property
    def prefetch_depth(self) -> int | None:
        """How many of the next batches have their shards on this machine. None without shards."""
        return self._source.prefetch_depth()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded, as JSON values. It loads at any world size."""
        return self._state(self._epoch, self._batch)


class BatchSampler(_Epochs):
    """The indices of `Loader`'s batches, for `torch.utils.data.DataLoader(dataset, batch_sampler=...)`.

    That loader reads ahead, so the sampler cannot know where your loop is. Its methods take `done`: how
    many batches the loop has got from its present `for`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        *,
        pad: bool = False,
        lanes: int | None = None,
        window: int | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        source = open_source(dataset, collate, self._rank)
        settings = {"batch_size": batch_size, "seed": seed, "shuffle": shuffle, "drop_last": drop_last}
        super().__init__(source, self._rank, world_size, pad, sampler, lanes=lanes, window=window, **settings)
        self._began = 0, 0

    def __iter__(self) -> Iterator[list[int]]:
        self._began = self._epoch, self._batch
        for request in self._source.requests(self._order, self._partitioner, [self._epoch], self._batch):
            self._advance()
            yield request.parts[0][1].tolist()

    def padding(self, done: int) -> int:
        """How many samples at the end of the last of those batches are padding."""
        (batch_slice,) = self._partitioner(self._order.size_of(self._began[1] + done - 1), self._rank)
        return batch_slice.padding

    def state_dict(self, done: int | None = None) -> dict[str, Any]:
        """The position after `done` batches, or else after all that the sampler has given out."""
        epoch, batch = (self._epoch, self._batch) if done is None else self._began
        return self._state(epoch, batch + (done or 0))
