"""Which of the stored samples a dataset shows: all of them, or one side of an even split."""

from typing import Any, NamedTuple


class SampleSubset(NamedTuple):
    """Of each `period` samples, `held` are held out, at even distances.

    The subset is those if `shows_held`, and else the rest. Its methods take ints or arrays.
    """

    held: int = 0
    period: int = 1
    shows_held: bool = False

    def count(self, stored: Any) -> Any:
        """How many of the first `stored` samples are in the subset."""
        held = stored * self.held // self.period
        return held if self.shows_held else stored - held

    def stored(self, index: Any) -> Any:
        """Where the subset's sample with this index is stored."""
        if self.shows_held:
            return ((index + 1) * self.period - 1) // self.held
        return index * self.period // (self.period - self.held) if self.held else index
