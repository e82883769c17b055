"""Checkpoints as their manifests describe them. A directory without a manifest is not a checkpoint."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from raywake.errors import DamageError, InputError, suggest
from raywake.storage.path import Entries, StoragePath, finite_json
from raywake.storage.run_layout import ABANDONED, CHECKPOINTS, EXPORT, FINAL, FROZEN
from raywake.storage.transfer import Bytes, read_chunks

FORMAT, VERSION = "raywake.checkpoint", 4
SELF_CONTAINED = 3  # the version that is written unless a checkpoint needs the run's frozen weights
ALWAYS_SHARDED = 2  # the version: 1 is never sharded, and 3 is sharded if its manifest has "ranks"
MANIFEST = "manifest.json"
STATE = "state.json"
STATE_TENSORS = "state.safetensors"
NO_AVERAGE = "Unable to find the associated EMA weights"
SETTLED_SECONDS = 5  # a file that is newer could change again, and keep its size and its time
FROZEN_DIGITS = 16  # of a hash, which name a folder of frozen weights
FROZEN_NAME = re.compile(f"[0-9a-f]{{{FROZEN_DIGITS}}}")
PLAIN_NAME = re.compile(r"\w[\w.-]*")  # of a file in a checkpoint: never a path that leads out of it


def weights_file(weights: str) -> str:
    """The file of "base", of "ema", or of a further average's name."""
    if weights == "base":
        return "model.safetensors"
    if weights == "ema":
        return "model-EMA.safetensors"
    return f"model-EMA-{weights}.safetensors"


def rank_file(name: str, rank: int) -> str:
    return f"rank-{rank:05d}.{name}"


def describe(chunks: Iterable[Bytes]) -> dict[str, Any]:
    """A file's entry in the manifest."""
    digest = hashlib.sha256()
    size = 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


def step_name(step: int) -> str:
    return f"step-{step:08d}"


@dataclass(frozen=True)
class Checkpoint:
    folder: StoragePath
    step: int
    metrics: Mapping[str, float | None]  # scores of these very weights; None for one that is not finite
    weights: Sequence[str]  # "base", then the averages' names
    files: Mapping[str, Mapping[str, Any]]
    name: str  # of the directory that it was saved in. Under any other name it is someone's copy.
    ranks: int | None = None  # if it is sharded, the number of ranks: each has its own safetensors files
    frozen: Mapping[str, str] | None = None  # the `reference` of the frozen weights that it leaves out

    @classmethod
    def read(cls, folder: StoragePath) -> "Checkpoint":
        record = folder.read_record(MANIFEST, FORMAT, VERSION)
        kinds = {"step": int, "metrics": dict, "weights": list, "files": dict}
        if record["version"] == ALWAYS_SHARDED or "ranks" in record:
            kinds["ranks"] = int
        if "frozen" in record:
            kinds["frozen"] = dict
        for name, kind in kinds.items():
            if not isinstance(record.get(name), kind):
                raise DamageError(f"{folder / MANIFEST} is damaged: it has no valid {name!r}.")
        if not all(PLAIN_NAME.fullmatch(name) and _is_entry(item) for name, item in record["files"].items()):
            raise DamageError(f"{folder / MANIFEST} is damaged: its list of files is not valid.")
        named = all(isinstance(name, str) and PLAIN_NAME.fullmatch(name) for name in record["weights"])
        if not (named and all(isinstance(score, int | float | None) for score in record["metrics"].values())):
            raise DamageError(f"{folder / MANIFEST} is damaged: its weights or its scores are not valid.")
        if "frozen" in record and not FROZEN_NAME.fullmatch(str(record["frozen"].get("name", ""))):
            raise DamageError(f"{folder / MANIFEST} is damaged: it has no valid 'frozen'.")
        saved_as = record.get("name", step_name(record["step"]))
        found = cls(folder, name=saved_as, **{name: record[name] for name in kinds})
        sealed = "name" in record or "sha256" in record  # both are optional, but they come together
        if sealed and record.get("sha256") != found._record()["sha256"]:
            raise DamageError(f"{folder / MANIFEST} does not match its hash: it is damaged.")
        return found

    def commit(self) -> None:
        """Write the manifest, which makes the checkpoint visible."""
        self.folder.write_record(MANIFEST, FORMAT, VERSION if self.frozen else SELF_CONTAINED, self._record())

    def _record(self) -> dict[str, Any]:
        names = ["name", "step", "metrics", "weights", "files"]
        names += [name for name in ("ranks", "frozen") if getattr(self, name)]
        fields = finite_json({name: getattr(self, name) for name in names})
        return fields | {"sha256": hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()}

    @property
    def path(self) -> str:
        return self.folder.address

    @property
    def is_plain(self) -> bool:
        """Whether each set of weights is one file that holds the whole model."""
        return not (self.ranks or self.frozen)

    @property
    def reference(self) -> dict[str, str]:
        """Names these very files, for another manifest."""
        return {"name": self.name, "sha256": self._record()["sha256"]}

    def frozen_weights(self) -> "Checkpoint | None":
        """Those that it leaves out, if any. Raises `DamageError` if the run no longer has them."""
        if not self.frozen:
            return None
        places = [home / FROZEN / str(self.frozen["name"]) for home in (self._run(), self.folder)]
        for folder in places:
            with suppress(FileNotFoundError, NotADirectoryError):
                found = Checkpoint.read(folder)
                if found.reference != self.frozen:
                    raise DamageError(f"{folder} holds other weights than the run had stored there.")
                return found
        raise DamageError(
            f"The run's {FROZEN}/{self.frozen['name']}/ is missing, and has the weights that its checkpoints "
            f"leave out. Restore it, or for a copied checkpoint also copy the run's {FROZEN}/ into it."
        )

    def _run(self) -> StoragePath:
        """The run that the checkpoint lies in, be it in use, damaged or abandoned by a rollback."""
        folder = self.folder
        if folder.is_local and os.path.islink(folder.path):
            folder = replace(folder, path=os.path.realpath(folder.path))
        run = folder.parent.parent
        return run.parent.parent if run.parent.name == ABANDONED and run.name.isdigit() else run

    def parts(self) -> list["Checkpoint"]:
        """The checkpoint, and any frozen weights that it needs."""
        return [self, frozen] if (frozen := self.frozen_weights()) else [self]

    def score(self, monitor: str | None) -> float | None:
        value = self.metrics.get(monitor or "")
        return value if value is not None and math.isfinite(value) else None

    def weights_file(self, weights: str) -> str:
        if weights not in self.weights:
            raise InputError(f"{self.path} has no weights named {weights}. {suggest(weights, self.weights)}")
        return weights_file(weights)

    def stored_as(self, name: str) -> list[str]:
        """The files that store the safetensors file `name`: itself, or one for each rank if sharded."""
        return [rank_file(name, rank) for rank in range(self.ranks)] if self.ranks else [name]

    def lacks(self, weights: str, present: Container[str]) -> str | None:
        """The first file of these weights that is not among those present."""
        return next((name for name in self.stored_as(weights_file(weights)) if name not in present), None)

    def without(self, averages: Sequence[str]) -> "Checkpoint":
        """This checkpoint as if it had been saved without these averages. Nothing changes in storage."""
        gone = {name for average in averages for name in self.stored_as(weights_file(average))}

        def is_gone(metric: str) -> bool:
            return metric.partition("/")[2].partition("/")[0] in averages

        return replace(
            self,
            metrics={name: item for name, item in self.metrics.items() if not is_gone(name)},
            weights=[name for name in self.weights if name not in averages],
            files={name: item for name, item in self.files.items() if name not in gone},
        )

    def verify(self) -> None:
        """Read every file that it needs, and raise `DamageError` unless each has its size and hash."""
        for part in self.parts():
            part.verify_own_files()

    def verify_own_files(self) -> None:
        for name in self.files:
            self.verify_file(name)

    def verify_file(self, name: str) -> None:
        with self._expecting(name):
            self._compare(name, self.folder.consume(name, describe))

    def copy_file(self, name: str, target: StoragePath) -> None:
        """Stream one of the files into another directory. Raises `DamageError` if it was not as listed."""

        def chunks() -> Iterator[bytes]:
            digest, size = hashlib.sha256(), 0
            with self._expecting(name):
                for chunk in self.folder.chunks(name):
                    digest.update(chunk)
                    size += len(chunk)
                    yield chunk
            self._compare(name, {"bytes": size, "sha256": digest.hexdigest()})

        target.write_from(name, chunks, self.files[name]["bytes"])

    @contextmanager
    def verified(self, name: str) -> Iterator[Path]:
        """A local path to one of the files, checked against its size and hash."""
        with self._expecting(name), self.folder.reading(name) as path:
            self._compare(name, describe(read_chunks(path)))
            yield path

    def missing(self, name: str) -> str:
        """The message which says that one of the files is missing."""
        lead = f"{NO_AVERAGE}: " if "model-EMA" in name else ""
        return f"{lead}{self.folder / name} is missing."

    @contextmanager
    def _expecting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, IsADirectoryError):
            raise DamageError(self.missing(name)) from None

    def _compare(self, name: str, found: Mapping[str, Any]) -> None:
        if found != self.files.get(name):
            shared = (
                " The run's checkpoints need it, so restore it." if self.folder.parent.name == FROZEN else ""
            )
            raise DamageError(f"{self.folder / name} does not match its hash: it is damaged.{shared}")


def _is_entry(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("bytes"), int)


def read_listed(folder: StoragePath, entries: Entries) -> Checkpoint:
    """`Checkpoint.read` for a directory that has just been listed.

    A start looks at all of a run's checkpoints several times, so a manifest is read again only if it changed.
    """
    if (info := entries.get(MANIFEST)) is None:
        raise FileNotFoundError(str(folder / MANIFEST))
    known, stamp = _manifests_read(folder.parent.address), (info.size, info.mtime_ns)
    earlier_stamp, checkpoint = known.get(folder.name, (None, None))
    if checkpoint and earlier_stamp == stamp:
        return replace(checkpoint, folder=folder)
    checkpoint = Checkpoint.read(folder)
    if info.mtime_ns and time.time() - info.mtime_ns / 1e9 >= SETTLED_SECONDS:
        known[folder.name] = stamp, checkpoint
    return checkpoint


@lru_cache(maxsize=64)
def _manifests_read(parent: str) -> dict[str, tuple[object, Checkpoint]]:
    return {}


def list_checkpoints(run: StoragePath, kind: str = CHECKPOINTS) -> list[Checkpoint]:
    """A run's checkpoints, or its snapshots, oldest first. Only their manifests are read."""

    def read(folder: StoragePath, entries: Entries) -> Checkpoint | None:
        # It may be unfinished, or pruned just now. Reporting damage is left to `CheckpointScan`.
        with suppress(FileNotFoundError, DamageError):
            checkpoint = read_listed(folder, entries)
            if checkpoint.name == folder.name:
                return checkpoint
        return None

    return sorted(filter(None, (run / kind).for_each_folder(read)), key=lambda checkpoint: checkpoint.step)


def read_final(run: StoragePath) -> Checkpoint | None:
    """The run's final model. None if that directory is missing, is damaged, or holds a copy or an export."""
    with suppress(FileNotFoundError, NotADirectoryError, DamageError):
        final = Checkpoint.read(run / FINAL)
        if final.name == FINAL and not (run / FINAL).has(EXPORT):
            return final
    return None
