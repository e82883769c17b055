"""Errors whose message is all that a user needs: the command line prints it without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RaywakeError(RuntimeError):
    """The job failed (exit status 1)."""


class InputError(RaywakeError, ValueError):
    """A config, an argument or a file is wrong (exit status 2). The message names it, and the fix."""


class DamageError(InputError):
    """A file of ours is missing, cut off or altered."""


class BadSampleError(DamageError):
    """One sample cannot be read, which `data.max_bad_samples` would let a run skip."""


class StorageError(RaywakeError):
    """The storage is full, or has kept failing."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name or, if none is near, all of them."""
    names = list(valid)
    if near := get_close_matches(wrong, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def counted(number: int, noun: str) -> str:
    """Such as "1 worker" or "2 workers"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
