"""Config fields for what a task opens: a path that the user gives, or the name of a model."""

import glob
import os
from collections.abc import Callable
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ValidationInfo


class PathContext(NamedTuple):
    """How paths are resolved, and which paths and models are allowed, while a task's keys are validated."""

    directory: str  # where the run was started
    must_exist: bool = True
    typed_here: frozenset[str] = frozenset()  # keys just given on a command line: relative to where that is
    elsewhere: bool = False  # the job will run on other machines, to which absolute paths belong
    confine: Callable[[str], None] | None = None  # raises ValueError for a path that is out of bounds
    confine_model: Callable[[str], None] | None = None  # raises ValueError for a model that is not allowed


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _resolve(value: str, info: ValidationInfo) -> str:
    context = info.context
    if isinstance(context, PathContext) and context.confine:
        context.confine(value)
    if "://" in value or not isinstance(context, PathContext):
        return value
    start = os.getcwd() if info.field_name in context.typed_here else context.directory
    path = os.path.normpath(os.path.join(start, os.path.expanduser(value)))
    must_exist = context.must_exist and not (context.elsewhere and os.path.isabs(value))
    if must_exist and not value:
        raise ValueError("there is no file or folder with an empty name")
    if must_exist and not (os.path.exists(path) or any(glob.iglob(path, recursive=True))):
        raise ValueError(f"there is no file or folder {path}")
    return path


def _check_model(value: str, info: ValidationInfo) -> str:
    context = info.context
    if isinstance(context, PathContext) and context.confine_model:
        context.confine_model(value)
    return value


InputPath = Annotated[str, BeforeValidator(_text), AfterValidator(_resolve)]
"""A file, folder, glob or URI. A local one is checked before Ray starts, and made absolute."""

ModelName = Annotated[str, AfterValidator(_check_model)]
"""A Hugging Face model or tokenizer, by name or folder. `raywake serve` takes only those that it allows.

A task's built-in models need no permission, so list them beside it: `Literal["convnet"] | ModelName`.
"""
