"""Retries a storage operation, with exponential backoff, while its error is transient."""

import errno
import math
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from raywake.errors import InputError, StorageError

T = TypeVar("T")
BRIEF_SECONDS = 5.0  # for a command that someone is waiting on
LONGEST_PAUSE = 5.0
REST_SECONDS = 15.0  # after giving up, so that clean-ups do not each wait for a frozen store to time out
_TRANSIENT = {
    getattr(errno, name)
    for name in (
        *("EAGAIN", "EBUSY", "EINTR", "EIO", "ESTALE", "ETIMEDOUT", "EPIPE", "ENOTCONN", "ECONNABORTED"),
        *("ECONNREFUSED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
}
_ABOUT_THE_PATH = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError
# An object store's errors have no errno. These say that the request was wrong.
_REFUSED = re.compile(r"access_?denied|no_?such_?bucket|invalid_?access_?key|signature_?does_?not", re.I)


class RetryPolicy:
    """How long to retry. All operations share the time, so a store that stays down is waited for only once.

    Attributes:
        warn: called with a message about a failure, at most once a minute.
    """

    def __init__(self, seconds: float = BRIEF_SECONDS) -> None:
        self.seconds = seconds
        self.warn: Callable[[str], None] = lambda text: None
        self._down_since: float | None = None
        self._warned = -math.inf
        self._gave_up = -math.inf
        self._reason = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return RetryPolicy, (self.seconds,)  # another machine has another clock

    def attempt(self, operation: Callable[[], T], what: str) -> T:
        """The result of `operation`, which must be safe to repeat. `what` completes "Cannot ..."."""
        since = self._down_since
        pause = 0.1
        while not self._gave_up_recently():
            try:
                result = operation()
            except _ABOUT_THE_PATH:
                self._down_since = None  # the store has answered
                raise
            except OSError as error:
                _raise_if_permanent(error, what)
                now = time.monotonic()
                if since is None:
                    since = now
                self._down_since = since
                left = since + self.seconds - now
                if left <= 0:
                    self._gave_up = now
                    self._reason = f"the storage has been failing for {now - since:.0f} s ({error})"
                    break
                if now - self._warned > 60:
                    self._warned = now
                    self.warn(f"Cannot {what}: {error}. Trying again for up to {left:.0f} s.")
                time.sleep(min(pause, left))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._down_since = None
                return result
        raise StorageError(f"Cannot {what}: {self._reason}.")

    def _gave_up_recently(self) -> bool:
        return bool(self.seconds) and time.monotonic() - self._gave_up < REST_SECONDS


def _raise_if_permanent(error: OSError, what: str) -> None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise StorageError(f"Cannot {what}: the disk is full. Free some space.") from None
    if error.errno is None and _REFUSED.search(str(error)):
        raise InputError(f"Cannot {what}. Check the bucket's name and your credentials ({error}).") from None
    if error.errno is not None and error.errno not in _TRANSIENT:
        raise StorageError(f"Cannot {what}: {error.strerror}.") from None
