"""Which of the stored samples a dataset shows: all of them, or one side of an even split."""

from typing import Any, NamedTuple


class Selection(NamedTuple):
    """Of each `period` samples, `held` are held out, at even distances. Methods take ints or arrays."""

    held: int = 0
    period: int = 1
    shows_held: bool = False

    def count(self, stored: Any) -> Any:
        """How many it shows of so many first samples."""
        held = stored * self.held // self.period
        return held if self.shows_held else stored - held

    def stored(self, index: Any) -> Any:
        """Where the sample with this index is stored."""
        if self.shows_held:
            return ((index + 1) * self.period - 1) // self.held
        return index * self.period // (self.period - self.held) if self.held else index
