"""Turns an exception in a task into a short report that starts with the user's own frames."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from types import FrameType
from typing import NoReturn

from raywake.errors import BadSampleError, InputError, RaywakeError
from raywake.ray_internals import remote_traceback, without_ray_data_hint

_OURS = Path(__file__).parent
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_FRAME = re.compile(r'^  File "(.+)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)


def _is_users(filename: str) -> bool:
    path = Path(filename)
    if "raywake_service" in path.parts or (path.is_relative_to(_OURS) and "recipes" not in path.parts):
        return False
    return not filename.startswith((*_LIBRARIES, "<frozen", "python/ray/"))


def is_from_users_code(error: BaseException) -> bool:
    """Whether the user's code raised it, or called what did, below the point where it is being handled."""
    frames = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_users, dropwhile(_is_users, frames)))


def position(innermost: FrameType) -> str:
    """The line of the user's that a running thread is on or, failing that, its innermost one."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    frame = next((item for item in frames if _is_users(item.f_code.co_filename)), innermost)
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}, in {frame.f_code.co_name}"


def explain(error: BaseException) -> str:
    """The user's frames, the line that raised if that is in a library, and the error."""
    if isinstance(error.__cause__, CarriedTraceback):
        return str(error.__cause__)
    remote = remote_traceback(error)
    frames = list(_FRAME.finditer("".join(traceback.format_tb(error.__traceback__)) + remote))
    shown = [frame[0] for frame in frames if _is_users(frame[1])]
    if not shown:  # the task is an installed package, or the fault is ours
        shown = [frame[0] for frame in frames if not isinstance(error, SyntaxError)]
    elif not _is_users(frames[-1][1]) and not isinstance(error, SyntaxError | ImportError):
        shown += ["  ... which failed in:\n", frames[-1][0]]
    summary = _FRAME.split(remote)[-1] or "".join(traceback.format_exception_only(error))
    return "".join([*shown, summary]).rstrip()


def as_raywake_error(error: BaseException, where: str) -> RaywakeError:
    """One of our errors with its own message, and any other as a report headed "The task failed <where>"."""
    kind, _, message = _FRAME.split(remote_traceback(error))[-1].partition(": ")
    if kind in (f"{ours.__module__}.{ours.__name__}" for ours in (InputError, BadSampleError)):
        return InputError(without_ray_data_hint(message))
    if isinstance(error, RaywakeError):
        return InputError(str(error)) if isinstance(error, InputError) else RaywakeError(str(error))
    return RaywakeError(f"The task failed {where}:\n{explain(error)}")


@contextmanager
def task_errors(where: str, plain: bool = False) -> Iterator[None]:
    """Around a call into the user's code: its errors become short reports.

    With `plain` they are left as they are, for a full traceback and for a post-mortem debugger.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if plain and isinstance(error, Exception) and not remote_traceback(error):
            raise
        raise as_raywake_error(error, where) from None


class CarriedTraceback(Exception):
    """The report of an error in another process."""


class CarriedError:
    """An exception on its way out of a loader worker. Its traceback would not survive the trip."""

    def __init__(self, error: Exception) -> None:
        self._type, self._report = type(error), explain(error)
        if "<locals>" in self._type.__qualname__:
            self._type = RuntimeError
        self._message = str(error)

    def reraise(self) -> NoReturn:
        try:
            error = self._type(self._message)
        except Exception:
            error = RuntimeError(self._message)
        raise error from CarriedTraceback(self._report)
