"""A line of `raywake doctor`."""

from collections.abc import Callable
from typing import NamedTuple

from raywake.errors import RaywakeError


class CheckResult(NamedTuple):
    topic: str
    ok: bool
    text: str


def attempt(topic: str, check: Callable[[], str]) -> CheckResult:
    """What `check` returns, or the error that it raises."""
    try:
        return CheckResult(topic, True, check())
    except RaywakeError as error:
        return CheckResult(topic, False, str(error))
