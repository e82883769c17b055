"""What `raywake tune` was asked for, checked before anything starts."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raywake.checkpoint.manifest import list_checkpoints
from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import InputError
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake.tracebacks import task_errors
from raywake.training import preflight
from raywake_service.config.compose import load_config, portable_keys
from raywake_service.config.redaction import redact, redacted_config
from raywake_service.launch.resume import INCIDENTAL, flatten, with_declared_mode
from raywake_service.runs.sweep_record import SWEEP, SweepRecord
from raywake_service.sweep.search import choose_search
from raywake_service.sweep.space import Space, split_arguments

ANOTHER_FOLDER = "Set it back, or give another run.dir for a new sweep."


@dataclass(frozen=True)
class SweepPlan:
    """It holds only plain values, since a submitted job gets it as JSON.

    Attributes:
        source, arguments: the config's name and the `key=value` arguments, as they were typed.
        keys: the config with its plain overrides. Its `${...}` are left for each trial to resolve.
    """

    source: str
    arguments: list[str]
    keys: dict[str, Any]
    folder: str
    search: str
    trials: int
    asha: bool
    concurrent: int | None

    @classmethod
    def of(
        cls,
        source: str,
        arguments: Sequence[str],
        search: str | None,
        trials: int | None,
        asha: bool,
        concurrent: int | None,
    ) -> "SweepPlan":
        space, overrides = split_arguments(arguments)
        search, trials = choose_search(space, search, trials)
        first = _first_values(space)
        folder = load_config(source, [*overrides, *first]).run.dir
        if not any(item.startswith("run.dir=") for item in overrides):  # that is where `train` writes
            folder = _extended(folder, "-sweep")
        keys = portable_keys(source, [*overrides, *first])
        plan = cls(source, list(arguments), keys, folder, search, trials, asha, concurrent)
        plan.examples()  # which also registers their secrets
        if secret := next((key for key, item in space.items() if redact(str(item)) != str(item)), None):
            raise InputError(
                f"{secret} holds a secret, and a sweep stores the values that vary. Give it one value."
            )
        return plan

    @cached_property
    def space(self) -> Space:
        return split_arguments(self.arguments)[0]

    @cached_property
    def config(self) -> Config:
        """With each key of the space at its first value, and the sweep's own folder."""
        return self.config_for([])

    def config_for(self, overrides: Sequence[str], run: str | None = None) -> Config:
        """A trial's, whose run has that name in the sweep's folder."""
        config = load_config(self.keys, overrides)
        config.run.dir = self.folder if run is None else self.address_of(run)
        return config

    def address_of(self, run: str) -> str:
        return _extended(self.folder, f"/{run}")

    def examples(self) -> list[Config]:
        """A config for each choice, and for the ends of each range."""
        return [
            self.config_for([f"{key}={value}"]) for key, item in self.space.items() for value in item.examples
        ]

    def command_for(self, overrides: Sequence[str]) -> str:
        """The one that trains a run with these overrides beside the plain ones."""
        given = {item.partition("=")[0] for item in overrides}
        plain = [item for item in split_arguments(self.arguments)[1] if item.partition("=")[0] not in given]
        return shlex.join(map(redact, ["raywake", "train", self.source, *plain, *overrides]))

    def new_record(self, folder: StoragePath) -> SweepRecord:
        """Checks the task with each example of the space."""
        job = Job(self.config, PathContext(os.getcwd()), folder)
        with task_errors("while starting"):
            for config in self.examples():
                preflight.check_job(replace(job, config=config))
            config, code = with_declared_mode(job).config, job.source_code().digests()
        if config.monitor is None:
            raise InputError("checkpoint.monitor is null, and a sweep ranks its trials by it. Name a metric.")
        space = {key: str(item) for key, item in self.space.items()}
        keys = redacted_config(self.config)
        return SweepRecord(space, self.search, keys, config.monitor, config.mode, code=code)


def resumed(folder: StoragePath, new: SweepRecord) -> SweepRecord:
    """The folder's own record, if it has one and that is of the same sweep."""
    if folder.has(RECORD):
        raise InputError(f"run.dir: {folder} is a run. Give the sweep a folder of its own.")
    if not folder.has(SWEEP):
        if taken := [item.name for item in folder.folders() if item.name.startswith("trial-")]:
            raise InputError(
                f"run.dir: {folder} has {taken[0]}, but no {SWEEP}. Restore it, or give another."
            )
        return new
    stored = SweepRecord.read(folder)
    if all(trial.status == "failed" and not trial.validations for trial in stored.trials) and not any(
        list_checkpoints(folder / trial.name) for trial in stored.trials
    ):
        return new  # nothing came of it, so the mended command takes its place
    before, now = _identity(stored), _identity(new)
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            problem = (
                f"{folder} holds a sweep in which {key} is {before.get(key)}, and now it is {now.get(key)}"
            )
            raise InputError(f"{problem}. {ANOTHER_FOLDER}")
    return stored


def _identity(record: SweepRecord) -> dict[str, Any]:
    """What must stay the same for the trials to be comparable."""
    keys = flatten(redacted_config(validate(Config, record.config)))
    fixed = {key: value for key, value in keys.items() if not key.startswith((*INCIDENTAL, "log."))}
    return {"--search": record.search, **fixed, **record.space, "the list of keys that vary": [*record.space]}


def _first_values(space: Space) -> list[str]:
    return [f"{key}={item.examples[0]}" for key, item in space.items()]


def _extended(address: str, ending: str) -> str:
    """A URI's options stay at its end."""
    path, mark, options = address.partition("?") if "://" in address else (address, "", "")
    return f"{path.rstrip('/')}{ending}{mark}{options}"
