"""A config with the directory that its relative paths and task module belong to; and the task it names."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pydantic import BaseModel

from raywake.checkpoint.assets import fetch_assets
from raywake.checkpoint.init_source import InitSource
from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.data.sampling.skips import NO_SKIPS, Skips
from raywake.devices import backend_settings
from raywake.errors import InputError, suggest
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.sizes import parse_size
from raywake.source_code import SourceCode
from raywake.storage.path import StoragePath
from raywake.storage.retry import retrying_for
from raywake.storage.run_layout import WORK
from raywake.streaming.defaults import Defaults, using
from raywake.task import Context, Task, provide_skips
from raywake.tracebacks import explain

RECIPES = {
    "language_model": "raywake.recipes.language_model.task:LanguageModel",
    "classification": "raywake.recipes.classification.task:Classification",
    "tagging": "raywake.recipes.tagging.task:Tagging",
    "retrieval": "raywake.recipes.retrieval.task:Retrieval",
}
CACHE_LIMIT = "RAYWAKE_CACHE_LIMIT"  # a node's own, for runs that set no data.cache_limit


class MissingPackage(InputError):
    """The user's module imports one that is not installed."""


def import_object(path: str, key: str, directory: str) -> Any:
    """What `module:Name` names, looking in the user's directory first."""
    module_name, _, name = path.partition(":")
    are_names = all(part.isidentifier() for part in (*module_name.split("."), name))
    if not are_names or module_name.endswith(".py"):
        raise InputError(
            f"{key}: {path} is not of the form my_module:MyClass (no .py, and dots for slashes)."
        )
    if module_name == "__main__":
        raise InputError(f"{key}: workers cannot import __main__. Move {name} to a module of its own.")
    for place in (os.getcwd(), directory):  # the first for a run that has moved with its code
        if place not in sys.path:
            sys.path.insert(0, place)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{key}: there is no module {module_name}, in {directory} or installed."
            ) from None
        kind = MissingPackage if isinstance(error, ModuleNotFoundError) else InputError
        raise kind(f"{key}: importing {module_name} failed:\n{explain(error)}") from None
    if not hasattr(module, name):
        classes = [other for other, item in vars(module).items() if isinstance(item, type)]
        raise InputError(f"{key}: {module_name} has no {name}. {suggest(name, classes)}")
    return getattr(module, name)


class Rehearsal(NamedTuple):
    """A short trial of a run, for `raywake doctor --rehearse`."""

    folder: str  # on this machine: each worker writes its attributes there before each step
    steps: int  # after so many the run saves and stops


@dataclass(frozen=True)
class Job:
    config: Config
    paths: PathContext
    run: StoragePath
    exported_from: str | None = None  # if `run` is an export: the run that it came from
    init_source: InitSource | None = None  # what `init` names, until the run has a checkpoint of its own
    rehearsal: Rehearsal | None = None
    given_task: type[Task] | None = None  # a class that was passed as an object, and is not looked up by name
    skips: Skips = NO_SKIPS  # the training batches that rollbacks have left out

    def task_class(self) -> type[Task]:
        name = self.config.task.name
        found = self.given_task or self._import_task()
        if not (isinstance(found, type) and issubclass(found, Task)):
            raise InputError(f"task.name: {name} must be a subclass of raywake.Task.")
        if missing := [hook for hook in ("build_model", "dataset", "loss") if not overrides(found, hook)]:
            raise InputError(f"task.name: {name} must define {' and '.join(missing)}.")
        if overrides(found, "state_dict") != overrides(found, "load_state_dict"):
            raise InputError(
                f"task.name: {name} must define both state_dict and load_state_dict, or neither."
            )
        if not (isinstance(found.Config, type) and issubclass(found.Config, BaseModel)):
            raise InputError(f"task.name: the Config of {name} must be a subclass of pydantic.BaseModel.")
        return found

    def source_code(self) -> SourceCode:
        """The user's own code that this job runs: the task's, and that of the optimizers which it names."""
        paths = [name for name in self.config.optim.optimizer_names().values() if ":" in name]
        return SourceCode(self.task_class(), *(sys.modules.get(path.partition(":")[0]) for path in paths))

    def _import_task(self) -> Any:
        name = self.config.task.name
        if name in RECIPES:
            return resolve_name(RECIPES[name])
        if ":" not in name:
            hint = f"{suggest(name, RECIPES)} A task of your own is named my_module:MyTask."
            raise InputError(f"task.name: there is no recipe {name}. {hint}")
        module, _, kind = name.partition(":")
        if module == "__main__":
            raise InputError(
                f"task.name: __main__ is a script or notebook, which cannot be imported. Pass task={kind} to "
                f"train() or load(), or move it to a module of its own and set task.name=my_module:{kind}."
            )
        return import_object(name, "task.name", self.paths.directory)

    def new_task(self, context: Context | None = None) -> Task:
        kind = self.task_class()
        keys = validate(kind.Config, self.config.task.model_extra, "task", self.paths)
        context = context or Context()
        context.work_dir = f"{self.exported_from or self.run.uri}/{WORK}"
        provide_skips(context, self.skips)
        task = kind.__new__(kind)
        task.config, task.context = keys, context  # first, so that a task's own __init__ can use them
        try:
            inspect.signature(kind).bind()
        except TypeError:
            problem = f"the __init__ of {kind.__name__} must take no arguments. It can read self.config"
            raise InputError(f"task.name: {problem}.") from None
        with self.task_environment():
            task.__init__()  # type: ignore[misc]
        return task

    def open_task(self, assets: Path, context: Context | None = None) -> Task:
        """A task with its assets loaded from `assets`, an empty directory that must outlive the task."""
        task = self.new_task(context)
        fetch_assets(self.run, assets)
        with self.task_environment():
            task.load_assets(assets)
        return task

    @contextmanager
    def running_task(self, context: Context) -> Iterator[Task]:
        """The task as a worker has it: in the user's directory, with its assets loaded, and set up."""
        train = self.config.train
        tf32 = True if train.tf32 == "auto" else train.tf32
        settings = backend_settings(context.device, tf32, train.cudnn_benchmark, train.deterministic)
        with settings, TemporaryDirectory(prefix="raywake-") as assets:
            task = self.open_task(Path(assets), context)
            with self.task_environment():
                seed_all(derive(self.config.run.seed, SeedDomain.TASK), context.device)
                task.setup()
                yield task

    @contextmanager
    def task_environment(self) -> Iterator[None]:
        """For the task's own code: relative paths mean what they meant to the user, and the shards that it
        opens get the run's cache settings. Any file that it reads is retried as the run's own are."""
        data, directory = self.config.data, self.paths.directory
        limit = data.cache_limit
        if limit is None and os.environ.get(CACHE_LIMIT):
            limit = parse_size(os.environ[CACHE_LIMIT], CACHE_LIMIT)
        defaults = Defaults(data.cache_dir, limit, self.config.run.retry_seconds)
        moved = chdir(directory) if os.path.isdir(directory) else nullcontext()
        with moved, using(defaults), retrying_for(defaults.retry_seconds):
            yield


def overrides(kind: type[Task], hook: str) -> bool:
    return getattr(kind, hook) is not getattr(Task, hook)
