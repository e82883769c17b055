"""The log that each start of a run leaves in it."""

import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from raywake.errors import RaywakeError
from raywake.events import Message
from raywake.storage.log_parts import LogUploader
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.storage.run_layout import LOGS
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display, print_message

UPLOAD_SECONDS = 2.0


@contextmanager
def logged(run: StoragePath, in_process: bool) -> Iterator[Display]:
    """The progress display, whose messages go to the log too, as does an error that ends the block.

    All other output goes to the log alone. With `in_process` it stays on the terminal, as a debugger needs.
    """
    log = run / LOGS / time.strftime("%Y%m%d-%H%M%S.log", time.gmtime())
    local_file = nullcontext(Path(log.path)) if log.is_local else _mirrored(log)
    with local_file as path, _display(path, in_process) as display:
        copy = "" if log.is_local else f", which is copied to {log} as it grows"
        display.show(Message(f"Run: {run}\nLog: {path}{copy}"))
        try:
            yield display
        except Exception as error:
            display.log(str(error) if isinstance(error, RaywakeError) else traceback.format_exc())
            raise


@contextmanager
def _mirrored(log: StoragePath) -> Iterator[Path]:
    """A local file that a thread keeps uploading. It is deleted at the end, if all of it has been stored."""
    path = Path(tempfile.mkdtemp(prefix="raywake-"), log.name)
    path.touch()
    uploader, ended = LogUploader(path), threading.Event()

    def upload(retry_seconds: float) -> None:
        """With a policy of its own, since the run's may have given up on the store."""
        uploader.flush(replace(log.parent, retry=RetryPolicy(retry_seconds, was_let_in=True)))

    def keep_uploading() -> None:
        while not ended.wait(UPLOAD_SECONDS):
            with suppress(RaywakeError, OSError):
                upload(0)  # the next round is the retry

    thread = threading.Thread(target=keep_uploading, daemon=True)
    thread.start()
    try:
        yield path
    finally:
        ended.set()
        thread.join()
        try:
            upload(log.retry.seconds)
        except (RaywakeError, OSError):  # it is not worth hiding how the run ended
            print_message(Message(f"{log} could not be completed. The whole log is {path}.", warning=True))
        else:
            shutil.rmtree(path.parent, ignore_errors=True)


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
