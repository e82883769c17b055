"""Lets an average find the remainder of a 16-bit weight, whichever optimizer holds it."""

import weakref

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_by_weight = WeakIdKeyDictionary()  # each value is a weak reference, so a remainder goes with its optimizer
_shared = WeakIdKeyDictionary()
_changes = 0


def publish(weight: Tensor, remainder: Tensor) -> None:
    if find(weight) is not remainder:
        _by_weight[weight] = weakref.ref(remainder, _note_change)
        _note_change()


def find(weight: Tensor) -> Tensor | None:
    reference = _by_weight.get(weight)
    remainder = None if reference is None else reference()
    return remainder if remainder is not None and remainder.device == weight.device else None


def share(weight: Tensor) -> None:
    """From now on, each optimizer of this weight takes the remainder that is published."""
    _shared[weight] = True


def shared(weight: Tensor) -> Tensor | None:
    return find(weight) if weight in _shared else None


def changes() -> int:
    """A count that grows whenever `find` may give something else."""
    return _changes


def _note_change(_: object = None) -> None:
    global _changes
    _changes += 1
