"""A line of `raywake doctor`."""

from collections.abc import Callable
from typing import NamedTuple

from raywake.errors import RaywakeError


class Finding(NamedTuple):
    topic: str
    ok: bool
    text: str


def attempt(topic: str, check: Callable[[], str]) -> Finding:
    """What `check` returns, or the error that it raises."""
    try:
        return Finding(topic, True, check())
    except RaywakeError as error:
        return Finding(topic, False, str(error))
