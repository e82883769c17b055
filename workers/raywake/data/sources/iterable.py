"""Reads an `IterableDataset` of torch or Hugging Face on rank 0, which sends each rank its rows."""

import sys
from collections.abc import Callable, Iterator
from itertools import count, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from raywake.data.batch_layout import PROBE_ROWS
from raywake.data.collate import Collate
from raywake.data.pytree import leaves
from raywake.data.sources.row_stream import StreamSource, Window
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host

SEEDED_ROWS = 64  # are read under one seed. Stored runs depend on it.
COMPARED_ROWS = 8


def is_iterable_dataset(dataset: Any) -> bool:
    module = sys.modules.get("datasets")  # whoever made one of Hugging Face's has imported it
    if isinstance(dataset, getattr(module, "IterableDataset", ())):
        return True
    if not isinstance(dataset, IterableDataset):
        return False
    inherits_getitem = type(dataset).__getitem__ is Dataset.__getitem__  # which only raises an error
    return inherits_getitem or not hasattr(dataset, "__len__")


class IterableSource(StreamSource):
    """All ranks make one together.

    Args:
        most: a number of rows that the run will not get beyond. Counting stops there.
        warn: tells the user something.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        window: int,
        ranks: Ranks,
        seed: int,
        most: int | None,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(collate, window, ranks)
        self._dataset, self._seed, self._name = dataset, seed, type(dataset).__name__
        self._broadcast_head(list(islice(self._rows(0), PROBE_ROWS)) if ranks.rank == 0 else [])
        self._check_passes_agree(warn)
        self.samples, self.is_open_ended = ranks.broadcast_from_rank0(lambda: self._count(most))

    def share_head(self) -> None:
        """That has happened already."""

    def _check_passes_agree(self, warn: Callable[[str], None]) -> None:
        def agrees() -> bool:
            return _are_alike(list(islice(self._rows(0), COMPARED_ROWS)), self._head[:COMPARED_ROWS])

        repeats, *others = self._ranks.all_gather_object(agrees)
        if not repeats:
            warn(
                f"Two passes over {self._name} began with different rows. If its order varies, a resume will "
                "repeat some rows and miss others. Draw from the global generators, which Raywake seeds, or "
                "from a seed of your own, and do not split the dataset by rank."
            )
        elif not all(others):
            raise InputError(
                f"{self._name} gives other rows on other workers. Do not split it by rank: Raywake reads it "
                "on one worker, and gives each its part."
            )

    def _count(self, most: int | None) -> tuple[int, bool]:
        """The number of rows, and whether more follow."""
        try:
            return len(self._dataset), False
        except TypeError:  # a `ChainDataset` has `__len__`, even if its parts lack it
            found = sum(1 for _ in islice(self._rows(0), None if most is None else most + 1))
        return (most, True) if most is not None and found > most else (found, False)

    def _rows(self, epoch: int) -> Iterator[Any]:
        """One pass. What it draws from the global generators is the same after a resume."""
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        stream = None
        for number in count():
            with host_generators_kept():
                seed_host(derive(self._seed, SeedDomain.STREAM, epoch, number))
                stream = iter(self._dataset) if stream is None else stream
                rows = list(islice(stream, SEEDED_ROWS))
            yield from rows
            if len(rows) < SEEDED_ROWS:
                return

    def _own_rows(self, windows: Iterator[Window], epoch: int) -> Iterator[tuple[Window, list[Any]]]:
        stream, position = self._rows(epoch), 0
        for window in windows:
            by_rank = None
            if self._ranks.rank == 0:
                stop = window.stop + 1 if window.ends_stream else window.stop  # to see that no row follows
                rows = list(islice(stream, window.first - position, stop - position))
                if len(rows) != window.stop - window.first:
                    raise InputError(
                        f"{self._name} had {self.samples:,} rows by its __len__ or when counted, and "
                        f"{'more' if len(rows) > window.stop - window.first else 'fewer'} when read. "
                        "Each pass over it must start anew, and give that many."
                    )
                by_rank = [[rows[place] for place in wanted.tolist()] for wanted in window.wanted]
            position = window.stop
            yield window, self._ranks.scatter(by_rank)


def _are_alike(rows: list[Any], others: list[Any]) -> bool:
    """Whether their text, numbers and arrays agree. Other machines may round differently."""
    values, other_values = list(leaves(rows)), list(leaves(others))
    return len(values) == len(other_values) and all(map(_is_alike, values, other_values))


def _is_alike(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    if isinstance(value, torch.Tensor):
        value, other = (
            tensor.detach().to_dense().cpu().to(torch.cdouble).numpy() for tensor in (value, other)
        )
    if isinstance(value, str | bytes):
        return value == other
    if not (isinstance(value, Number) or hasattr(value, "__array_interface__")):
        return True
    value, other = np.asarray(value), np.asarray(other)
    if value.shape != other.shape or value.dtype.hasobject:
        return value.shape == other.shape
    if value.dtype.kind in "fc":
        return np.allclose(value, other, rtol=1e-5, atol=1e-5, equal_nan=True)
    return value.tobytes() == other.tobytes()
