"""What a fused optimizer needs of a weight average. `raywake.ema` implements it, and is not imported here."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Protocol

from torch import Tensor

from raywake.errors import InputError
from raywake.optim.kernels.table import Move, Scalar, TensorEntry


class Average(Protocol):
    """A `raywake.EMA`, as users give it to an optimizer."""

    def update(self) -> None: ...

    def reset(self) -> None: ...


class Tracker(Protocol):
    """The tensors and the step count behind an `Average`, which the optimizer's kernel updates."""

    owned: bool  # set by the optimizer, so that `Average.update` refuses to count a step twice

    def bind(self) -> object:
        """Catch up with changes to the model. The result stays equal while earlier entries are valid."""

    def add_to(self, entries: list[TensorEntry], number: int) -> None:
        """Become average `number` of `entries`, and append an entry for each tensor that has none."""

    def is_new_step(self, optimizer: int, params: Iterable[Tensor]) -> bool:
        """Whether a step of the optimizer with this `id` should move the average."""

    def advance(self, steps: Scalar) -> Move:
        """Count a step (1) or a skipped one (0), and return what a step taken now does to the average."""

    def set_compact(self, is_compact: bool) -> None:
        """Whether to hold the parameters' averages in three bytes."""

    def changed(self) -> None:
        """Called when the kernel has updated the average."""


@singledispatch
def tracker_of(ema: object) -> Tracker:
    """The tracker of an average. `raywake.ema.average` registers the implementation for `EMA`."""
    raise InputError(f"ema takes a raywake.EMA, or several; got {type(ema).__name__}.")
