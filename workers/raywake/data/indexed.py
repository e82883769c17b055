"""Reads any sized, indexable dataset, in this process or in loader workers."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from raywake.data.batches import Collate
from raywake.data.order import SampleOrder
from raywake.data.shares import Cut, Deal, Piece
from raywake.errors import InputError
from raywake.seeds import Stream, derive, host_generators_kept, seed_host
from raywake.tracebacks import CarriedError


class _Request(NamedTuple):
    seed: int
    epoch: int
    parts: list[tuple[Cut, np.ndarray]]


class _Fetcher(Dataset):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def fetch(self, request: _Request) -> list[Piece]:
        pieces = []
        for cut, indices in request.parts:
            seeds = derive(request.seed, Stream.SAMPLE, request.epoch, indices.astype(np.uint64))
            samples = []
            for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
                seed_host(seed)  # a sample's augmentation is then the same whoever loads it
                samples.append(self._dataset[index])
            pieces.append(Piece(self._collate(samples), cut))
        return pieces

    def __getitem__(self, request: _Request) -> list[Piece] | CarriedError:
        try:
            return self.fetch(request)
        except Exception as error:
            return CarriedError(error)


def _unchanged(item: Any) -> Any:
    return item


def is_indexable(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


class IndexedSource:
    def __init__(self, dataset: Any, collate: Collate, rank: int, workers: int = 0) -> None:
        if not is_indexable(dataset):
            raise InputError(
                f"A dataset needs __len__ and __getitem__, which {type(dataset).__name__} lacks."
            )
        self._size = len(dataset)
        self._fetcher = _Fetcher(dataset, collate)
        self._rank, self._workers = rank, workers

    def order(self, batch_size: int, **settings: Any) -> SampleOrder:
        return SampleOrder((self._size,), batch_size, **settings)

    def read(
        self, order: SampleOrder, deal: Deal, epochs: Iterable[int], start: int
    ) -> Iterator[list[Piece]]:
        requests = self._requests(order, deal, epochs, start)
        if not self._workers:
            for request in requests:
                with host_generators_kept():
                    pieces = self._fetcher.fetch(request)
                yield pieces
            return
        loader = DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or starting the workers would draw from the global generator
        )
        for result in loader:
            if isinstance(result, CarriedError):
                result.reraise()
            yield result

    def _requests(
        self, order: SampleOrder, deal: Deal, epochs: Iterable[int], start: int
    ) -> Iterator[_Request]:
        for epoch in epochs:
            for indices in order.epoch(epoch, start):
                cuts = deal(len(indices), self._rank)
                yield _Request(order.seed, epoch, [(cut, indices[cut.start : cut.stop]) for cut in cuts])
            start = 0
