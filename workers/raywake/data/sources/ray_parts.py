"""Cuts blocks of Ray Data into each rank's part, and hands those out, all within the object store.

Ray's processes import this module, so it must not import torch.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from raywake.data.ingest.ray_blocks import block_columns, python_columns

Row = dict[str, Any]


class Piece(NamedTuple):
    """Some rows of one block.

    Attributes:
        places: where each belongs among a rank's rows.
        as_python: the whole block's `python_columns`, so that a value's form does not depend on the cut.
    """

    block: Any
    places: np.ndarray
    as_python: set[str]


def start_cut(blocks: Sequence[Any], skip: int, wanted: list[np.ndarray]) -> list[Any]:
    """References to each rank's part. `wanted` has each rank's rows, counted from the blocks' row `skip`."""
    task = _cut_task().options(num_returns=len(wanted))
    parts = task.remote([rows + skip for rows in wanted], *blocks)
    return parts if len(wanted) > 1 else [parts]


@cache
def _cut_task() -> Any:
    import ray

    # It claims no CPU, since the workers and the pipeline may hold them all. "DEFAULT" runs it where its
    # blocks are, and outside the workers' placement group.
    return ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_cut)


def _cut(wanted: list[np.ndarray], *blocks: Any) -> Any:
    from ray.data.block import BlockAccessor

    parts: list[list[Piece]] = [[] for _ in wanted]
    first = 0
    for block in blocks:
        accessor, as_python = BlockAccessor.for_block(block), python_columns(block)
        stop = first + accessor.num_rows()
        for part, rows in zip(parts, wanted, strict=True):
            places = np.flatnonzero((first <= rows) & (rows < stop))
            if len(places):
                low, high = int(rows[places].min()), int(rows[places].max()) + 1
                # Taking from a whole block would first join all its chunks.
                near = BlockAccessor.for_block(accessor.slice(low - first, high - first, copy=False))
                part.append(Piece(near.take(rows[places] - low), places, as_python))
        first = stop
    return parts if len(parts) > 1 else parts[0]


def start_fetch(part: Any) -> None:
    import ray

    ray.wait([part], timeout=0, fetch_local=True)


def rows_of(part: Any) -> list[Row]:
    """The rows of a rank's part, given its reference."""
    import ray

    pieces: list[Piece] = ray.get(part)
    rows: list[Any] = [None] * sum(len(piece.places) for piece in pieces)
    for piece in pieces:
        for place, row in zip(piece.places.tolist(), _rows(piece.block, piece.as_python), strict=True):
            rows[place] = row
    return rows


def first_rows(reference: Any, count: int) -> list[Row]:
    import ray
    from ray.data.block import BlockAccessor

    block = ray.get(reference)
    accessor = BlockAccessor.for_block(block)
    return _rows(accessor.slice(0, min(count, accessor.num_rows()), copy=False), python_columns(block))


def _rows(block: Any, as_python: set[str]) -> list[Row]:
    columns = block_columns(block, as_python)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class Mailbox:
    """Passes references from rank 0 to all ranks, through an actor.

    Ray never frees an object whose reference has been sent by other means than its own.

    Args:
        from_rank0: calls a function on rank 0, and returns its result on all ranks.
    """

    def __init__(self, from_rank0: Callable[[Callable[[], str]], str]) -> None:
        import ray

        self._posted = 0
        self._owned: Any = None  # the actor lives as long as this handle
        self._actor = ray.get_actor(from_rank0(self._start))

    def _start(self) -> str:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        name = f"raywake-mailbox-{uuid4().hex}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._owned = ray.remote(num_cpus=0, scheduling_strategy=here)(_Slots).options(name=name).remote()
        ray.get(self._owned.put.remote(0, []))
        return name

    def post(self, references: list[Any]) -> int:
        """Leave one reference for each rank. Returns the number under which they take it."""
        import ray

        self._posted += 1
        ray.get(self._actor.put.remote(self._posted, references))
        return self._posted

    def take(self, number: int, rank: int) -> Any:
        import ray

        return ray.get(self._actor.take.remote(number, rank))[0]


class _Slots:
    def __init__(self) -> None:
        self._references: dict[tuple[int, int], Any] = {}

    def put(self, number: int, references: list[Any]) -> None:
        self._references |= {(number, rank): reference for rank, reference in enumerate(references)}

    def take(self, number: int, rank: int) -> list[Any]:
        return [self._references.pop((number, rank))]
