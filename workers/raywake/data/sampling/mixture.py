"""The order of several streams that are mixed by weight. Like the plain one, a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from raywake.data.sampling.order import SampleOrder
from raywake.seeds import SeedDomain, derive

LONGEST_LANE = 3 * 10**9  # whose square still fits 63 bits


def apportion(total: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Whole numbers in these proportions that add up to `total`."""
    totals = list(accumulate((Fraction(float(weight)) for weight in weights), initial=Fraction(0)))
    bounds = (round(total * running / totals[-1]) for running in totals)
    return tuple(stop - start for start, stop in pairwise(bounds))


@dataclass(frozen=True)
class MixedOrder(SampleOrder):
    """An epoch takes `counts[k]` samples of stream k, spread evenly through every lane.

    Each stream runs through its own epochs, and goes on where the last epoch of the mixture left it. So no
    sample comes again before all the others of its stream have come. A stream has the mixture's lanes, and
    each lane of the mixture draws on one of them.
    """

    streams: tuple[SampleOrder, ...] = ()
    counts: tuple[int, ...] = ()

    def settings(self) -> dict[str, Any]:
        pairs = zip(self.counts, self.streams, strict=True)
        return super().settings() | {"streams": [[count, stream.window] for count, stream in pairs]}

    def at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        todo = np.arange(len(positions))
        depth, lane = np.divmod(positions, self.lanes)
        if self.samples > LONGEST_LANE * self.lanes:
            depth = depth.astype(object)
        assigned = first = 0
        for number, (count, stream) in enumerate(zip(self.counts, self.streams, strict=True)):
            # The streams' counts, end to end, go to the lanes round-robin. In each lane this stream takes
            # `own` of the `left` free places, evenly spaced from a random phase. Later streams get the rest.
            own_lane = (lane - assigned) % self.lanes
            own = -((own_lane - count) // self.lanes)
            left = -((own_lane - (self.samples - assigned)) // self.lanes)
            phase = derive(self.seed, SeedDomain.MIXTURE, epoch, number, lane.astype(np.uint64))
            progress = depth * own + (phase % left.astype(np.uint64)).astype(np.int64)
            before = progress // left
            taken = (progress + own) // left > before
            turns = epoch * count + (before * self.lanes + own_lane)[taken].astype(np.int64)
            indices[todo[taken]] = first + _endless(stream, turns)
            todo, depth, lane = todo[~taken], (depth - before)[~taken], lane[~taken]
            assigned += count
            first += stream.samples
        return indices


def _endless(stream: SampleOrder, turns: np.ndarray) -> np.ndarray:
    """The samples at these places of all the stream's epochs, laid end to end."""
    epochs, positions = np.divmod(turns, max(stream.samples, 1))
    for epoch in np.unique(epochs).tolist():
        chosen = epochs == epoch
        positions[chosen] = stream.at(epoch, positions[chosen])
    return positions
