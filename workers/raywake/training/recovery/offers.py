"""What the workers that are left after a failure can save, and which of them is to do it.

This module imports no torch, since a Ray actor makes the choice.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Each worker's own state, pickled, by its version and by that worker's rank.
OwnStates = Mapping[tuple[int, int], bytes]


class Point(NamedTuple):
    """A moment between two steps at which the run's state is whole. Later points compare greater.

    Attributes:
        version: of the workers' own states that belong to it.
    """

    step: int
    is_validated: bool
    version: int


class Offer(NamedTuple):
    """What one worker holds after a failure.

    Attributes:
        points: those at which it has the state that all workers share.
        has_unfinished_save: whether it has a copy of the checkpoint that rank 0 was writing.
        forbids_saving: the run has diverged, or its storage has failed.
    """

    points: Sequence[Point] = ()
    own_states: OwnStates = {}  # noqa: RUF012  # never written to
    has_unfinished_save: bool = False
    forbids_saving: bool = False


class Rescue(NamedTuple):
    """Tells a rank to save a point, with each rank's own state. With no point, the unfinished save."""

    rank: int
    point: Point | None = None
    own_states: Sequence[bytes] = ()


def newest_rescue(offers: Mapping[int, Offer], own_states: OwnStates, size: int) -> Rescue | None:
    """The latest point for which some rank has the shared state, and no rank's own state is missing."""
    candidates = [(point, -rank) for rank, offer in offers.items() for point in offer.points]
    for point, negated_rank in sorted(candidates, reverse=True):
        keys = [(point.version, rank) for rank in range(size)]
        if all(key in own_states for key in keys):
            return Rescue(-negated_rank, point, [own_states[key] for key in keys])
    return None
