"""Reads an `IterableDataset` of torch or Hugging Face on rank 0, which sends each rank its rows."""

import copy
import sys
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from raywake.data.batch_layout import PROBE_ROWS
from raywake.data.collate import Collate
from raywake.data.sources.row_comparison import agreeing_fields, fields_of, varying_fields
from raywake.data.sources.row_stream import StreamSource, Window
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_host

SEEDED_ROWS = 64  # are read under one seed. Stored runs depend on it.
COMPARED_ROWS = 32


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
        remake: makes the dataset anew, as another process would.
        most: a number of rows that the run will not get beyond. Counting stops there.
        warn: tells the user something.
    """

    def __init__(
        self,
        dataset: Any,
        remake: Callable[[], Any],
        collate: Collate,
        window: int,
        ranks: Ranks,
        seed: int,
        most: int | None,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(collate, window, ranks)
        self._dataset, self._seed, self._name = dataset, seed, type(dataset).__name__
        self._remake, self._remakes_each_pass = remake, False
        own = list(islice(self._rows(0, copy.deepcopy), PROBE_ROWS if ranks.rank == 0 else COMPARED_ROWS))
        self._broadcast_head(own)
        self._check_passes_agree(own[:COMPARED_ROWS], warn)
        self.samples, self.is_open_ended = ranks.broadcast_from_rank0(lambda: self._count(most))

    def share_head(self) -> None:
        """That has happened already."""

    def _check_passes_agree(self, own: list[Any], warn: Callable[[str], None]) -> None:
        """Only fields that come out alike in a dataset made anew count. The others may be augmented."""
        first, ranks = self._head[:COMPARED_ROWS], self._ranks
        stable = agreeing_fields(first, self._first_rows_anew())
        stable = ranks.broadcast_from_rank0(lambda: stable)
        if stable != fields_of(first) and not stable & varying_fields(first):
            problem = (
                f"{self._name} begins with other rows each time that it is made, so a resume would repeat "
                "some rows and miss others"
            )
            fix = "Give its shuffle a seed, or leave shuffling to data.shuffle_rows."
            if ranks.size > 1:
                raise InputError(f"{problem}, and a split by rank would go unnoticed. {fix}")
            warn(f"{problem}. {fix} On several workers it is refused.")
            return
        if not all(ranks.all_gather_object(lambda: stable <= agreeing_fields(first, own))):
            raise InputError(
                f"{self._name} gives other rows on other workers. Do not split it by rank: Raywake reads it "
                "on one worker, and gives each its part. For a WebDataset, pass nodesplitter=None."
            )
        if not stable <= agreeing_fields(first, list(islice(self._rows(0), COMPARED_ROWS))):
            self._remakes_each_pass = True
            warn(
                f"A pass over {self._name} depends on the passes before it, which a resume does not repeat. "
                "So it is made anew for each, and a shuffle of its own may be the same in every epoch. To "
                "avoid that, let its order follow the number that `set_epoch` is given."
            )

    def _first_rows_anew(self) -> list[Any]:
        """Also refuses rows that change after they are yielded, since a window holds on to them."""
        with host_generators_kept():
            self._dataset = self._remake()
        pairs = list(islice(self._rows(0, lambda row: (row, copy.deepcopy(row))), COMPARED_ROWS))
        held, copies = [row for row, _ in pairs], [row for _, row in pairs]
        if agreeing_fields(held, copies) != fields_of(held):
            raise InputError(f"{self._name} overwrites a row after yielding it. Yield a copy of each.")
        return copies

    def _count(self, most: int | None) -> tuple[int, bool]:
        """The number of rows, and whether more follow."""
        try:
            return len(self._dataset), False
        except TypeError:  # a `ChainDataset` has `__len__`, even if its parts lack it
            found = sum(1 for _ in islice(self._rows(0), None if most is None else most + 1))
        return (most, True) if most is not None and found > most else (found, False)

    def _rows(self, epoch: int, keep: Callable[[Any], Any] = lambda row: row) -> Iterator[Any]:
        """One pass. What it draws from the global generators is the same after a resume."""
        with host_generators_kept():
            dataset = self._remake() if self._remakes_each_pass else self._dataset
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
        stream = None
        for number in count():
            with host_generators_kept():
                seed_host(derive(self._seed, SeedDomain.STREAM, epoch, number))
                stream = iter(dataset) if stream is None else stream
                rows = list(map(keep, islice(stream, SEEDED_ROWS)))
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
                        "Each pass over it must give that many. If its length varies, make it endless, as "
                        "with Hugging Face's .repeat(None), and set train.max_steps."
                    )
                by_rank = [[rows[place] for place in wanted.tolist()] for wanted in window.wanted]
            position = window.stop
            yield window, self._ranks.scatter(by_rank)
