"""Turns the end of a command into an exit status, and its error into one message."""

import atexit
import gc
import io
import sys
from collections.abc import Callable

from raywake.errors import InputError, RaywakeError
from raywake.tracebacks import is_from_users_code
from raywake_service.config.redaction import redact
from raywake_service.console.signals import Interrupted


def run_command(command: Callable[[], object]) -> None:
    """Exit status: 0 done, 1 the job failed, 2 bad input, 128 + N stopped by signal N."""
    gc.set_threshold(20_000)  # at Python's 700, collections take a seventh of the imports' time
    atexit.register(gc.freeze)  # with torch imported, Python's last collections take over a second
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path that the locale cannot spell
    try:
        command()
    except (RaywakeError, OSError) as error:
        if isinstance(error, OSError) and is_from_users_code(error):
            raise
        about_file = isinstance(error, OSError) and error.filename
        message = f"Cannot use {error.filename}: {error.strerror}." if about_file else error  # type: ignore[union-attr]
        print(redact(f"Error: {message}"), file=sys.stderr)
        bad_path = isinstance(
            error, FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        )
        sys.exit(2 if bad_path or isinstance(error, InputError | PermissionError) else 1)
    except Interrupted as stop:
        sys.exit(stop.exit_status)
    except SystemExit as end:
        # Typer gives 130 for every KeyboardInterrupt, and SIGTERM raises one too.
        cause: BaseException | None = end
        while cause is not None and not isinstance(cause, Interrupted):
            cause = cause.__context__
        sys.exit(end.code if cause is None else cause.exit_status)
