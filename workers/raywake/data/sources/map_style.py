"""Reads any sized, indexable dataset, in this process or in loader workers."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from raywake.data.batch_layout import PROBE_ROWS, BatchLayout, Collator
from raywake.data.collate import Collate
from raywake.data.sampling.order import SampleOrder, without_lanes
from raywake.data.sampling.partition import BatchSlice, MicroBatch, Partitioner
from raywake.data.sampling.permutation import permute
from raywake.data.sources.huggingface import reads_batches
from raywake.data.sources.iterable import is_iterable_dataset
from raywake.errors import BadSampleError, DamageError, InputError, StorageError
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host
from raywake.tracebacks import CarriedError

WORKER_BATCHES = 2  # that each loader worker has under way
Seeds = Callable[[], np.ndarray]  # gives one for each sample; most batches of shards never ask


class BatchRequest(NamedTuple):
    """A rank's part of one global batch.

    Attributes:
        position: where the batch starts in its epoch, if a sampler can repeat samples; else None.
    """

    seed: int
    epoch: int
    parts: list[tuple[BatchSlice, np.ndarray]]
    position: int | None = None

    def seeds(self, batch_slice: BatchSlice, indices: np.ndarray) -> np.ndarray:
        """A seed for each sample. One that a sampler repeats gets another each time."""
        if self.position is not None:
            indices = self.position + batch_slice.start + np.arange(len(indices))
        return derive(self.seed, SeedDomain.SAMPLE, self.epoch, indices.astype(np.uint64))


class BatchBuilder(Dataset):
    """Loads and collates the samples of a request, in this process or in a loader worker.

    Attributes:
        skips_bad: whether a sample that cannot be read is left out of its micro-batch.
    """

    def __init__(self, dataset: Any, collate: Collator) -> None:
        self.dataset, self.collate = dataset, collate
        self.skips_bad = False
        self._reads_batches = reads_batches(dataset)

    def samples(self, indices: np.ndarray) -> Iterator[Any]:
        """Any code of the user's runs on a sample only when that is asked for, and so under its seed."""
        return (self.dataset[index] for index in indices.tolist())

    def batch(self, indices: np.ndarray, seeds: Seeds) -> Any:
        if self._reads_batches:
            return self.collate_read(self.dataset.__getitems__(indices.tolist()), seeds)
        samples = []
        coming = self.samples(indices)
        with host_generators_kept():
            for seed in seeds().tolist():
                seed_host(seed)  # a sample's augmentation is then the same whoever loads it
                samples.append(next(coming))
            return self.collate(samples)

    def collate_read(self, samples: list[Any], seeds: Seeds) -> Any:
        """Collate samples whose reading drew no random number. `collate` follows the last one's seed."""
        with host_generators_kept():
            seed_host(int(seeds()[-1]))
            return self.collate(samples)

    def micro_batches(self, request: BatchRequest) -> list[MicroBatch]:
        return [self._micro_batch(request, *part) for part in request.parts]

    def _micro_batch(self, request: BatchRequest, batch_slice: BatchSlice, indices: np.ndarray) -> MicroBatch:
        seeds = partial(request.seeds, batch_slice, indices)
        try:
            return MicroBatch(self.batch(indices, seeds), batch_slice)
        except Exception:
            errors = list(map(self._error_of, indices.tolist(), seeds().tolist())) if self.skips_bad else []
            if not any(errors):
                raise
        pairs = zip(indices.tolist(), errors, strict=True)
        bad = () if batch_slice.is_padding else tuple((index, error) for index, error in pairs if error)
        if all(errors):  # the rank must still take part in the step
            return MicroBatch(self._stand_in(errors[0]), batch_slice._replace(is_padding=True), bad)
        good = np.array([not error for error in errors])
        return MicroBatch(self.batch(indices[good], lambda: seeds()[good]), batch_slice, bad)

    def _error_of(self, index: int, seed: int) -> str:
        """Why a sample cannot be read, or nothing. What may pass, or concerns a whole shard, is raised."""
        with host_generators_kept():
            seed_host(seed)
            try:
                self.dataset[index]
            except BadSampleError as error:
                return str(error)
            except (DamageError, StorageError, MemoryError, ConnectionError, TimeoutError):
                raise
            except Exception as error:
                return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return ""

    def _stand_in(self, error: str) -> Any:
        """A batch of one sample that can be read."""
        for index in spread_indices(len(self.dataset)):
            if not self._error_of(index, 0):
                return self.batch(np.array([index]), lambda: np.zeros(1, np.uint64))
        raise InputError(f"Hardly any sample of the dataset can be read: {error}")

    def __getitem__(
        self, request: BatchRequest
    ) -> tuple[list[MicroBatch], BatchLayout | None] | CarriedError:
        """The micro-batches, and any layout that this worker has just decided, for later workers."""
        known = self.collate.layout is not None
        try:
            return self.micro_batches(request), None if known else self.collate.layout
        except Exception as error:
            return CarriedError(error)


class _Feed:
    """A sampler whose requests can be replaced, so that the workers can outlive a pass."""

    requests: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.requests


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(number: int) -> None:
    gc.freeze()  # or it would collect its parent's garbage, and freeing a GPU tensor would abort it
    if signal.getsignal(signal.SIGINT) not in (
        signal.default_int_handler,
        signal.SIG_DFL,
        signal.SIG_IGN,
        None,
    ):
        # The parent finishes its step after a signal, so a signal to its group must spare its workers.
        os.setpgid(0, 0)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _start_method() -> str | None:
    """On Linux workers are forked, as they were before Python 3.14, unless the program has chosen a method.

    Any other way needs a dataset, and a task, that can be pickled.
    """
    is_chosen = multiprocessing.get_start_method(allow_none=True) is not None
    return "fork" if sys.platform == "linux" and not is_chosen else None


def _exit_with_parent(parent: int) -> None:
    """torch's worker would wait for ever to finish sending a large batch to a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def is_indexable(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_methods and not is_iterable_dataset(dataset)


def spread_indices(samples: int) -> list[int]:
    """The rows that decide a layout: both ends, since data may be sorted, and a fixed draw of the rest."""
    if samples <= PROBE_ROWS:
        return list(range(samples))
    return sorted({0, samples - 1, *permute(np.arange(PROBE_ROWS - 2), samples, 0).tolist()})


def probe_rows(dataset: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Yield these rows, seeded alike in every process. One that fails is left for its batch to report."""
    for index in indices:
        seed_host(derive(SeedDomain.SAMPLE, index))
        try:
            row = dataset[index]
        except StorageError:
            raise
        except Exception:
            continue
        yield row


class MapStyleSource:
    """The `BatchSource` of a dataset with `__len__` and `__getitem__`."""

    builder_class = BatchBuilder

    def __init__(
        self, dataset: Any, collate: Collate, rank: int, workers: int = 0, persistent: bool = False
    ) -> None:
        if is_iterable_dataset(dataset):
            raise InputError(
                f"{type(dataset).__name__} is an IterableDataset, which only a run reads. Give Loader a "
                "StreamingDataset of its files, or another dataset with __len__ and __getitem__."
            )
        if not is_indexable(dataset):
            raise InputError(
                f"A dataset needs __len__ and __getitem__, which {type(dataset).__name__} lacks."
            )
        if type(dataset).__name__ in ("DatasetDict", "IterableDatasetDict"):  # Hugging Face's
            raise InputError(f"The dataset has the splits {', '.join(dataset)}. Give one of them.")
        self.dataset = dataset
        self.samples = len(dataset)
        self._rank = rank
        self._workers = workers
        self.collator = self._new_collator(dataset, collate)
        self._builder = self.builder_class(dataset, self.collator)
        self._feed = _Feed()
        self._pool = DataLoader(
            self._builder,
            batch_size=None,
            sampler=self._feed,
            num_workers=workers,
            collate_fn=_unchanged,
            multiprocessing_context=_start_method() if workers else None,
            worker_init_fn=_start_worker,
            prefetch_factor=WORKER_BATCHES if workers else None,
            persistent_workers=persistent and workers > 0,
            generator=torch.Generator(),  # or starting the workers would draw from the global generator
        )

    def skip_bad_samples(self) -> None:
        self._builder.skips_bad = True

    def _new_collator(self, dataset: Any, collate: Collate) -> Collator:
        return Collator(collate, partial(probe_rows, dataset, spread_indices(self.samples)))

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        return SampleOrder((self.samples,), batch_size, **without_lanes(settings))

    def stored_order(self, batch_size: int, seed: int) -> SampleOrder:
        return SampleOrder((self.samples,), batch_size, seed, shuffle=False)

    def prefetch_depth(self) -> int | None:
        return None

    def read(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Iterator[list[MicroBatch]]:
        with closing(self.requests(order, partitioner, epochs, start)) as requests:
            if not self._workers:
                yield from map(self._builder.micro_batches, requests)
                return
            self._feed.requests = requests
            for result in self._pool:
                if isinstance(result, CarriedError):
                    result.reraise()
                micro_batches, layout = result
                self.collator.layout = self.collator.layout or layout
                yield micro_batches

    def requests(
        self, order: SampleOrder, partitioner: Partitioner, epochs: Iterable[int], start: int
    ) -> Generator[BatchRequest, None, None]:
        usual = partitioner(order.batch_size, self._rank)
        repeats = order.sampler is not None and order.sampler.repeats
        for epoch in epochs:
            for number, indices in order.kept(epoch, start):
                is_full = len(indices) == order.batch_size
                batch_slices = usual if is_full else partitioner(len(indices), self._rank)
                parts = [(batch_slice, batch_slice.of(indices)) for batch_slice in batch_slices]
                yield BatchRequest(order.seed, epoch, parts, number * order.batch_size if repeats else None)
            start = 0
