"""Lets a run go on when its terminal has closed, or the reader of its output has gone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


class _Expendable:
    """A text stream that drops what it cannot write, and from then on all that goes to its descriptor."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:  # the reader is only slow
            pass
        except OSError:
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def expendable(stream: TextIO) -> TextIO:
    return stream and cast(TextIO, _Expendable(stream))  # a process that has no such stream has None


@contextmanager
def output_expendable() -> Iterator[None]:
    """Inside the block, no `print` fails for want of a reader."""
    with redirect_stdout(expendable(sys.stdout)), redirect_stderr(expendable(sys.stderr)):
        yield
