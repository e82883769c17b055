"""Sends all that this process and its children print to a log file, and keeps the terminal for us."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


@contextmanager
def output_to(log: Path) -> Iterator[TextIO]:
    """Yields the real standard error. File descriptors are moved, since Ray also prints from C++."""
    log.parent.mkdir(parents=True, exist_ok=True)
    _flush()
    with ExitStack() as undo, log.open("ab") as file:
        terminal = sys.stderr
        with suppress(OSError, ValueError):
            if sys.stderr.fileno() == 2:
                terminal = undo.enter_context(
                    open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace")
                )
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        undo.callback(_flush)
        yield terminal
