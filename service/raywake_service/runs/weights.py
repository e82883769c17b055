"""The weights that a run or an exported folder can give, stored or derived, with the job they belong to."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raywake.checkpoint import save_load, snapshots
from raywake.checkpoint.assets import RESTORE
from raywake.checkpoint.manifest import MANIFEST, Checkpoint
from raywake.config.input_path import PathContext
from raywake.config.schema import POSTHOC_PREFIX, Config
from raywake.config.validation import validate
from raywake.ema.decay import gamma_of
from raywake.errors import DamageError, InputError, suggest
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ASSETS, EXPORT
from raywake_service.config.compose import override
from raywake_service.config.redaction import is_redacted, restore_secrets
from raywake_service.runs.run import Run

EXPORT_FORMAT, EXPORT_VERSION = "raywake.export", 1


@dataclass(frozen=True)
class WeightsSpec:
    """A set of weights: stored under `name`, or rebuilt at the width `sigma_rel`."""

    name: str
    sigma_rel: float | None = None


@dataclass
class SavedModel:
    job: Job
    checkpoint: Checkpoint
    names: dict[str, str]  # from what the user calls some weights to what the checkpoint does

    @classmethod
    def open(cls, location: str, which: str, changes: Sequence[str] = ()) -> "SavedModel":
        folder, origin = StoragePath.at(location), None
        if folder.has(EXPORT) and folder.has(MANIFEST):
            record = folder.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION)
            config, directory, origin = validate(Config, record["config"]), record["directory"], record["run"]
            checkpoint, names = Checkpoint.read(folder), {record["weights"]: "base"}
            if which not in ("best", "last", str(checkpoint.step)):
                raise InputError(f"{folder} is an export of step {checkpoint.step}. Leave --checkpoint out.")
            _require_assets(folder, record.get("copied", []))
        else:
            run = Run(location)
            config, directory, checkpoint = run._config, run._record.directory, run.checkpoint(which)
            names = {name: name for name in checkpoint.weights if not name.startswith(POSTHOC_PREFIX)}
        if fixed := next((item for item in changes if item.startswith(("ema", "optim"))), None):
            raise InputError(
                f"{fixed} cannot change saved weights. Choose some with --weights or --sigma-rel."
            )
        keys = [item.partition("=")[0].split(".") for item in changes if item.startswith("task.")]
        if not os.path.isdir(directory):  # the run was submitted to a cluster, or has moved
            directory = os.getcwd()
        config = override(validate(Config, restore_secrets(config.model_dump(mode="json"))), changes)
        for key, value in (config.task.model_extra or {}).items():
            if is_redacted(value):
                fix = f"If the task needs it here, add task.{key}=..."
                print(f"Warning: task.{key} is a secret, which was not stored. {fix}", file=sys.stderr)
        paths = PathContext(directory, must_exist=False, typed_here=frozenset(key[1] for key in keys))
        return cls(Job(config, paths, folder, origin), checkpoint, names)

    def choose(self, weights: str | None, sigma_rels: str | None) -> list[WeightsSpec]:
        """From the options --weights and --sigma-rel. With neither, all the stored weights."""
        if sigma_rels is not None:
            if weights is not None:
                raise InputError("--weights and --sigma-rel each choose the weights. Give one of them.")
            return [WeightsSpec(f"sigma-{width}", width) for width in _widths(sigma_rels)]
        if weights is None or (weights := weights.lower()) == "both":
            return [WeightsSpec(name) for name in self.names]
        if weights not in self.names:
            raise InputError(
                f"--weights: {self.job.run} has no weights named {weights}. {suggest(weights, self.names)}"
            )
        return [WeightsSpec(weights)]

    def choose_one(self, weights: str | None, sigma_rel: str | None) -> WeightsSpec:
        """With neither option, the EMA if there is one."""
        if weights is None and sigma_rel is None:
            weights = "ema" if "ema" in self.names else next(iter(self.names))
        choice, *others = self.choose(weights, sigma_rel)
        if others:
            raise InputError("This command takes one set of weights: one name, or one --sigma-rel.")
        return choice

    def state(self, choice: WeightsSpec) -> dict[str, Any]:
        if choice.sigma_rel is not None:
            return snapshots.rebuild(self.job.run, self.checkpoint, choice.sigma_rel)
        try:
            return save_load.load_weights(self.checkpoint, self.names[choice.name])
        except DamageError as error:
            raise InputError(
                f"{error} Restore it, or choose other --weights or another --checkpoint."
            ) from None


def _require_assets(export: StoragePath, copied: Sequence[str]) -> None:
    """An export lists its files itself, so one that is missing shows even without the assets' manifest."""
    present = {f"{ASSETS}/{name}" for name in (export / ASSETS).entries(recursive=True)}
    for name in copied:
        if str(name).startswith(f"{ASSETS}/") and name not in present:
            raise DamageError(f"{export / name} is missing. {RESTORE}")


def _widths(text: str) -> list[float]:
    try:
        widths = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--sigma-rel takes numbers such as 0.05,0.1; got {text!r}.") from None
    for width in widths:
        gamma_of(width)
    return list(dict.fromkeys(widths))
