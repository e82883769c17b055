"""Reads a Ray dataset as one ordered stream, of which each worker takes its own rows from the object store.

Ray's own split hands out blocks as they arrive, and drops rows to even out the ranks. Here rank 0 runs the
pipeline, and sees only references to its blocks. For each window, a task near the blocks cuts them into one
part for each rank.
"""

import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from raywake.data.batch_layout import PROBE_ROWS
from raywake.data.collate import Collate
from raywake.data.sources import ray_parts
from raywake.data.sources.row_stream import StreamSource, Window
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.ray_internals import block_references


def is_ray_dataset(dataset: Any) -> bool:
    module = sys.modules.get("ray.data")  # whoever made one has imported it
    return module is not None and isinstance(dataset, module.Dataset)


@dataclass(frozen=True)
class RowStream:
    """A `ray.data.DataIterator` that keeps its order, and the number of rows it gives."""

    iterator: Any
    rows: int

    @classmethod
    def of(cls, dataset: Any) -> "RowStream":
        dataset.context.execution_options.preserve_order = True
        return cls(dataset.iterator(), dataset.count())


class _Block(NamedTuple):
    """A reference to rows `first` to `stop` of the stream."""

    reference: Any
    first: int
    stop: int


class RayDataSource(StreamSource):
    """With `keep`, a stream that fits one window stays in the object store, so that it is read only once."""

    def __init__(self, stream: RowStream, collate: Collate, window: int, ranks: Ranks, keep: bool) -> None:
        super().__init__(collate, window, ranks)
        self._stream = stream
        self.samples = stream.rows
        self._keep = keep and stream.rows <= window
        self._kept: list[_Block] | None = None
        self._mailbox: Any = None

    def share_head(self) -> None:
        with closing(self._blocks()) as blocks:
            self._with_head_shared(blocks)

    def _with_head_shared(self, blocks: Iterator[_Block]) -> Iterator[_Block]:
        """Return the same blocks. The first call also gives every rank a copy of the first rows."""
        if self._head:
            return blocks
        seen, rows = [], []
        for block in blocks:
            seen.append(block)
            rows += ray_parts.first_rows(block.reference, PROBE_ROWS - block.first)
            if block.stop >= PROBE_ROWS:
                break
        self._broadcast_head(rows)
        return chain(iter(seen), blocks)

    def _own_rows(self, windows: Iterator[Window], epoch: int) -> Iterator[tuple[Window, list[Any]]]:
        with closing(self._blocks()) as blocks:
            parts = self._own_parts(windows, self._with_head_shared(blocks))
            for current, _ in pairwise(chain(parts, [None])):  # the next window is cut and fetched meanwhile
                assert current is not None
                window, part = current
                yield window, ray_parts.rows_of(part)

    def _own_parts(self, windows: Iterator[Window], blocks: Iterator[_Block]) -> Iterator[tuple[Window, Any]]:
        """Yield each window, with a reference to this rank's part of it."""
        held: deque[_Block] = deque()
        for window in windows:
            parts = []
            if self._ranks.rank == 0:
                self._advance(held, blocks, window)
                references = [block.reference for block in held]
                parts = ray_parts.start_cut(references, window.first - held[0].first, window.wanted)
            part = self._deal(parts)
            ray_parts.start_fetch(part)
            yield window, part

    def _advance(self, held: deque[_Block], blocks: Iterator[_Block], window: Window) -> None:
        """Make `held` the blocks that have the window's rows."""
        while not held or held[-1].stop < window.stop:
            if (block := next(blocks, None)) is None:
                raise self._miscounted()
            held.append(block)
            while len(held) > 1 and held[0].stop <= window.first:
                held.popleft()
        if window.ends_stream and (held[-1].stop > window.stop or next(blocks, None)):
            raise self._miscounted()

    def _miscounted(self) -> InputError:
        return InputError(
            f"A Ray dataset had {self.samples} rows when counted, and another number when read. "
            "Seed what is random in it, or call .materialize() on it."
        )

    def _deal(self, parts: list[Any]) -> Any:
        """This rank's own of the references that rank 0 has, one for each rank."""
        ranks = self._ranks
        if ranks.size == 1:
            return parts[0]
        if self._mailbox is None:
            self._mailbox = ray_parts.Mailbox(ranks.broadcast_from_rank0)
        number = ranks.broadcast_from_rank0(lambda: self._mailbox.post(parts))
        return self._mailbox.take(number, ranks.rank)

    def _blocks(self) -> Generator[_Block, None, None]:
        """The blocks of one pass. Other ranks than 0 get none."""
        if self._ranks.rank != 0:
            return
        if self._keep:
            self._kept = self._kept or list(self._new_blocks())
        yield from self._kept or self._new_blocks()

    def _new_blocks(self) -> Iterator[_Block]:
        first = 0
        with closing(block_references(self._stream.iterator)) as references:
            for reference, rows in references:
                if rows:
                    yield _Block(reference, first, first + rows)
                first += rows
