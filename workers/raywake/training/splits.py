"""A task's datasets, as the sources that training and evaluation read."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raywake.config.schema import Config
from raywake.data import collate as batches
from raywake.data.batch_layout import Collator
from raywake.data.device_prefetch import on_device
from raywake.data.ingest import ray_materialize
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import (
    BatchSource,
    MicroBatch,
    even_partition,
    whole_batches,
    with_padding,
)
from raywake.data.sampling.samplers import with_sampler
from raywake.data.sources.iterable import IterableSource, is_iterable_dataset
from raywake.data.sources.map_style import MapStyleSource, is_indexable
from raywake.data.sources.ray_data import RayDataSource, RowStream, is_ray_dataset
from raywake.data.sources.row_stream import StreamSource, whole_batches_of
from raywake.data.sources.streaming import ShardSource, open_source, ranks_on_node
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.job import overrides
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_all, seed_host
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RAY_SHARDS
from raywake.task import Task, skips_of
from raywake.training.bad_samples import BadSamples


def split_names(config: Config) -> list[str]:
    """Every split that a run asks its task for."""
    return list(dict.fromkeys(["train", *config.scored_splits, "test"]))


def ray_shards_folder(config: Config, run: StoragePath) -> StoragePath | None:
    """Where a run keeps its Ray datasets as shards. None if it streams them."""
    return run / RAY_SHARDS if config.data.ray_data == "shards" else None


def make_dataset(task: Task, split: str, seed: int, ray_shards: StoragePath | None) -> Any:
    """The call is seeded, so that a dataset drawn or split at random is the same in every process."""
    if ray_shards is not None and ray_materialize.is_written(ray_shards / split):
        return ray_materialize.StoredRows(ray_shards / split)
    seed_all(derive(seed, SeedDomain.TASK), task.context.device)
    dataset = task.dataset(split)
    if not (
        dataset is None or is_indexable(dataset) or is_iterable_dataset(dataset) or is_ray_dataset(dataset)
    ):
        raise InputError(
            f"The task's dataset({split!r}) returned a {type(dataset).__name__}. It must return something "
            "with __len__ and __getitem__, an IterableDataset, a ray.data.Dataset, or None."
        )
    if _is_columns(dataset):
        raise InputError(
            f"The task's dataset({split!r}) returned a {type(dataset).__name__} of columns or splits. "
            "Return the samples of one split, as torch.utils.data's TensorDataset(x, y) and "
            "StackDataset(x=x, y=y) hold them."
        )
    return dataset


def _is_columns(dataset: Any) -> bool:
    """As `{"x": x, "y": y}` and `(x, y)` are, which would be taken for two samples."""
    if isinstance(dataset, dict) and type(dataset).__getitem__ is dict.__getitem__:
        return bool(dataset) and all(isinstance(key, str) for key in dataset)
    if type(dataset) is not tuple or not all(getattr(item, "ndim", 0) for item in dataset):
        return False
    return len(set(map(len, dataset))) == 1 and len({item.ndim for item in dataset}) > 1


def collate_of(task: Task) -> batches.Collate:
    """The default function itself if the task has no other, since only then are shards decoded by column."""
    return batches.collate if getattr(task.collate, "__func__", None) is Task.collate else task.collate


def _most_rows(config: Config, skipped: int) -> int | None:
    """A number of rows, in whole windows, that an epoch will not reach. None if its length is needed."""
    train = config.train
    batches = train.limit_batches or (train.total_steps(0) + skipped if train.epochs is None else None)
    if batches is None:
        return None
    window = whole_batches_of(config.data.shuffle_rows, train.batch_size)
    return (batches * train.batch_size // window + 1) * window


def check_sizes(config: Config, sizes: Mapping[str, int | None]) -> None:
    """Refuse a config that needs samples which the task does not have. None stands for no such split."""
    if not (samples := sizes["train"]):
        raise InputError("The task's train split has no samples.")
    if config.data.drop_last and samples < config.train.batch_size:
        raise InputError(f"data.drop_last leaves nothing: train.batch_size is above the {samples} samples.")
    for split in config.scored_splits:
        if sizes[split] == 0:
            raise InputError(f"The task's {split} split is empty. Give it samples, or set eval.every=null.")
        if sizes[split] is None and split != "val":
            raise InputError(f"eval.splits: the task has no split named {split}.")
        if sizes[split] is None and (config.checkpoint.monitor or "").startswith("val/"):
            raise InputError("checkpoint.monitor: the task has no val split. Set checkpoint.monitor=null.")


def make_sampler(task: Task, source: BatchSource, seed: int) -> Any:
    """The call is seeded, as the one that makes the dataset is."""
    if not isinstance(source, MapStyleSource):
        if overrides(type(task), "build_sampler"):
            raise InputError(
                "The task's build_sampler() needs samples that can be read in any order, and the train split "
                "is a stream. Give it __len__ and __getitem__, or for Ray Data set data.ray_data=shards."
            )
        return None
    with host_generators_kept():
        seed_host(derive(seed, SeedDomain.SAMPLER))
        return task.build_sampler(source.dataset)


def train_order(
    config: Config, source: BatchSource, sampler: Any, workers: int, sharing: Sequence[int]
) -> SampleOrder:
    """`sharing` are the ranks whose cache must hold it."""
    data, train = config.data, config.train
    settings = {name: getattr(data, name) for name in ("shuffle", "drop_last", "lanes", "window")}
    order = source.order(train.batch_size, seed=config.run.seed, limit=train.limit_batches, **settings)
    order = with_sampler(order, sampler, source.samples)
    if isinstance(source, ShardSource):
        source.claim_cache(order, even_partition(workers), sharing, "data.")
    return order


class Splits:
    """`streams` are the splits that Ray Train delivers, and `ray_shards` is from `ray_shards_folder`."""

    def __init__(
        self,
        config: Config,
        task: Task,
        ranks: Ranks,
        streams: Mapping[str, RowStream] | None = None,
        ray_shards: StoragePath | None = None,
    ) -> None:
        self._config, self._task, self._ranks = config, task, ranks
        self._streams, self._ray_shards = streams or {}, ray_shards
        self._sources: dict[str, BatchSource | None] = {}
        self._skips = skips_of(task.context)
        self._train_order: SampleOrder | None = None
        self._warn = partial(task.context.note, warning=True)
        self.bad_samples = BadSamples(config.data.max_bad_samples, ranks, self._warn)

    def size(self, split: str) -> int | None:
        return source.samples if (source := self._source(split)) else None

    def train_order(self) -> SampleOrder:
        if self._train_order is None:
            config, source, size = self._config, self._open("train"), self._ranks.size
            sampler = make_sampler(self._task, source, config.run.seed)
            order = train_order(config, source, sampler, size, ranks_on_node(self._ranks.rank, size))
            self._train_order = replace(order, skips=self._skips)
        return self._train_order

    def train_batches(self, step: int, lockstep: bool = False) -> Generator[list[MicroBatch], None, None]:
        """This rank's micro-batches for each step that follows `step` finished ones, without end."""
        order = self.train_order()
        epoch, start = order.place_of(step)
        partitioner = even_partition(self._ranks.size, self._config.train.micro_batch_limit)
        partitioner = with_padding(partitioner) if lockstep else partitioner
        steps = self._open("train").read(order, partitioner, itertools.count(epoch), start)
        return self.bad_samples.watching("train", on_device(steps, self._ranks.device))

    def train_metrics(self) -> dict[str, float]:
        depth = self._open("train").prefetch_depth()
        metrics: dict[str, float] = {} if depth is None else {"prefetch_depth": depth}
        if self.bad_samples.limit:
            metrics["bad_samples"] = len(self.bad_samples)
        return metrics

    def eval_rounds(
        self, split: str, limit: int | None, lockstep: bool = False
    ) -> Iterator[list[MicroBatch]]:
        """Rounds in which each rank gets one batch, until they run out. In lockstep it then gets padding."""
        size, source = self._config.eval_batch_size, self._open(split)
        if isinstance(train := self._sources.get("train"), StreamSource):
            train.share_head()  # this split's layout may follow it, and no step may have been taken
        order = source.stored_order(size * self._ranks.size, self._config.run.seed)
        if limit is not None and limit * size < order.samples:
            order = replace(order, limit=-(-limit // self._ranks.size))
        partitioner = with_padding(whole_batches(size)) if lockstep else whole_batches(size)

        def rounds() -> Iterator[list[MicroBatch]]:
            steps = on_device(source.read(order, partitioner, [0], 0), self._ranks.device)
            for number, micro_batches in enumerate(steps):
                if limit is not None and number * self._ranks.size + self._ranks.rank >= limit:
                    micro_batches = [
                        MicroBatch(batch, batch_slice._replace(is_padding=True))
                        for batch, batch_slice, _ in micro_batches
                        if lockstep
                    ]
                yield micro_batches

        yield from self.bad_samples.watching(split, rounds())
        self.bad_samples.share()

    def _open(self, split: str) -> BatchSource:
        if (source := self._source(split)) is None:
            raise InputError(f"The task has no split named {split}.")
        return source

    def _source(self, split: str) -> BatchSource | None:
        if split not in self._sources:
            self._sources[split] = source = self._new_source(split)
            if source is not None and split != "train":  # one `loss` gets the batches of all splits
                source.collator.leader = self._train_collator
        return self._sources[split]

    def _train_collator(self) -> Collator | None:
        """Outside training that split is not open, its data may be gone, and there is one rank."""
        if (source := self._sources.get("train")) is not None:
            return source.collator
        try:
            source = self._new_source("train", counts=False)
            if isinstance(source, StreamSource):
                source.share_head()
        except Exception:
            return None
        return None if source is None else source.collator

    def _make(self, split: str) -> Any:
        return make_dataset(self._task, split, self._config.run.seed, self._ray_shards)

    def _new_source(self, split: str, counts: bool = True) -> BatchSource | None:
        data, collate = self._config.data, collate_of(self._task)
        dataset = self._streams.get(split) or self._make(split)
        if is_ray_dataset(dataset) and self._ray_shards is not None:  # the driver has not written it
            folder = self._ray_shards / split
            self._ranks.broadcast_from_rank0(lambda: ray_materialize.write_rows(dataset, folder))
            dataset = self._make(split)
        if is_ray_dataset(dataset):
            dataset = RowStream.of(dataset)
        if isinstance(dataset, RowStream):
            # Training rows may be augmented anew in each pass, so only the other splits' are kept.
            return RayDataSource(dataset, collate, data.shuffle_rows, self._ranks, keep=split != "train")
        if is_iterable_dataset(dataset):
            most = (_most_rows(self._config, len(self._skips)) if split == "train" else None) if counts else 0
            remake, seed = partial(self._make, split), self._config.run.seed
            return IterableSource(
                dataset, remake, collate, data.shuffle_rows, self._ranks, seed, most, self._warn
            )
        if dataset is None:
            return None
        source = open_source(dataset, collate, self._ranks.rank, data.loader_workers)
        if data.max_bad_samples:
            source.skip_bad_samples()
        return source
