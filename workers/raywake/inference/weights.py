"""The weights that a run or an exported folder can give, stored or derived, with the job they belong to."""

from dataclasses import dataclass
from typing import Any

from raywake.checkpoint import save_load, snapshots
from raywake.checkpoint.assets import RESTORE
from raywake.checkpoint.manifest import Checkpoint
from raywake.config.averages import POSTHOC_PREFIX
from raywake.ema.decay import gamma_of
from raywake.errors import DamageError, InputError, suggest
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ASSETS, EXPORT, EXPORT_FORMAT, EXPORT_VERSION


@dataclass(frozen=True)
class WeightsSpec:
    """A set of weights: stored under `name`, or rebuilt at the width `sigma_rel`."""

    name: str
    sigma_rel: float | None = None


@dataclass
class SavedModel:
    job: Job
    checkpoint: Checkpoint
    exported_name: str | None = None  # of an export's only weights

    @property
    def names(self) -> dict[str, str]:
        """From what the user calls each set of stored weights to what the checkpoint calls it."""
        if self.exported_name is not None:
            return {self.exported_name: "base"}
        return {name: name for name in self.checkpoint.weights if not name.startswith(POSTHOC_PREFIX)}

    def choose(self, weights: str | None, sigma_rels: str | None) -> list[WeightsSpec]:
        """The weights that the options --weights and --sigma-rel name. With neither, all that are stored."""
        if sigma_rels is not None:
            if weights is not None:
                raise InputError("--weights and --sigma-rel each choose the weights. Give one of them.")
            return [WeightsSpec(f"sigma-{width}", width) for width in _widths(sigma_rels)]
        weights = "both" if weights is None else weights.lower()
        if weights == "both":
            return [WeightsSpec(name) for name in self.names]
        if weights not in self.names:
            raise InputError(
                f"--weights: {self.job.run} has no weights named {weights}. {suggest(weights, self.names)}"
            )
        return [WeightsSpec(weights)]

    def choose_one(self, weights: str | None, sigma_rel: str | None) -> WeightsSpec:
        """As `choose`, for one set of weights. The default is the EMA, if there is one."""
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


def read_export(export: StoragePath) -> dict[str, Any]:
    """An export's record. It lists the assets, so a missing one shows even without their manifest."""
    record = export.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION)
    present = {f"{ASSETS}/{name}" for name in (export / ASSETS).entries(recursive=True)}
    for name in record.get("copied", []):
        if str(name).startswith(f"{ASSETS}/") and name not in present:
            raise DamageError(f"{export / name} is missing. {RESTORE}")
    return record


def _widths(text: str) -> list[float]:
    try:
        widths = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--sigma-rel takes numbers such as 0.05,0.1; got {text!r}.") from None
    for width in widths:
        gamma_of(width)
    return list(dict.fromkeys(widths))
