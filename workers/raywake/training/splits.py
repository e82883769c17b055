"""A task's datasets, as the sources that training and evaluation read."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from raywake.config import Config
from raywake.data.indexed import IndexedSource, is_indexable
from raywake.data.order import SampleOrder
from raywake.data.ray_data import RayDataSource, RowStream, is_ray_dataset
from raywake.data.shares import Piece, Source, even_shares, whole_batches
from raywake.errors import InputError
from raywake.job import Job
from raywake.seeds import Stream
from raywake.task import Task
from raywake.training.ranks import Ranks


def split_names(config: Config) -> list[str]:
    """Every split that a run asks its task for."""
    return list(dict.fromkeys(["train", *(config.eval.splits if config.eval.every else []), "test"]))


def make_dataset(job: Job, task: Task, split: str) -> Any:
    """Seeded, so that a dataset drawn or split at random is the same in every process."""
    job.seed(Stream.TASK, task.context)
    dataset = task.dataset(split)
    if not (dataset is None or is_indexable(dataset) or is_ray_dataset(dataset)):
        raise InputError(
            f"The task's dataset({split!r}) returned a {type(dataset).__name__}. It must return something "
            "with __len__ and __getitem__, a ray.data.Dataset, or None."
        )
    return dataset


def check_sizes(config: Config, sizes: Mapping[str, int | None]) -> None:
    """Refuse a config that needs samples which the task does not have. None stands for no such split."""
    if not (samples := sizes["train"]):
        raise InputError("The task's train split has no samples.")
    if config.data.drop_last and samples < config.train.batch_size:
        raise InputError(f"data.drop_last leaves nothing: train.batch_size is above the {samples} samples.")
    for split in config.eval.splits if config.eval.every else []:
        if sizes[split] == 0:
            raise InputError(f"The task's {split} split is empty. Give it samples, or set eval.every=null.")
        if sizes[split] is None and split != "val":
            raise InputError(f"eval.splits: the task has no split named {split}.")
        if sizes[split] is None and (config.checkpoint.monitor or "").startswith("val/"):
            raise InputError("checkpoint.monitor: the task has no val split. Set checkpoint.monitor=null.")


class Splits:
    def __init__(self, job: Job, task: Task, ranks: Ranks, streams: Mapping[str, RowStream]) -> None:
        self._job, self._task, self._ranks, self._streams = job, task, ranks, streams
        self._sources: dict[str, Source | None] = {}

    def size(self, split: str) -> int | None:
        return source.order(1).samples if (source := self._source(split)) else None

    def train_order(self) -> SampleOrder:
        config = self._job.config
        settings = {"shuffle": config.data.shuffle, "drop_last": config.data.drop_last}
        return self._open("train").order(
            config.train.batch_size, seed=config.run.seed, limit=config.train.limit_batches, **settings
        )

    def train_batches(self, step: int) -> Iterator[list[Piece]]:
        """This rank's micro-batches for each step that follows `step` finished ones, without end."""
        order = self.train_order()
        epoch, start = divmod(step, order.batches)
        deal = even_shares(self._ranks.size, self._job.config.train.micro_batch_size)
        return self._open("train").read(order, deal, itertools.count(epoch), start)

    def eval_rounds(self, split: str, limit: int | None) -> Iterator[list[Piece]]:
        """Rounds in which each rank gets one batch, or none once they run out."""
        size, source = self._job.config.eval_batch_size, self._open(split)
        order = source.order(size * self._ranks.size, seed=self._job.config.run.seed, shuffle=False)
        if limit is not None and limit * size < order.samples:
            order = replace(order, limit=-(-limit // self._ranks.size))
        for number, pieces in enumerate(source.read(order, whole_batches(size), [0], 0)):
            beyond = limit is not None and number * self._ranks.size + self._ranks.rank >= limit
            yield [] if beyond else pieces

    def _open(self, split: str) -> Source:
        if (source := self._source(split)) is None:
            raise InputError(f"The task has no split named {split}.")
        return source

    def _source(self, split: str) -> Source | None:
        if split not in self._sources:
            self._sources[split] = self._new_source(split)
        return self._sources[split]

    def _new_source(self, split: str) -> Source | None:
        data, collate = self._job.config.data, self._task.collate
        dataset = self._streams.get(split) or make_dataset(self._job, self._task, split)
        if is_ray_dataset(dataset):
            dataset = RowStream.of(dataset)
        if isinstance(dataset, RowStream):
            # Training rows may be augmented anew in each pass, so only the other splits' are kept.
            return RayDataSource(
                dataset, collate, data.shuffle_rows, self._ranks.hosts, keep=split != "train"
            )
        return (
            None
            if dataset is None
            else IndexedSource(dataset, collate, self._ranks.rank, data.loader_workers)
        )
