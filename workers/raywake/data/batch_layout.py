"""Gives all batches of a dataset one layout.

Torch batches a list position by position, which works only where the lengths agree. Were that decided for
each batch, `batch["ids"][0]` would be a sample in one batch and every sample's first token in the next.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from raywake.data import collate
from raywake.data.collate import Collate, Field, Form, Rule, form_of, is_container
from raywake.data.pytree import map_leaves
from raywake.errors import InputError
from raywake.seeds import host_generators_kept, seed_host

PROBE_ROWS = 128  # the size of the fixed sample. Stored runs depend on it.
GROUP_ROWS = 8  # of those, how many are in memory at once

Place = tuple[int, Field]  # which call of the default `collate` in making a batch, and a field there


@dataclass
class BatchLayout:
    """Which lists and dicts are batched part by part, as decided from the fixed sample of rows."""

    forms: dict[Place, Form] = field(default_factory=dict)
    whole: set[Place] = field(default_factory=set)  # the values here are not taken apart
    lists: set[Place] = field(default_factory=set)

    def keeps_whole(self, place: Place) -> bool:
        if place in self.forms:
            return place in self.whole or self.forms[place] is None
        return any(other == place[1] for _, other in self.whole)  # a larger batch may take more calls


class Collator:
    """A collate function whose batches have one layout.

    The layout comes from a fixed sample of rows, which is read only once a batch holds a list or a dict
    that needs it. Those rows go through the collate function itself, since that may pad, cut or make the
    lists that it hands to the default one.

    Args:
        rows: gives the fixed sample.
        is_value: whether a field's lists or dicts stay whole, whatever the rows are like.

    Attributes:
        leader: gives the collator of another split. A list that stays whole there does so here too.
    """

    def __init__(
        self, function: Collate, rows: Callable[[], Iterable[Any]], is_value: Rule | None = None
    ) -> None:
        self.is_default = function is collate.collate
        self.layout: BatchLayout | None = None
        self.leader: Callable[[], Collator | None] | None = None
        self._function, self._rows, self._is_value = function, rows, is_value

    def __call__(self, samples: list[Any]) -> Any:
        calls = count()
        with collate.following(lambda _: partial(self._takes_apart, self.decide_layout, next(calls))):
            return self._function(samples)

    def _takes_apart(
        self, decided: Callable[[], BatchLayout], call: int, field: Field, values: Sequence[Any]
    ) -> bool:
        if not field and all(isinstance(value, Mapping) for value in values):
            collate.check_keys(values)
            return True
        if self._is_value is not None and self._is_value(field, values):
            return False
        forms = set(map(form_of, values))
        if not field and len(forms) == 1 and isinstance(values[0], tuple) and holds_arrays(values[0]):
            return True  # (image, label) is not worth reading more rows for
        layout = decided()
        if layout.keeps_whole((call, field)):
            return False
        # A user's function may pad each batch to a length of its own.
        expected = layout.forms.get((call, field)) if self.is_default else None
        expected = form_of(values[0]) if expected is None else expected
        if forms != {expected}:
            raise InputError(_disagreement(field, expected, (forms - {expected}).pop()))
        return True

    def decide_layout(self) -> BatchLayout:
        """The layout. The first call reads the fixed sample of rows to find it."""
        if self.layout is None:
            layout = BatchLayout()
            with host_generators_kept(), collate.following(None):
                for group in _overlapping_groups(self._rows()):
                    self._observe(layout, group)
                leader = self.leader() if self.leader and layout.lists - layout.whole else None
                if leader is not None:
                    layout.whole |= layout.lists & leader.decide_layout().whole
            self.layout = layout
        return self.layout

    def _observe(self, layout: BatchLayout, rows: list[Any]) -> None:
        if self.is_default:
            self._record(layout, 0, (), rows)
            return
        calls = count()

        def record(samples: Sequence[Any]) -> Rule:
            call = next(calls)
            self._record(layout, call, (), samples)
            return partial(self._takes_apart, lambda: layout, call)

        seed_host(0)
        # The function may refuse such a batch, as for its size. A bug in it shows on a real batch.
        with collate.following(record), suppress(Exception):
            self._function(map_leaves(rows, lambda leaf: leaf))  # copies, since it may pad in place

    def _record(self, layout: BatchLayout, call: int, field: Field, values: Sequence[Any]) -> None:
        place = call, field
        forms = set(map(form_of, values))
        layout.forms.setdefault(place, form_of(values[0]))
        if forms == {None}:
            return
        if isinstance(values[0], list):
            layout.lists.add(place)
        if len(forms) > 1 or (self._is_value is not None and self._is_value(field, values)):
            layout.whole.add(place)
            return
        for key, column in collate.parts_of(values).items():
            self._record(layout, call, (*field, key), column)


def holds_arrays(container: Any) -> bool:
    """Whether a tensor or an array is anywhere inside."""
    items = container.values() if isinstance(container, Mapping) else container
    kinds = set(map(type, items))
    if any(issubclass(kind, Tensor | np.ndarray) for kind in kinds):
        return True
    nested = set(filter(is_container, kinds))
    return bool(nested) and any(holds_arrays(item) for item in items if type(item) in nested)


def _overlapping_groups(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Each group starts with the last row of the one before, so that any difference shows within a group."""
    group: list[Any] = []
    for row in rows:
        if len(group) == GROUP_ROWS:
            yield group
            group = group[-1:]
        group.append(row)
    if group:
        yield group


def _disagreement(field: Field, expected: Form, found: Form) -> str:
    def describe(form: Form) -> str:
        if isinstance(form, frozenset):
            return f"the keys {sorted(form, key=str)}"
        return "no list or dict" if form is None else f"a length of {form}"

    name = "sample" + "".join(f"[{key!r}]" for key in field)
    return (
        f"{name} has {describe(found)} in one sample and {describe(expected)} in others. It had one form in "
        "the rows that set the layout of the batches, so it is batched part by part. Give it that form in "
        "every sample, make it an array, or batch it in a collate function of your own."
    )
