"""Scans a run's checkpoint directory for what is valid, what is damaged, and what is not Raywake's."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from raywake.checkpoint import atomic, retention
from raywake.checkpoint.atomic import REMOVING, SAVING
from raywake.checkpoint.manifest import (
    MANIFEST,
    NO_AVERAGE,
    STATE_TENSORS,
    Checkpoint,
    rank_file,
    read_listed,
    weights_file,
)
from raywake.config import name_template
from raywake.config.averages import POSTHOC_PREFIX
from raywake.config.schema import Config
from raywake.errors import DamageError, InputError
from raywake.events import Message
from raywake.storage.path import Entries, StoragePath
from raywake.storage.run_layout import CHECKPOINTS, FINAL, FROZEN, METRICS, SNAPSHOTS

VERIFIED_BEFORE_PRUNING = 5  # the best so many, and the latest


class Damage(NamedTuple):
    folder: StoragePath
    reason: str
    committed: bool = True  # false if it has no manifest, and so may never have been a checkpoint


class CheckpointScan:
    """The state of a run's checkpoints. Scanning reads manifests and file sizes, and changes nothing.

    Attributes:
        valid: oldest first. Their hashes are checked only by `verify`, and when they are loaded.
        damaged: directories for `quarantine` to move away, each with the reason.
        copies: checkpoints under another name than they were saved with. They are neither used nor pruned.
    """

    def __init__(self, run: StoragePath, config: Config) -> None:
        self._run = run
        self._config = config
        self.valid: list[Checkpoint] = []
        self.damaged: list[Damage] = []
        self.copies: list[StoragePath] = []
        self._frozen_damage: dict[str, str | None] = {}  # many checkpoints share their frozen weights
        self._verified: set[str] = set()  # the paths of checkpoints and of frozen weights
        inspected = (run / CHECKPOINTS).for_each_folder(self._inspect)
        whole = sorted(filter(None, inspected), key=lambda pair: pair[0].step)
        for checkpoint, lost in whole:
            # The latest may lack an EMA file: `require_averages` then says what to do.
            needed = set(lost) & set(config.tracked)
            if needed and checkpoint is not whole[-1][0]:
                reason = f"{checkpoint.path} has lost {weights_file(min(needed))}."
                self.damaged.append(Damage(checkpoint.folder, reason))
            else:
                self.valid.append(checkpoint.without(lost))

    def _inspect(self, folder: StoragePath, entries: Entries) -> tuple[Checkpoint, list[str]] | None:
        """The checkpoint, if its files have their sizes, and the averages whose files are gone."""
        try:
            checkpoint = read_listed(folder, entries)
        except (FileNotFoundError, DamageError) as error:
            self._without_manifest(folder, entries, error)
            return None
        if checkpoint.name != folder.name:
            self.copies.append(folder)
            return None
        lost = lost_averages(checkpoint, entries)
        if reason := _wrong_size(checkpoint.without(lost), entries) or self._inspect_frozen(checkpoint):
            self.damaged.append(Damage(folder, reason))
            return None
        return checkpoint, lost

    def _inspect_frozen(self, checkpoint: Checkpoint) -> str | None:
        key = str(checkpoint.frozen)
        if key not in self._frozen_damage:
            self._frozen_damage[key] = frozen_damage(checkpoint)
        return self._frozen_damage[key]

    def _without_manifest(self, folder: StoragePath, entries: Entries, error: Exception) -> None:
        names = {name.removeprefix(rank_file("", 0)) for name in entries}
        has_our_name = name_template.could_give(self._config.checkpoint.name, folder.name)
        if STATE_TENSORS not in names and not has_our_name:
            return  # it is someone else's
        if isinstance(error, DamageError):
            self.damaged.append(Damage(folder, str(error)))
        elif names & {weights_file("base"), STATE_TENSORS} and not names & {SAVING, REMOVING, MANIFEST}:
            self.damaged.append(Damage(folder, f"{folder / MANIFEST} is missing.", committed=False))

    @property
    def latest(self) -> Checkpoint | None:
        """The newest valid checkpoint. Raises if all are damaged, so the run does not silently restart."""
        if self.valid:
            return self.valid[-1]
        if reasons := dict.fromkeys(item.reason for item in self.damaged if item.committed):
            raise InputError(
                "\n".join([f"{self._run} has no sound checkpoint to resume from.", *reasons])
                + "\nRestore the files, or choose another run.dir to start from the beginning."
            )
        return None

    def mark_corrupt(self, checkpoint: Checkpoint, reason: str) -> None:
        self.valid.remove(checkpoint)
        self.damaged.append(Damage(checkpoint.folder, reason))

    def verify(self, checkpoint: Checkpoint) -> bool:
        """Whether its files match their hashes. If not, the checkpoint is marked corrupt."""
        try:
            for part in checkpoint.parts():
                if part.path not in self._verified:
                    part.verify_own_files()
                    self._verified.add(part.path)
        except DamageError as error:
            self.mark_corrupt(checkpoint, str(error))
            return False
        return True

    def to_prune(self) -> list[Checkpoint]:
        """What retention drops. The best of those that stay, and the latest, are verified first.

        So damaged checkpoints cannot displace all the sound ones, and the time does not grow with `keep`.
        """
        verified: set[str] = set()
        while extra := retention.to_prune(self.valid, self._config):
            most = min(self._config.checkpoint.keep or 0, VERIFIED_BEFORE_PRUNING)
            foremost = [*retention.ranked(self.valid, self._config)[:most], self.valid[-1]]
            kept = next((item for item in foremost if item.name not in verified), None)
            if kept is None:
                break
            if self.verify(kept):
                verified.add(kept.name)
        return extra

    def quarantine(self, emit: Callable[[Message], None]) -> None:
        for folder, reason, _ in self.damaged:
            target = atomic.quarantine(self._run, folder)
            emit(Message(f"{reason} That checkpoint is set aside in {target}.", warning=True))
        self.damaged = []


def _wrong_size(checkpoint: Checkpoint, entries: Entries) -> str | None:
    for name, entry in checkpoint.files.items():
        size = entries[name].size if name in entries else None
        if size is None:
            return checkpoint.missing(name)
        if size != entry["bytes"]:
            return f"{checkpoint.folder / name} has {size} bytes, and should have {entry['bytes']}."
    return None


def frozen_damage(checkpoint: Checkpoint) -> str | None:
    """What shows, without reading them, to be wrong with the frozen weights that a checkpoint needs."""
    try:
        frozen = checkpoint.frozen_weights()
    except DamageError as error:
        return str(error)
    return _wrong_size(frozen, frozen.folder.entries()) if frozen else None


def lost_averages(checkpoint: Checkpoint, present: Mapping[str, object]) -> list[str]:
    return [name for name in checkpoint.weights if name != "base" and checkpoint.lacks(name, present)]


def require_averages(checkpoint: Checkpoint, names: Sequence[str], config: Config) -> None:
    """Refuse to resume from a checkpoint that lacks one of these averages, unless the config restarts it."""
    for name in names:
        if name in checkpoint.weights:
            continue
        problem = f"{NO_AVERAGE} ({weights_file(name)}) in {checkpoint.path}."
        if name.startswith(POSTHOC_PREFIX):
            raise InputError(f"{problem} Post-hoc averages cannot begin in mid-run: set ema.posthoc=false.")
        if config.ema is None or not config.ema.restart_if_missing:
            raise InputError(
                f"{problem} Restore the file, or set ema.restart_if_missing=true to start that average "
                "again from the base weights."
            )


def clear_leftovers(run: StoragePath, config: Config) -> None:
    """Delete what killed saves and prunes have left. Call it only while no save is in flight."""

    def clear(folder: StoragePath, entries: Entries) -> None:
        if MANIFEST in entries and not any(name.startswith(".") for name in entries):
            return  # a whole checkpoint, as nearly all are
        atomic.clear_leftovers(folder)
        if name_template.could_give(config.checkpoint.name, folder.name):
            folder.delete_if_empty()  # the kill came just before its marker, or just after

    for kind in (CHECKPOINTS, SNAPSHOTS, FROZEN):
        (run / kind).for_each_folder(clear)
    if not (run / FINAL).info().is_file:
        clear(run / FINAL, (run / FINAL).entries())
    (run / METRICS).clear_partial_files((run / METRICS).entries())
