"""Who is in the workers' group, and what happens between a failure and the next group.

A group is broken when a worker dies or leaves it. Once every rank has made an offer or is lost, the chosen
ones save what they can, one after another, and the failure is settled. If the driver then allows it, the next
generation of the group forms as soon as every rank is ready: the survivors, and the replacements.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from raywake.training.recovery.offers import Offer, Rescue, newest_rescue


class Breakdown(NamedTuple):
    """What the driver knows of a broken group."""

    generation: int
    lost: list[int]
    awaited: list[int]  # the ranks that have neither left the group nor are lost
    is_settled: bool
    saved_step: int | None


class Roster:
    def __init__(self, size: int) -> None:
        self._size, self._generation = size, 0
        self._given_up: set[int] = set()
        self._begin_generation()

    def _begin_generation(self) -> None:
        self.is_broken = self._is_allowed = False
        self._lost: set[int] = set()
        self._ready: set[int] = set()
        self._offers: dict[int, Offer] = {}
        self._own_states: dict[tuple[int, int], bytes] = {}  # they outlast the rank that has offered them
        self._rescue: Rescue | None = None
        self._has_finished_save = self._has_rescued = False
        self._saved_step: int | None = None

    def lose(self, ranks: Iterable[int], for_good: bool = False) -> None:
        """These ranks have died. With `for_good` they may be alive, and are no longer listened to."""
        self.is_broken = True
        for rank in ranks:
            self._lost.add(rank)
            self._given_up |= {rank} if for_good else set()
            self._ready.discard(rank)
            self._offers.pop(rank, None)
            if self._rescue and self._rescue.rank == rank:
                self._rescue = None

    def leave(self, generation: int) -> None:
        self.is_broken |= generation == self._generation

    def offer(self, rank: int, offer: Offer) -> None:
        self.is_broken = True
        if rank not in self._given_up:
            self._own_states |= offer.own_states
            self._offers[rank] = offer._replace(own_states={})

    def duty(self, rank: int) -> Rescue | Literal["wait", "settled"]:
        if self._is_settled():
            return "settled"
        return self._rescue if self._rescue and self._rescue.rank == rank else "wait"

    def rescued(self, rank: int, step: int | None) -> None:
        if self._rescue and self._rescue.rank == rank:
            self._has_finished_save, self._has_rescued = True, self._rescue.point is not None
            self._rescue, self._saved_step = None, step or self._saved_step

    def ready(self, rank: int) -> int:
        """This rank is in no group. Returns the generation for which it is to wait."""
        if rank not in self._given_up:
            self._ready.add(rank)
        return self._generation + 1

    def allow_next_group(self) -> None:
        self._is_allowed = True

    def has_formed(self, generation: int) -> Literal[True] | None:
        """None while that generation is still to come."""
        is_allowed = self._is_allowed or not self.is_broken
        if self._generation < generation and is_allowed and len(self._ready) == self._size:
            self._generation = generation
            self._begin_generation()
        return True if self._generation >= generation else None

    def has_broken(self, generation: int) -> bool:
        return self.is_broken and generation == self._generation

    def breakdown(self) -> Breakdown | None:
        if not self.is_broken:
            return None
        settled = self._is_settled()
        return Breakdown(self._generation, sorted(self._lost), self._awaited(), settled, self._saved_step)

    def _awaited(self) -> list[int]:
        return sorted(set(range(self._size)) - self._offers.keys() - self._lost - self._ready)

    def _is_settled(self) -> bool:
        """This also chooses the next rescue, if one is due."""
        if self._rescue is None and not self._has_rescued and not self._awaited():
            self._rescue = self._next_rescue()
            self._has_rescued = self._rescue is None
        return self._has_rescued

    def _next_rescue(self) -> Rescue | None:
        offers = self._offers
        if any(offer.forbids_saving for offer in offers.values()):
            return None
        holders = [rank for rank, offer in offers.items() if offer.has_unfinished_save]
        if holders and 0 in self._lost and not self._has_finished_save:
            return Rescue(min(holders))
        return newest_rescue(offers, self._own_states, self._size)
