"""Writes one set of weights as one file, or as a folder that needs no run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raywake.checkpoint import save_load
from raywake.checkpoint.assets import fetch_assets, files_in, store_assets
from raywake.checkpoint.manifest import MANIFEST, Checkpoint
from raywake.checkpoint.serialization import encode
from raywake.errors import InputError
from raywake.events import Emit, Message
from raywake.inference.model_files import write_merged_model, write_model_files
from raywake.inference.weights import SavedModel
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import (
    ASSET_MANIFEST,
    ASSETS,
    CHECKPOINTS,
    EXPORT,
    EXPORT_FORMAT,
    EXPORT_VERSION,
    FINAL,
    FROZEN,
    RECORD,
    SNAPSHOTS,
)
from raywake.storage.transfer import Bytes

LACKING_SHOWN = 4


def is_one_file(target: StoragePath) -> bool:
    return target.name.endswith(".safetensors")


def encode_weights(checkpoint: Checkpoint, name: str) -> list[Bytes]:
    """A checkpoint's weights as the chunks of one safetensors file, even if they are stored in shards."""
    return _as_one_file(save_load.load_weights(checkpoint, name))


def _as_one_file(state: dict[str, Any]) -> list[Bytes]:
    """Plain safetensors, so without sparse tensors, and extra state that is not a tensor."""
    return list(encode({key: item for key, item in state.items() if save_load.is_plain(item)}))


def _what_one_file_lacks(saved: SavedModel, state: dict[str, Any]) -> str | None:
    lacking = [key for key, item in state.items() if not save_load.is_plain(item)]
    own = save_load.first_workers_state(saved.checkpoint)
    lacking += own.get("transient_buffers", {})
    lacking += ["the task's state"] if "task" in own else []
    if lacking:
        more = f" and {len(lacking) - LACKING_SHOWN} more" if len(lacking) > LACKING_SHOWN else ""
        problem = f"A .safetensors file cannot hold {', '.join(lacking[:LACKING_SHOWN])}{more}"
        fix = "Load it with strict=False, or export to a folder, which has all of the state"
        return f"{problem}. {fix}."
    return None


def check_target(saved: SavedModel, target: StoragePath) -> None:
    """Refuse a place where an export would overwrite something other than an earlier export."""
    own = saved.checkpoint.folder, *(saved.job.run / name for name in (CHECKPOINTS, SNAPSHOTS, FINAL, FROZEN))
    if any(f"{target}/".startswith(f"{folder}/") for folder in own):
        raise InputError(f"{target} is among the run's own checkpoints. Export to another place.")
    if not is_one_file(target) and target.entries() and (target.has(RECORD) or not target.has(EXPORT)):
        raise InputError(f"{target} is not empty, and is not an earlier export. Choose another path.")


def export_file(saved: SavedModel, state: dict[str, Any], target: StoragePath, emit: Emit) -> None:
    target.parent.write(target.name, *_as_one_file(state))
    if warning := _what_one_file_lacks(saved, state):
        emit(Message(warning, warning=True))


def export_folder(
    saved: SavedModel,
    name: str,
    state: dict[str, Any],
    scores: dict[str, float | None],
    config: dict[str, Any],
    target: StoragePath,
    emit: Emit,
) -> None:
    """Write a checkpoint whose model is `state`, with the task's assets and the redacted `config`."""
    job, components = saved.job, save_load.for_inference(saved.checkpoint)
    with TemporaryDirectory(prefix="raywake-") as staging:
        # All that can be refused comes first, so that an earlier export stays whole.
        assets, others = Path(staging, ASSETS), Path(staging, "others")
        others.mkdir()
        fetch_assets(job.run, assets)
        write_model_files(saved, state, assets, others, emit)
        copied = [*(f"{ASSETS}/{file}" for file in files_in(assets)), *files_in(others)]
        if target.has(EXPORT):
            _clear(target)
        record = {
            "weights": name,
            "run": job.exported_from or job.run.address,
            "directory": job.paths.directory,
        }
        target.write_record(
            EXPORT,
            EXPORT_FORMAT,
            EXPORT_VERSION,
            record | {"config": config, "copied": copied},
        )
        store_assets(target, assets)
        target.upload_tree(others)
    save_load.save(
        target, saved.checkpoint.step, scores, save_load.CheckpointState({"base": state}, components)
    )


def check_merge_target(target: StoragePath) -> None:
    if is_one_file(target):
        raise InputError(f"--merge writes a folder, and {target} names a file. Choose another path.")
    if target.entries():
        raise InputError(f"--merge writes a new folder, and {target} is not empty. Choose another path.")


def export_merged(saved: SavedModel, state: dict[str, Any], target: StoragePath, emit: Emit) -> None:
    """Write only what transformers writes, since other engines read every safetensors file of a folder."""
    with TemporaryDirectory(prefix="raywake-") as staging:
        assets, model = Path(staging, ASSETS), Path(staging, "model")
        model.mkdir()
        fetch_assets(saved.job.run, assets)
        write_merged_model(saved, state, assets, model, emit)
        target.upload_tree(model)


def _clear(earlier: StoragePath) -> None:
    """Remove what an earlier export wrote, and nothing that the user has added."""
    earlier.delete(MANIFEST)  # it is no longer whole
    earlier.delete(ASSET_MANIFEST)
    present = earlier.entries(recursive=True)
    for file in earlier.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION).get("copied", []):
        if file in present and present[file].is_file:
            earlier.delete(file)
