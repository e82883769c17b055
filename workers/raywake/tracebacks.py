"""Turns an exception in a task into a short report that starts with the user's own frames."""

import re
import sysconfig
import traceback
from pathlib import Path
from typing import NoReturn

from raywake.errors import InputError, RaywakeError

_OURS = Path(__file__).parent
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_FRAME = re.compile(r'^  File "(.+)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)


def _is_users(filename: str) -> bool:
    path = Path(filename)
    if "raywake_service" in path.parts or (path.is_relative_to(_OURS) and "recipes" not in path.parts):
        return False
    return not filename.startswith((*_LIBRARIES, "<frozen", "python/ray/"))


def explain(error: BaseException) -> str:
    """The user's frames, the line that raised if that is in a library, and the error."""
    if isinstance(error, RaywakeError):
        return str(error)
    if isinstance(error.__cause__, CarriedTraceback):
        return str(error.__cause__)
    # Ray hands over an error from another process with its traceback as text.
    remote = getattr(error, "traceback_str", None)
    text = "".join(traceback.format_tb(error.__traceback__)) + re.sub(r"\x1b\[\d+m", "", remote or "")
    frames = list(dict.fromkeys((found[1], found[0]) for found in _FRAME.finditer(text)))
    shown = [lines for filename, lines in frames if _is_users(filename)]
    if not shown:  # the task is an installed package, or the fault is ours
        shown = [lines for _, lines in frames]
    elif not _is_users(frames[-1][0]) and not isinstance(error, SyntaxError | ImportError):
        shown += ["  ... which failed in:\n", frames[-1][1]]
    summary = traceback.format_exception_only(root_cause(error))
    return "".join([*shown, *summary]).rstrip()


def root_cause(error: BaseException) -> BaseException:
    """The exception inside Ray's wrappers."""
    while type(error).__module__.startswith("ray."):
        inner = getattr(error, "cause", None) or error.__cause__
        if not isinstance(inner, BaseException):
            break
        error = inner
    return error


def as_raywake_error(error: BaseException, where: str) -> RaywakeError:
    """`error` itself if it is one of ours, else a report headed "The task failed <where>"."""
    if isinstance(cause := root_cause(error), RaywakeError):
        return InputError(str(cause)) if isinstance(cause, InputError) else RaywakeError(str(cause))
    return RaywakeError(f"The task failed {where}:\n{explain(error)}")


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
