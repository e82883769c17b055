"""The scores of post-hoc averages, which `raywake eval --sigma-rel` leaves in a run for its page."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from raywake.errors import DamageError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import POSTHOC_SCORES, RECORD

FORMAT, VERSION = "raywake.sweep", 1


class Sweep(BaseModel):
    """`scores` is by metric, then by width."""

    step: int
    split: str
    recomputed_bn: bool
    scores: dict[str, dict[str, float | None]] = {}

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
            (run / POSTHOC_SCORES).write_record(name, FORMAT, VERSION, sweep.model_dump())
    except (RaywakeError, OSError) as error:
        print(f"Warning: the run's page will not show these scores. {error}", file=sys.stderr)


def read_sweeps(run: StoragePath) -> list[Sweep]:
    names = [name for name in (run / POSTHOC_SCORES).entries() if name.endswith(".json")]
    return [sweep for name in names if (sweep := Sweep.read(run / POSTHOC_SCORES, name))]
