"""Checkpoints as their manifests describe them. A directory without a manifest is not a checkpoint."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raywake.errors import InputError, suggest
from raywake.layout import CHECKPOINTS
from raywake.storage import Folder

FORMAT, VERSION = "raywake.checkpoint", 1
MANIFEST = "manifest.json"


def weights_file(weights: str) -> str:
    """The file of "base", of "ema", or of a further average's name."""
    return {"base": "model.safetensors", "ema": "model-EMA.safetensors"}.get(
        weights, f"model-EMA-{weights}.safetensors"
    )


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    step: int
    metrics: Mapping[str, float | None]  # scores of these very weights; None for one that is not finite
    weights: Sequence[str]  # "base", then the averages' names
    files: Mapping[str, Mapping[str, Any]]

    @classmethod
    def read(cls, folder: Folder) -> "Checkpoint":
        record = folder.read_record(MANIFEST, FORMAT, VERSION)
        kinds = {"step": int, "metrics": dict, "weights": list, "files": dict}
        for name, kind in kinds.items():
            if not isinstance(record.get(name), kind):
                raise InputError(f"{folder / MANIFEST} is damaged: it has no valid {name!r}.")
        return cls(folder, *(record[name] for name in kinds))

    def commit(self) -> None:
        """Write the manifest, which makes the checkpoint visible."""
        fields = {"step": self.step, "metrics": self.metrics, "weights": self.weights, "files": self.files}
        self.folder.write_record(MANIFEST, FORMAT, VERSION, fields)

    @property
    def path(self) -> str:
        return str(self.folder)

    def score(self, monitor: str | None) -> float | None:
        value = self.metrics.get(monitor or "")
        return value if value is not None and math.isfinite(value) else None

    def weights_file(self, weights: str) -> str:
        if weights not in self.weights:
            raise InputError(f"{self.path} has no weights named {weights}. {suggest(weights, self.weights)}")
        return weights_file(weights)

    @contextmanager
    def verified(self, name: str) -> Iterator[Path]:
        """A local path to one of the files, checked against its size and hash."""
        if name not in self.files or not self.folder.has(name):
            raise InputError(f"{self.folder / name} is missing. {_SET_ASIDE}")
        with self.folder.reading(name) as path:
            if describe_file(path) != self.files[name]:
                raise InputError(f"{self.folder / name} does not match its hash: it is damaged. {_SET_ASIDE}")
            yield path


_SET_ASIDE = "Restore it, or move its directory out of the run to use another checkpoint."


def checkpoint_folder(run: Folder, step: int, kind: str = CHECKPOINTS) -> Folder:
    return run / kind / f"step-{step:08d}"


def list_checkpoints(run: Folder, kind: str = CHECKPOINTS) -> list[Checkpoint]:
    """A run's checkpoints, or its snapshots, oldest first."""
    found = []
    for name, info in (run / kind).entries().items():
        try:
            if not info.is_file:
                found.append(Checkpoint.read(run / kind / name))
        except FileNotFoundError:
            continue  # not finished, or pruned just now
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def best_of(checkpoints: Sequence[Checkpoint], monitor: str | None, mode: str) -> Checkpoint | None:
    """Of equal scores the later one wins, as in Ray's retention; with no scores that is the latest."""
    sign = 1 if mode == "max" else -1

    def rank(checkpoint: Checkpoint) -> tuple[float, int]:
        score = checkpoint.score(monitor)
        return -math.inf if score is None else sign * score, checkpoint.step

    return max(checkpoints, key=rank, default=None)
