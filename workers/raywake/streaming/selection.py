"""Which of the stored samples a dataset shows: all of them, or one side of a split."""

import hashlib
from typing import Any, NamedTuple

import numpy as np


class SampleSubset(NamedTuple):
    """Of each `period` samples, `held` are held out, at even distances.

    The subset is those if `shows_held`, and else the rest. Its methods take ints or arrays.
    """

    held: int = 0
    period: int = 1
    shows_held: bool = False

    @property
    def facts(self) -> tuple[Any, ...]:
        """What tells it from any other subset."""
        return tuple(self)

    def count(self, stored: Any) -> Any:
        """How many of the first `stored` samples are in the subset."""
        held = stored * self.held // self.period
        return held if self.shows_held else stored - held

    def stored(self, index: Any) -> Any:
        """Where the subset's sample with this index is stored."""
        if self.shows_held:
            return ((index + 1) * self.period - 1) // self.held
        return index * self.period // (self.period - self.held) if self.held else index


class ListedSubset:
    """As `SampleSubset`, where the held-out samples are those at `indices`, which rise."""

    def __init__(self, indices: np.ndarray, shows_held: bool) -> None:
        self._indices, self.shows_held = indices.astype("<i8"), shows_held
        self._others_before = self._indices - np.arange(len(indices))

    @property
    def facts(self) -> tuple[Any, ...]:
        return hashlib.sha256(self._indices.tobytes()).hexdigest(), self.shows_held

    def count(self, stored: Any) -> Any:
        held = self._indices.searchsorted(stored)
        return held if self.shows_held else stored - held

    def stored(self, index: Any) -> Any:
        if self.shows_held:
            return self._indices[index]
        return index + self._others_before.searchsorted(index, "right")


Subset = SampleSubset | ListedSubset
