"""Retries a storage operation, with exponential backoff, while its error may pass."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from random import SystemRandom
from typing import Any, TypeVar

import pyarrow as pa

from raywake.errors import InputError, RaywakeError, StorageError
from raywake.storage import faults

T = TypeVar("T")
BRIEF_SECONDS = 5.0  # for a command that someone is waiting on
LONGEST_PAUSE = 5.0
REST_SECONDS = 15.0  # after giving up, so that clean-ups do not each wait for a frozen store to time out
LEASE_SECONDS = 20.0  # Arrow leases an Azure blob for 15 s to delete it, and a kill may leave that lease
RESTARTS = 8  # of one transfer, after which the time that it spends on moving bytes counts too
_CHECK = "Check the bucket's name and region, and that your credentials allow it and have not expired"
_default_seconds = ContextVar("retry_seconds", default=BRIEF_SECONDS)
_jitter = SystemRandom()  # the ranks' own generators are seeded alike, and are part of the run's state


@contextmanager
def retrying_for(seconds: float) -> Iterator[None]:
    """The time for the paths that are opened in the block."""
    token = _default_seconds.set(seconds)
    try:
        yield
    finally:
        _default_seconds.reset(token)


class RetryPolicy:
    """How long to retry. All operations share the time, so a store that stays down is waited for only once.

    Attributes:
        warn: called with a message about a failure, at most once a minute.
        was_let_in: whether the store has taken these credentials before. If so, a refusal is retried too,
            since it may be a renewal of them that has failed.
    """

    def __init__(self, seconds: float | None = None, was_let_in: bool = False) -> None:
        self.seconds = _default_seconds.get() if seconds is None else seconds
        self.warn: Callable[[str], None] = lambda text: None
        self.was_let_in = was_let_in
        self._down_since: float | None = None
        self._warned = -math.inf
        self._gave_up = -math.inf
        self._failure: tuple[type[RaywakeError], str] = StorageError, ""
        self._of_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return RetryPolicy, (self.seconds,)  # another machine has another clock, and other credentials

    def attempt(self, operation: Callable[[], T], what: str) -> T:
        """The result of `operation`, which must be safe to repeat. `what` completes "Cannot ..."."""
        since, pause, failures = self._down_since, 0.1, 0
        while not self._gave_up_recently():
            started = self._of_thread.moved = time.monotonic()
            try:
                result = operation()
            except (OSError, pa.ArrowException) as error:
                failures += 1
                fault = self._raise_unless_it_may_pass(error, what)
                seconds = (
                    max(self.seconds, LEASE_SECONDS) if fault == "leased" and self.seconds else self.seconds
                )
                progress = self._of_thread.moved - started if failures <= RESTARTS else 0
                since = self._down_since = (started if since is None else since) + progress
                now, reason = time.monotonic(), faults.summary(error)
                if (left := since + seconds - now) <= 0:
                    self._give_up(now - since, reason, fault == "refused")
                    break
                if now - self._warned > 60:
                    self._warned = now
                    self.warn(f"Cannot {what}: {reason}. Trying again for up to {left:.0f} s.")
                time.sleep(min(pause * _jitter.uniform(0.5, 1), left))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._down_since, self.was_let_in = None, True
                return result
        kind, reason = self._failure
        raise kind(f"Cannot {what}: {reason}.")

    def moving(self, chunks: Iterable[T]) -> Iterator[T]:
        """The chunks of a transfer within `attempt`. While they move, the time does not run."""
        for chunk in chunks:
            self._of_thread.moved = time.monotonic()
            yield chunk

    def _raise_unless_it_may_pass(self, error: Exception, what: str) -> faults.Kind:
        kind = faults.kind_of(error)
        if kind == "other":
            raise error
        if kind == "path":
            self._down_since, self.was_let_in = None, True  # the store has answered
            raise faults.about_the_path(error) from None
        if kind == "full":
            raise StorageError(f"Cannot {what}: the disk is full. Free some space.") from None
        if kind == "lasting":
            raise StorageError(f"Cannot {what}: {getattr(error, 'strerror', error)}.") from None
        if kind == "refused" and not self.was_let_in:
            raise InputError(f"Cannot {what}. {_CHECK} ({faults.summary(error)}).") from None
        return kind

    def _give_up(self, seconds: float, reason: str, is_refused: bool) -> None:
        if is_refused:
            self._failure = InputError, f"the store has refused it for {seconds:.0f} s. {_CHECK} ({reason})"
        else:
            self._failure = StorageError, f"the storage has been failing for {seconds:.0f} s ({reason})"
        self._gave_up = time.monotonic()

    def _gave_up_recently(self) -> bool:
        return bool(self.seconds) and time.monotonic() - self._gave_up < REST_SECONDS
