"""Makes a batch of samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from raywake.errors import InputError

Collate = Callable[[list[Any]], Any]
Field = tuple[Any, ...]  # the keys and positions that lead to a value in a sample
Form = frozenset[Any] | int | None  # a mapping's keys, a sequence's length, or None for any other value
Rule = Callable[[Field, Sequence[Any]], bool]
"""Whether a field's lists or dicts are batched part by part, as torch does. Otherwise each stays whole."""

_RULES: ContextVar[Callable[[Sequence[Any]], Rule] | None] = ContextVar("rules", default=None)


def collate(samples: Sequence[Any]) -> Any:
    """Torch's default batching, except that a column that does not stack becomes a list.

    While a loader makes a batch, its `Collator` says how lists and dicts are laid out, also where a user's
    collate function makes this call. At any other time, these samples alone decide.
    """
    rules = _RULES.get()
    return _assemble((), samples, _by_this_batch if rules is None else rules(samples))


@contextmanager
def following(rules: Callable[[Sequence[Any]], Rule] | None) -> Iterator[None]:
    """In this block, each call of `collate` gets its rule from `rules(samples)`."""
    token = _RULES.set(rules)
    try:
        yield
    finally:
        _RULES.reset(token)


def collate_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The batch of columns that were decoded together. A value that has parts, as JSON may, stays whole."""
    return {
        name: torch.from_numpy(values)
        if isinstance(values, np.ndarray)
        else _assemble((name,), values, lambda field, values: False)
        for name, values in columns.items()
    }


def is_container(kind: type) -> bool:
    return issubclass(kind, Mapping | Sequence) and not issubclass(kind, str | bytes)


def form_of(value: Any) -> Form:
    if not is_container(type(value)):
        return None
    return frozenset(value) if isinstance(value, Mapping) else len(value)


def parts_of(values: Sequence[Any]) -> dict[Any, Sequence[Any]]:
    """The columns of containers of one form, by key or position."""
    if isinstance(values[0], Mapping):
        return {key: [value[key] for value in values] for key in values[0]}
    return dict(enumerate(zip(*values, strict=True)))


def check_keys(samples: Sequence[Mapping[Any, Any]]) -> None:
    for sample in samples:
        if sample.keys() != samples[0].keys():
            raise InputError(f"Samples must have the same keys; got {list(samples[0])} and {list(sample)}.")


def _by_this_batch(field: Field, values: Sequence[Any]) -> bool:
    if all(isinstance(value, Mapping) for value in values):
        check_keys(values)
    return len(set(map(form_of, values))) == 1


def _assemble(field: Field, values: Sequence[Any], rule: Rule) -> Any:
    kinds = set(map(type, values))
    if not any(map(is_container, kinds)):
        return _stack(values, kinds)
    if not rule(field, values):
        return list(values)
    parts = {key: _assemble((*field, key), column, rule) for key, column in parts_of(values).items()}
    first = values[0]
    if isinstance(first, Mapping):
        return parts
    return type(first)(*parts.values()) if hasattr(first, "_fields") else list(parts.values())


def _stack(values: Sequence[Any], kinds: set[type]) -> Any:
    first = values[0]
    try:
        if isinstance(first, np.ndarray):
            return torch.from_numpy(np.stack(values))  # one copy, and no warning about read-only arrays
        if len(kinds) > 1 and all(kind is int or issubclass(kind, np.integer) for kind in kinds):
            return torch.tensor(list(map(int, values)))  # as from a mixture of formats
        if type(first) in (bool, int, float) and len(kinds) > 1:
            exact = torch.tensor(values, dtype=torch.float64)  # torch would go by the first one's type
            return exact if exact.tolist() == list(values) else list(values)
        return default_collate(list(values))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return list(values)
