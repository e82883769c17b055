"""What the operator lets a config do. A key that names code or a file must be dealt with here."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from omegaconf import OmegaConf

from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.job import RECIPES, Job
from raywake.storage.path import StoragePath
from raywake_service.config.compose import ready_configs
from raywake_service.launch import preflight
from raywake_service.server.errors import Forbidden

MOST_LOADER_WORKERS = 32
HUB_KEYS = "model", "encoder", "tokenizer"  # of the recipes: a Hugging Face name, or a folder
COMPILE_KEYS = "mode", "dynamic", "fullgraph"  # the others can name code or a compiler
# Others name files to write and libraries to load.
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

    def check(self, config: Config) -> Job:
        """Raises unless the job may run and is valid. Nothing that it names is imported or opened before."""
        for key, problem in self._problems(config):
            raise Forbidden(f"{key}: {problem}.")
        refused = list[str]()

        def confine(path: str) -> None:
            if problem := self._outside(path):
                refused.append(path)
                raise ValueError(problem)

        job = Job(
            config, PathContext(self.code, elsewhere=True, confine=confine), StoragePath.at(config.run.dir)
        )
        try:
            with preflight.task_errors("while starting"):
                preflight.check_job(job)
        except InputError as error:
            raise (Forbidden(str(error)) if refused else error) from None
        return job

    def _problems(self, config: Config) -> Iterator[tuple[str, str]]:
        workers, optim, tasks = config.workers, config.optim, [*RECIPES, *self.tasks]
        if config.task.name not in tasks:
            yield "task.name", f"{config.task.name} is not allowed here. Choose from: {', '.join(tasks)}"
        if workers.most > self.max_workers:
            yield "workers.count", f"a job here has at most {self.max_workers} workers"
        if config.data.loader_workers > MOST_LOADER_WORKERS:
            yield "data.loader_workers", f"a worker here has at most {MOST_LOADER_WORKERS}"
        if not (optim.is_fused or optim.name in _torch_optimizers()):
            yield "optim.name", "choose adamw, adam, sgd or one of torch's, such as torch.optim.RMSprop"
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
            if problem := self._outside(path):
                yield key, problem
        for key, name in _hub_keys(config).items():
            allowed = [*_known_models(), *self.models]
            if not (_LIKE_A_PATH.search(name) or any(fnmatchcase(name, item) for item in allowed)):
                yield (
                    f"task.{key}",
                    f"{name} is not allowed here. Give a folder, or one of: {', '.join(allowed)}",
                )

    def _paths(self, config: Config) -> Iterator[tuple[str, str]]:
        """Beside the task's `InputPath` fields: a task may take a path as plain text."""
        yield from _texts([config.init.checkpoint], "init.checkpoint")
        yield from _texts([config.init.weights], "init.weights")
        texts = _texts(config.task.model_extra, "task")
        yield from ((key, text) for key, text in texts if _LIKE_A_PATH.search(text))

    def _outside(self, path: str) -> str | None:
        """What is wrong with it, if anything."""
        roots = [*self.data_roots, str(self.store)]
        if ".." in path.split("/"):
            allowed = False
        elif "://" in path:  # a query could name another server, and an escape could hide a step up
            allowed = not re.search(r"[?#%@\\]", path) and _is_inside(path, roots)
        else:
            real = [os.path.realpath(root) for root in roots if "://" not in root]
            if allowed := os.path.isabs(path) and _is_inside(os.path.realpath(path), real):
                matches = map(os.path.realpath, glob.iglob(path, recursive=True))
                if not all(_is_inside(match, real) for match in matches):
                    return f"{path} matches a link that leads out of the data roots. Narrow the pattern"
        if allowed:
            return None
        return f"{path} is not a place that this service reads. Give a full path in {' or '.join(roots)}"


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


def _hub_keys(config: Config) -> dict[str, str]:
    keys = (config.task.model_extra or {}) if config.task.name in RECIPES else {}
    folders = ["encoder"] if config.task.name == "tagging" else HUB_KEYS  # its `model` is one of three words
    return {key: str(keys[key]) for key in folders if keys.get(key) not in (None, "transformer", "convnet")}


@cache
def _known_models() -> list[str]:
    names = (OmegaConf.select(OmegaConf.load(path), "task.encoder") for path in ready_configs().values())
    return sorted(set(filter(None, names)))


def _torch_optimizers() -> set[str]:
    """Whether a name is an optimizer at all is checked later."""
    return {f"torch.optim{mark}{name}" for name in torch.optim.__all__ for mark in ".:"}
