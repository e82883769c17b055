"""The log that each start of a run leaves in it."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.errors import RaywakeError
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import LOGS
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display


@contextmanager
def logged(run: StoragePath, in_process: bool) -> Iterator[Display]:
    """The progress display, whose messages go to the log too.

    All other output goes to the log alone. With `in_process` it stays on the terminal, as a debugger needs.
    """
    logs, name = run / LOGS, time.strftime("%Y%m%d-%H%M%S.log", time.gmtime())
    with TemporaryDirectory(prefix="raywake-") as staging:
        path = Path(logs.path if logs.is_local else staging, name)
        try:
            with _display(path, in_process) as display:
                later = "" if logs.is_local else f", and at the end {logs / name}"
                display.show(Message(f"Run: {run}\nLog: {path}{later}"))
                yield display
        finally:
            if not logs.is_local and path.exists():
                with suppress(RaywakeError):  # it is not worth hiding how the run ended
                    logs.upload(path, name)


@contextmanager
def _display(log: Path, in_process: bool) -> Iterator[Display]:
    if not in_process:
        with output_to(log) as terminal, Display(terminal, log=sys.stdout) as display:
            yield display
        return
    log.parent.mkdir(parents=True, exist_ok=True)
    file = log.open("a", encoding="utf-8", errors="replace")
    try:
        yield Display(sys.stderr, log=file, live=False)
    finally:
        with suppress(OSError):  # the disk may be full
            file.close()
