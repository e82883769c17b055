"""Names a collective in a task's hook that only some ranks enter, which would otherwise hang the run."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from raywake.distributed import Ranks, counted_groups, hang_up
from raywake.errors import InputError
from raywake.tracebacks import position

LOOK_SECONDS = 0.5
ON_ALL_WORKERS = (
    "Make the call on every worker, and not under `if rank == 0`. A torchmetrics compute() is a collective, "
    "and under fsdp a call of the model may be one."
)
_FURTHEST, _VERDICT = "furthest", "verdict"  # keys in the ranks' store


class _Block(NamedTuple):
    number: int
    begun_before: int
    thread: int
    hook: str
    fix: str


class _Report(NamedTuple):
    """How far a rank has got that is still inside a block."""

    block: int = 0
    collectives: int = 0
    rank: int = 0
    position: str = ""


class CollectiveGuard:
    """All ranks make it together, and enter the same blocks. With one rank, or none given, it does nothing.

    On leaving a block the ranks compare how many collectives each has begun in it, over a group of their
    own. So none goes on to a collective of the loop's, with which a stray one could pair. A rank that is
    stuck in a collective cannot leave, so a thread tells the others its count. A slow rank is waited for.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        self._group: Any = None
        self._open: _Block | None = None
        if ranks is None or ranks.size == 1:
            return
        self._rank, self._size, self._group = ranks.rank, ranks.size, ranks.new_cpu_group()
        self._store = dist.distributed_c10d._get_process_group_store(self._group)
        self._blocks = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_reporting, daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self, hook: str, fix: str = ON_ALL_WORKERS) -> Iterator[None]:
        """Around the task's `hook`, such as "after_step()". Also for the ranks that do not call it."""
        if self._group is None:
            yield
            return
        self._blocks += 1
        block = self._open = _Block(self._blocks, self._begun(), threading.get_ident(), hook, fix)
        try:
            try:
                yield
            finally:
                self._open = None
            self._compare(block)
        except RuntimeError:
            if verdict := self._read(_VERDICT):  # a rank has found the cause, and has hung up
                raise InputError(verdict) from None
            raise

    @property
    def is_watching(self) -> bool:
        return self._open is not None

    def wait(self, work: Any) -> None:
        """Within a block, wait for all ranks to join a collective of the loop's, in an uncounted group."""
        assert self._open is not None
        self._wait(self._open, work)

    def close(self) -> None:
        if self._group is not None:
            self._closed.set()
            self._thread.join()

    def _watched_groups(self) -> list[Any]:
        """In a group of only some ranks, counts may rightly differ."""
        return [
            group for group in counted_groups() if group is not self._group and group.size() == self._size
        ]

    def _begun(self) -> int:
        return sum(group._get_sequence_number_for_group() for group in self._watched_groups())

    def _compare(self, block: _Block) -> None:
        counts = torch.zeros(self._size, dtype=torch.int64, device="cpu")
        counts[self._rank] = self._begun() - block.begun_before
        self._wait(block, dist.all_reduce(counts, group=self._group, async_op=True))
        found = counts.tolist()
        if max(found) > min(found):
            self._fail(f"{block.hook},", found.index(max(found)), found.index(min(found)), block.fix)

    def _wait(self, block: _Block, work: Any) -> None:
        ahead = _Report()  # read before a wait, since a rank may rightly be ahead once `work` has ended
        while not _ends_soon(work):
            if ahead.block == block.number and ahead.collectives > self._begun() - block.begun_before:
                self._fail(f"{block.hook}, at {ahead.position},", ahead.rank, self._rank, block.fix)
            ahead = self._furthest()

    def _fail(self, where: str, entered: int, absent: int, fix: str) -> NoReturn:
        verdict = (
            f"In the task's {where} worker {entered} entered a torch.distributed collective that worker "
            f"{absent} did not. {fix}"
        )
        self._store.set(_VERDICT, verdict)
        hang_up([*self._watched_groups(), self._group])  # frees the ranks that wait for this one
        raise InputError(verdict)

    def _keep_reporting(self) -> None:
        seen = None
        while not self._closed.wait(LOOK_SECONDS):
            block = self._open
            if block is not None and block is seen:
                with suppress(RuntimeError):  # the store has gone with rank 0
                    self._report(block)
            seen = block

    def _report(self, block: _Block) -> None:
        begun, frame = self._begun() - block.begun_before, sys._current_frames().get(block.thread)
        is_still_inside = self._open is block  # or the count may include the loop's own collectives
        if begun and frame and is_still_inside and (block.number, begun) > self._furthest()[:2]:
            self._store.set(_FURTHEST, json.dumps(_Report(block.number, begun, self._rank, position(frame))))

    def _furthest(self) -> _Report:
        return _Report(*json.loads(self._read(_FURTHEST) or "[]"))

    def _read(self, key: str) -> str:
        with suppress(RuntimeError):  # the store has gone with rank 0
            if self._store.check([key]):
                return self._store.get(key).decode()
        return ""


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(timedelta(seconds=LOOK_SECONDS))
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises if it has failed, and has not merely ended just now
    return True
