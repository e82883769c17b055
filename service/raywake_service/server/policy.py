"""What the operator lets a config do. A key that names code or a file must be dealt with here."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import torch

from raywake.config.input_path import PathContext
from raywake.config.optimizers import FUSED_OPTIMIZERS, MUON
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import InputError
from raywake.job import RECIPES, Job
from raywake.storage.path import StoragePath
from raywake.tracebacks import task_errors
from raywake.training.preflight import check_job
from raywake_service.config.compose import ready_configs, ready_task
from raywake_service.server.errors import Forbidden

MOST_LOADER_WORKERS = 32
COMPILE_KEYS = "mode", "dynamic", "fullgraph"  # the others can name code or a compiler
# NCCL's other settings name files to write and libraries to load.
NCCL_SETTINGS = re.compile(
    r"NCCL_(DEBUG|DEBUG_SUBSYS|ALGO|PROTO|BUFFSIZE|M(IN|AX)_NCHANNELS|(P2P|SHM|IB)_DISABLE)"
)
_LIKE_A_PATH = re.compile(r"^(/|~|\.(?!\d))|:/|(^|/)\.\.(/|$)")


@dataclass(frozen=True)
class Policy:
    store: StoragePath
    data_roots: Sequence[str]
    tasks: Sequence[str]  # beside the recipes
    models: Sequence[str]  # patterns, beside the ready configs' models
    max_workers: int
    code: str  # the folder that the operator's tasks are imported from
    sinks: Sequence[str] = ()

    def check(self, config: Config) -> Job:
        """Raises unless the job may run and is valid. Nothing that it names is imported or opened before."""
        if found := next(self._problems(config), None):
            key, problem = found
            raise Forbidden(f"{key}: {problem}.")
        refused: list[str] = []

        def refuse(problem_of: Callable[[str], str | None], value: str) -> None:
            if problem := problem_of(value):
                refused.append(value)
                raise ValueError(problem)

        # The task's `InputPath` and `ModelName` fields call these while its keys are validated.
        paths = PathContext(
            self.code,
            elsewhere=True,
            confine=partial(refuse, self._path_problem),
            confine_model=partial(refuse, self._model_problem),
        )
        job = Job(config, paths, StoragePath.at(config.run.dir))
        try:
            with task_errors("while starting"):
                check_job(job)
        except InputError as error:
            if refused:
                raise Forbidden(str(error)) from None
            raise
        return job

    def _problems(self, config: Config) -> Iterator[tuple[str, str]]:
        """Each key that is refused on sight, before the task is imported, with the reason."""
        workers, optim = config.workers, config.optim
        tasks = [*RECIPES, *self.tasks]
        if config.task.name not in tasks:
            yield "task.name", f"{config.task.name} is not allowed here. Choose from: {', '.join(tasks)}"
        for name in config.log.sinks:
            if name not in self.sinks:
                fix = f"Choose from: {', '.join(self.sinks)}" if self.sinks else "Leave it out"
                yield "log.sinks", f"{name} is not allowed here (--allow-sink). {fix}"
        if workers.most > self.max_workers:
            yield "workers.count", f"a job here has at most {self.max_workers} workers"
        if config.data.loader_workers > MOST_LOADER_WORKERS:
            yield "data.loader_workers", f"a worker here has at most {MOST_LOADER_WORKERS}"
        for key, name in optim.optimizer_names().items():
            if name not in (*FUSED_OPTIMIZERS, MUON, *_torch_optimizers()):
                yield key, "choose adamw, adam, sgd, muon or one of torch's, such as torch.optim.RMSprop"
        if config.data.cache_dir:
            yield "data.cache_dir", "the operator chooses where the nodes keep files. Leave it out"
        for name in workers.nccl:
            if not NCCL_SETTINGS.fullmatch(name):
                yield f"workers.nccl.{name}", "only the operator can set that. Leave it out"
        if isinstance(workers.compile, dict) and workers.compile.keys() - COMPILE_KEYS:
            yield "workers.compile", f"here it takes only {', '.join(COMPILE_KEYS)}"
        if not all(re.fullmatch(r"[\w-]+", name) for name in config.eval.splits):
            yield "eval.splits", "a split's name has only letters, digits, _ and -"
        for key, path in self._paths(config):
            if problem := self._path_problem(path):
                yield key, problem

    def _paths(self, config: Config) -> Iterator[tuple[str, str]]:
        """The keys that hold paths. That is any text that looks like one, whatever type the task gives it."""
        yield from _texts([config.init.checkpoint], "init.checkpoint")
        yield from _texts([config.init.weights], "init.weights")
        texts = _texts(config.task.model_extra, "task")
        yield from ((key, text) for key, text in texts if _LIKE_A_PATH.search(text))

    def _model_problem(self, name: str) -> str | None:
        """Why a task may not load this model, or None if it may."""
        if _LIKE_A_PATH.search(name):
            return self._path_problem(name)
        allowed = [*_ready_models(), *self.models]
        if any(fnmatchcase(name, pattern) for pattern in allowed):
            return None
        return f"{name} is not allowed here. Give a folder, or one of: {', '.join(allowed)}"

    def _path_problem(self, path: str) -> str | None:
        """Why a task may not read this path, or None if it may."""
        # A path cannot have options, and without the store's it would name another place.
        roots = [*self.data_roots, *([str(self.store)] if self.store.uri == str(self.store) else [])]
        places = " or ".join(roots) or "a data root"
        outside = f"{path} is not a place that this service reads. Give a full path in {places}"
        if ".." in path.split("/"):
            return outside
        if "://" in path:  # a query could name another server, and an escape could hide a step up
            return outside if re.search(r"[?#%@\\]", path) or not _is_inside(path, roots) else None
        real = [os.path.realpath(root) for root in roots if "://" not in root]
        if not (os.path.isabs(path) and _is_inside(os.path.realpath(path), real)):
            return outside
        matches = map(os.path.realpath, glob.iglob(path, recursive=True))
        if not all(_is_inside(match, real) for match in matches):
            return f"{path} matches a link that leads out of the data roots. Narrow the pattern"
        return None


def _is_inside(path: str, roots: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{root.rstrip('/')}/") for root in roots)


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts([name, item], f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)


@cache
def _ready_models() -> list[str]:
    """What the ready configs give in their recipes' `ModelName` fields."""
    names: set[str] = set()
    collecting = PathContext("", must_exist=False, confine_model=names.add)
    for name in ready_configs():
        keys = ready_task(name)
        recipe = resolve_name(RECIPES[keys.pop("name")])
        with suppress(InputError):  # a ready config may leave its data for the user to give
            validate(recipe.Config, keys, "task", collecting)
    return sorted(names)


def _torch_optimizers() -> set[str]:
    """The names in `torch.optim`, in both spellings. Whether one is an optimizer is checked later."""
    return {f"torch.optim{mark}{name}" for name in torch.optim.__all__ for mark in ".:"}
