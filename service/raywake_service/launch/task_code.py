"""Keeps the driver and the workers on one version of the user's code, and tells when that has changed."""

import os
import sys
from collections.abc import Mapping, Sequence

from raywake.errors import InputError
from raywake.events import Message
from raywake.job import Job
from raywake.source_code import MAIN, SourceCode, edited_modules, reload_modules
from raywake.task import Task
from raywake_service.cluster.on_demand import connected_job_id
from raywake_service.console.progress import print_message

# By the id of a connection to Ray: the digests of the modules that its Ray Data workers have imported.
_imported_by_ray_data: dict[str, dict[str, str]] = {}


def with_task(overrides: Sequence[str], task: type[Task] | None) -> tuple[list[str], type[Task] | None]:
    """Add a class's `task.name` to the overrides. The class is returned too, unless that name imports it."""
    overrides = [overrides] if isinstance(overrides, str) and overrides else list(overrides)
    if task is None:
        return overrides, None
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"task: {task!r:.80} is not a subclass of raywake.Task. Pass the class itself.")
    module = sys.modules.get(task.__module__)
    has_file = task.__module__ != MAIN and os.path.isfile(getattr(module, "__file__", None) or "")
    is_importable = has_file and task.__qualname__ == task.__name__ and hasattr(module, task.__name__)
    return [*overrides, f"task.name={task.__module__}:{task.__name__}"], None if is_importable else task


def import_edits(job: Job) -> None:
    """Make this process use the task's files as they are now, which is what new workers will read."""
    edited = edited_modules()
    if not edited:
        return
    try:
        code = job.source_code()
    except InputError as error:
        if not isinstance(error.__context__, ImportError | AttributeError):
            raise
        # A task that is imported for the first time may need what an edit has added.
        code = SourceCode(*(sys.modules[name] for name in edited))
    stale = code.affected_by(edited)
    if not stale:
        return
    files = ", ".join(sorted(code.modules[name] for name in edited.intersection(stale)))
    if job.given_task is not None:
        name = job.given_task.__name__
        raise InputError(
            f"task: {name} uses {files}, edited since this process imported it. Reload that with "
            f"importlib.reload, run your imports again and define {name} again; or restart Python."
        )
    print_message(Message(f"Reloading the task's code, after an edit of {files}."))
    reload_modules(stale)


def note_use_by_ray_data(job: Job) -> None:
    connection = connected_job_id()
    if connection is not None:
        _imported_by_ray_data[connection] = job.source_code().file_digests()


def check_ray_data_is_current(job: Job) -> None:
    """Ray keeps the processes that run Ray Data's functions, with the modules that they have imported."""
    imported = _imported_by_ray_data.get(connected_job_id() or "")
    edited = imported and _changed(imported, job.source_code().file_digests())
    if edited:
        raise InputError(
            f"The processes of Ray Data still have the old code of {', '.join(edited)}. Call ray.shutdown() "
            "and ray.init() to replace them."
        )


def change_warning(trained_with: Mapping[str, str], job: Job, consequence: str) -> Message | None:
    """A warning if the task's code is not the one whose digests a run's record holds."""
    changed = _changed(trained_with, job.source_code().digests())
    if not changed:
        return None
    names = ", ".join(changed)
    return Message(
        f"The task's code has changed since this run last trained: {names}. {consequence}", warning=True
    )


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> Sequence[str]:
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])
