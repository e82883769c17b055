"""Names the ranks that the others are waiting for."""

from collections.abc import Sequence

from raywake.events import WorkerStatus

NAMED = 4
SILENT_SECONDS = 10  # beyond any interval between heartbeats
WARNING_SECONDS = 20


def stuck_ranks(ranks: Sequence[WorkerStatus], seconds: float) -> list[WorkerStatus]:
    """Those that have kept the others waiting for so long: they have begun fewer collectives."""
    if not ranks or min(rank.still for rank in ranks) < seconds:
        return []
    fewest = min(rank.heartbeat.collectives for rank in ranks)
    stuck = [rank for rank in ranks if rank.heartbeat.collectives == fewest]
    if len(stuck) == len(ranks):  # all are busy, as in a long setup(), unless some have frozen
        stuck = [rank for rank in ranks if rank.silent >= seconds]
    return stuck if len(stuck) < len(ranks) else []


def find_stall(ranks: Sequence[WorkerStatus], seconds: float, note: str = "") -> str | None:
    """A sentence that names the stuck ranks, if there are any. `note` follows the time in it."""
    if not (stuck := stuck_ranks(ranks, seconds)):
        return None
    more = [f"so are {len(stuck) - NAMED} more"] if len(stuck) > NAMED else []
    named = "; ".join([*map(_describe, stuck[:NAMED]), *more])
    waiter = max(ranks, key=lambda rank: (rank.heartbeat.collectives, -rank.silent)).heartbeat
    waits = f" Rank {waiter.rank} waits at {waiter.where}." if waiter.where else ""
    return f"A collective has waited for {seconds:g} s{note}: {named}.{waits}"


def _describe(rank: WorkerStatus) -> str:
    who = f"rank {rank.heartbeat.rank} on {rank.heartbeat.host} is stuck"
    if rank.silent >= SILENT_SECONDS or not rank.heartbeat.where:
        return f"{who}, and its process does not answer"
    return f"{who} at {rank.heartbeat.where}"
