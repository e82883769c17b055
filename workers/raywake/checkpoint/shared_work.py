"""Deals out reads and writes of whole files over the ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from raywake.checkpoint.manifest import Checkpoint
from raywake.errors import DamageError

if TYPE_CHECKING:
    from raywake.distributed import Ranks

T = TypeVar("T")
FILES_AT_ONCE = 4  # on one rank
MEET_SECONDS = 1.0


def share(ranks: "Ranks", jobs: Sequence[Callable[[], T]]) -> list[T]:
    """The result of each job, on every rank. Each job runs on one rank, and its error is raised on all."""
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        own = [pool.submit(job) for job in jobs[ranks.rank :: ranks.size]]
        # The ranks keep meeting, so that however long a file takes, none is taken for stuck.
        while ranks.any(bool(wait(own, MEET_SECONDS).not_done)):
            pass
    by_rank = ranks.all_gather_object(lambda: [future.result() for future in own])
    return [by_rank[index % ranks.size][index // ranks.size] for index in range(len(jobs))]


def find_damage(ranks: "Ranks", checkpoint: Checkpoint) -> str | None:
    """Check every file against its hash. All ranks call this, and get the same answer."""

    def find_parts() -> list[Checkpoint] | str:
        try:
            return checkpoint.parts()
        except DamageError as error:
            return str(error)

    def check(part: Checkpoint, name: str) -> str | None:
        try:
            part.verify_file(name)
        except DamageError as error:
            return str(error)
        return None

    parts = ranks.broadcast_from_rank0(find_parts) if checkpoint.frozen else [checkpoint]
    if isinstance(parts, str):
        return parts
    files = [(part, name) for part in parts for name in part.files]
    files.sort(key=lambda file: -file[0].files[file[1]]["bytes"])  # the largest first
    return next(filter(None, share(ranks, [partial(check, *file) for file in files])), None)
