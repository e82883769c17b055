"""What the driver does to a run's checkpoints as a whole, while no worker is saving."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from raywake import ray_internals
from raywake.checkpoint import atomic
from raywake.checkpoint.assets import remove_assets
from raywake.checkpoint.manifest import FROZEN_NAME, Checkpoint, list_checkpoints, read_final, weights_file
from raywake.checkpoint.retention import ranked
from raywake.checkpoint.scan import CheckpointScan, clear_leftovers, lost_averages
from raywake.config.schema import Config
from raywake.errors import DamageError, InputError
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import (
    ASSET_MANIFEST,
    ASSETS,
    CHECKPOINTS,
    DAMAGED,
    FROZEN,
    IMAGES,
    LOGS,
    METRICS,
    MODEL_CONFIG,
    PREDICTIONS,
    SNAPSHOTS,
    TENSORBOARD,
    WORK,
)

_CHECKPOINT_FILE = re.compile(
    r"(rank-\d+\.)?(model(-EMA(-.+)?)?|state)\.safetensors|state\.json|manifest\.json"
)


def reserved_names_in(folder: StoragePath) -> list[str]:
    """The entries of a folder that a run there would write to, or delete."""
    names = CHECKPOINTS, SNAPSHOTS, METRICS, ASSETS, ASSET_MANIFEST, WORK, PREDICTIONS, MODEL_CONFIG
    return list(filter(folder.has, [*names, ray_internals.SNAPSHOT]))


def best(checkpoints: Sequence[Checkpoint], config: Config) -> Checkpoint:
    return ranked(checkpoints, config)[0]


def remove_leftovers(run: StoragePath, config: Config) -> None:
    """Delete what killed writes, saves and prunes have left in the run."""
    clear_leftovers(run, config)
    for folder in (run, run / LOGS, run / TENSORBOARD, run / IMAGES):
        if not folder.info().is_file:
            folder.clear_partial_files(folder.entries())


def prune(run: StoragePath, config: Config, emit: Callable[[Message], None]) -> list[int]:
    """Apply `checkpoint.keep` while Ray is not running. Returns the steps that were removed."""
    clear_leftovers(run, config)
    scan = CheckpointScan(run, config)
    removed = scan.to_prune()
    for checkpoint in removed:
        atomic.remove(checkpoint)
    scan.quarantine(emit)
    left = {item.name for item in scan.valid} - {item.name for item in removed}
    ray_internals.drop_missing_checkpoints(run, {f"{CHECKPOINTS}/{name}" for name in left}.__contains__)
    return sorted(checkpoint.step for checkpoint in removed)


def remove_pruned(folder: StoragePath) -> None:
    """Delete a checkpoint that retention has dropped.

    A checkpoint whose EMA file is gone has no valid score either. It stays, for a scan to quarantine.
    """
    try:
        checkpoint = Checkpoint.read(folder)
    except FileNotFoundError:
        return
    if not lost_averages(checkpoint, folder.entries()):
        atomic.remove(checkpoint)


def problems(run: StoragePath, config: Config) -> Iterator[str]:
    """The damage that shows without reading any weights."""
    scan = CheckpointScan(run, config)
    for damage in scan.damaged:
        yield f"{damage.reason} A resume passes over that checkpoint."
    if scan.valid:
        latest = scan.valid[-1]
        yield from (
            latest.missing(weights_file(name)) for name in config.tracked if name not in latest.weights
        )


def remove_all(run: StoragePath, config: Config) -> None:
    """Delete the run's checkpoints, snapshots, final model and assets.

    Renamed copies stay, with the frozen weights that they need.
    """
    clear_leftovers(run, config)
    if final := read_final(run):
        atomic.remove(final)
    for checkpoint in [*list_checkpoints(run), *list_checkpoints(run, SNAPSHOTS)]:
        atomic.remove(checkpoint)
    damaged = [damage.folder for damage in CheckpointScan(run, config).damaged]
    for folder in [*damaged, *(run / DAMAGED).folders()]:
        _remove_damaged(folder)
    _remove_unused_frozen(run)
    for name in (CHECKPOINTS, SNAPSHOTS, DAMAGED, FROZEN):
        (run / name).delete_if_empty()
    ray_internals.forget_checkpoints(run)
    if run.has(ASSET_MANIFEST):
        remove_assets(run)


def _remove_unused_frozen(run: StoragePath) -> None:
    needed = set()
    for folder in (*(run / CHECKPOINTS).folders(), *run.folders()):
        with suppress(FileNotFoundError, InputError):
            needed.add((Checkpoint.read(folder).frozen or {}).get("name"))
    for folder in (run / FROZEN).folders():
        if FROZEN_NAME.fullmatch(folder.name) and folder.name not in needed:
            _remove_damaged(folder)


def _remove_damaged(folder: StoragePath) -> None:
    try:
        atomic.remove(Checkpoint.read(folder))
    except (FileNotFoundError, DamageError):  # without a manifest, the names tell which files are ours
        for name in filter(_CHECKPOINT_FILE.fullmatch, folder.entries()):
            folder.delete(name)
        folder.delete_if_empty()
