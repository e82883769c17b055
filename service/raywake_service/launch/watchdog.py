"""Names the ranks that the others are waiting for."""

from collections.abc import Sequence

from raywake.events import WorkerStatus

NAMED = 4
SILENT_SECONDS = 10  # beyond any interval between heartbeats


def find_stall(ranks: Sequence[WorkerStatus], timeout: float) -> str | None:
    """A rank that has begun fewer collectives than another is keeping that one waiting."""
    if not ranks or min(rank.still for rank in ranks) < timeout:
        return None
    fewest = min(rank.heartbeat.collectives for rank in ranks)
    stuck = [rank for rank in ranks if rank.heartbeat.collectives == fewest]
    if len(stuck) == len(ranks):  # all are busy, as in a long setup(), unless some have frozen
        stuck = [rank for rank in ranks if rank.silent >= timeout]
    if not 0 < len(stuck) < len(ranks):
        return None
    more = [f"so are {len(stuck) - NAMED} more"] if len(stuck) > NAMED else []
    named = "; ".join([*map(_describe, stuck[:NAMED]), *more])
    waiter = max(ranks, key=lambda rank: (rank.heartbeat.collectives, -rank.silent)).heartbeat
    waits = f" Rank {waiter.rank} waits at {waiter.where}." if waiter.where else ""
    return f"A collective has waited for {timeout:g} s (workers.timeout_seconds): {named}.{waits}"


def _describe(rank: WorkerStatus) -> str:
    who = f"rank {rank.heartbeat.rank} on {rank.heartbeat.host} is stuck"
    if rank.silent >= SILENT_SECONDS or not rank.heartbeat.where:
        return f"{who}, and its process does not answer"
    return f"{who} at {rank.heartbeat.where}"
