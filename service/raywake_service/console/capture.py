"""Redirects all that this process and its children print: to a log file, or to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from raywake_service.config.redaction import RedactingStream
from raywake_service.console.lost_output import expendable


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _drain() -> None:
    """What a full disk has refused would stay in the buffers, and reach the terminal later."""
    _flush()
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    _flush()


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
        # In a notebook, Python's streams do not lead to the descriptors. This one is never closed,
        # since a logger may keep hold of it.
        raw = open(2, "wb", closefd=False)  # noqa: SIM115
        stream = RedactingStream(raw, encoding="utf-8", errors="replace", line_buffering=True)
        undo.callback(_flush)  # Python's own streams, which a logger may have used
        undo.enter_context(redirect_stdout(stream))
        undo.enter_context(redirect_stderr(stream))
        undo.callback(_drain)
        yield expendable(terminal)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keep standard output for the command's result, whatever the task or its child processes print."""
    _flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, 1)
        os.close(saved)
