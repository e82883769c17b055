"""The scores of post-hoc averages, which `raywake eval --sigma-rel` leaves in a run for its page."""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from raywake.config.schema import Config
from raywake.errors import DamageError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FILE_PATTERNS, POSTHOC_SCORES, RECORD

FORMAT, VERSION = "raywake.sweep", 1


class BestWidth(BaseModel):
    width: str
    metric: str


class Sweep(BaseModel):
    """`scores` is by metric, then by width."""

    step: int
    split: str
    recomputed_bn: bool
    scores: dict[str, dict[str, float | None]] = {}
    best: BestWidth | None = Field(default=None, description="As `raywake eval` chooses it.")  # not stored

    @classmethod
    def read(cls, folder: StoragePath, name: str) -> "Sweep | None":
        with suppress(FileNotFoundError, DamageError, ValidationError):  # another eval makes it anew
            return cls.model_validate(folder.read_record(name, FORMAT, VERSION))
        return None


def record(run: StoragePath, step: int, split: str, recomputed_bn: bool, scores: Mapping[str, float]) -> None:
    """Adds to the widths that were scored before."""
    suffix = "-bn" if recomputed_bn else ""
    name = f"{step:08d}-{split.replace('/', '-')}{suffix}.json"
    try:
        if run.has(RECORD):
            sweep = Sweep.read(run / POSTHOC_SCORES, name) or Sweep(
                step=step, split=split, recomputed_bn=recomputed_bn
            )
            for full_name, value in scores.items():
                weights, metric = full_name.removeprefix(f"{split}/").split("/", 1)
                sweep.scores.setdefault(metric, {})[weights.removeprefix("sigma-")] = value
            (run / POSTHOC_SCORES).write_record(name, FORMAT, VERSION, sweep.model_dump(exclude={"best"}))
    except (RaywakeError, OSError) as error:
        print(f"Warning: the run's page will not show these scores. {error}", file=sys.stderr)


def read_sweeps(run: StoragePath, config: Config) -> tuple[list[Sweep], list[str]]:
    """Those that can be read, and a warning for each that cannot."""
    folder, sweeps, warnings = run / POSTHOC_SCORES, [], []
    for name in folder.entries():
        if not re.fullmatch(FILE_PATTERNS[POSTHOC_SCORES], name):
            continue
        if sweep := Sweep.read(folder, name):
            sweep.best = _best_width(sweep, config)
            sweeps.append(sweep)
        else:
            warnings.append(f"{folder / name} is damaged. `raywake eval --sigma-rel` makes it anew.")
    return sweeps, warnings


def _best_width(sweep: Sweep, config: Config) -> BestWidth | None:
    """By the metric that ranks checkpoints, or else by the loss, which also decides a tie."""
    metric = config.monitored_name if config.monitored_name in sweep.scores else "loss"
    sign = -1 if metric == config.monitored_name and config.mode == "max" else 1
    losses = {width: loss for width, loss in sweep.scores.get("loss", {}).items() if loss is not None}
    ranks = {
        width: (sign * score, losses.get(width, math.inf))
        for width, score in sweep.scores.get(metric, {}).items()
        if score is not None
    }
    return BestWidth(width=min(ranks, key=ranks.__getitem__), metric=metric) if ranks else None
