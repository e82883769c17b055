"""The settings that a run gives to the datasets that its task opens."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Defaults(NamedTuple):
    cache_dir: str | None = None
    cache_limit: int | str | None = None
    retry_seconds: float = 30.0


_current: ContextVar[Defaults | None] = ContextVar("defaults", default=None)


def current_defaults() -> Defaults:
    return _current.get() or Defaults()


@contextmanager
def using(defaults: Defaults) -> Iterator[None]:
    token = _current.set(defaults)
    try:
        yield
    finally:
        _current.reset(token)
