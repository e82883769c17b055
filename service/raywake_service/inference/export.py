"""Writes one set of weights as one file, or as a folder that needs no run."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raywake.checkpoint import save_load
from raywake.checkpoint.assets import fetch_assets, files_in, store_assets
from raywake.checkpoint.manifest import MANIFEST
from raywake.checkpoint.serialization import encode
from raywake.errors import InputError
from raywake.storage.path import Bytes, StoragePath
from raywake.storage.run_layout import ASSET_MANIFEST, ASSETS, CHECKPOINTS, EXPORT, FINAL, RECORD, SNAPSHOTS
from raywake_service.config.redaction import redacted_config
from raywake_service.inference.model_files import write_model_files
from raywake_service.runs.weights import EXPORT_FORMAT, EXPORT_VERSION, SavedModel, WeightsSpec

LACKING_SHOWN = 4


def is_one_file(target: StoragePath) -> bool:
    return target.name.endswith(".safetensors")


def as_one_file(state: dict[str, Any]) -> list[Bytes]:
    """Plain safetensors, so without sparse tensors, and extra state that is not a tensor."""
    return list(encode({key: item for key, item in state.items() if save_load.is_plain(item)}))


def _warn_of_what_one_file_lacks(saved: SavedModel, state: dict[str, Any]) -> None:
    lacking = [key for key, item in state.items() if not save_load.is_plain(item)]
    own = save_load.first_workers_state(saved.checkpoint)
    lacking += own.get("transient_buffers", {})
    lacking += ["the task's state"] if "task" in own else []
    if lacking:
        more = f" and {len(lacking) - LACKING_SHOWN} more" if len(lacking) > LACKING_SHOWN else ""
        problem = f"A .safetensors file cannot hold {', '.join(lacking[:LACKING_SHOWN])}{more}"
        fix = "Load it with strict=False, or export to a folder, which has all of the state"
        print(f"Warning: {problem}. {fix}.", file=sys.stderr)


def export(saved: SavedModel, choice: WeightsSpec, output: str, bn_batches: int | None) -> StoragePath:
    target = StoragePath.at(output)
    one_file = is_one_file(target)
    own = saved.checkpoint.folder, *(saved.job.run / name for name in (CHECKPOINTS, SNAPSHOTS, FINAL))
    if any(f"{target}/".startswith(f"{folder}/") for folder in own):
        raise InputError(f"{target} is among the run's own checkpoints. Export to another place.")
    if not one_file and target.entries() and (target.has(RECORD) or not target.has(EXPORT)):
        raise InputError(f"{target} is not empty, and is not an earlier export. Choose another path.")

    state = saved.state(choice)
    if bn_batches:
        from raywake_service.inference.evaluate import with_new_statistics  # late: it imports Ray

        state = with_new_statistics(saved, state, bn_batches)
    if one_file:
        target.parent.write(target.name, *as_one_file(state))
        _warn_of_what_one_file_lacks(saved, state)
    else:
        known = {} if bn_batches else saved.checkpoint.metrics
        scores = {name: value for name, value in known.items() if name.split("/")[1] == choice.name}
        _export_folder(saved, choice.name, state, scores, target)
    return target


def _export_folder(
    saved: SavedModel, name: str, state: dict[str, Any], scores: dict[str, float | None], target: StoragePath
) -> None:
    """A checkpoint whose model is the chosen weights, with the task's assets and the config."""
    job, components = saved.job, save_load.for_inference(saved.checkpoint)
    with TemporaryDirectory(prefix="raywake-") as staging:
        # All that can be refused comes first, so that an earlier export stays whole.
        assets, others = Path(staging, ASSETS), Path(staging, "others")
        others.mkdir()
        fetch_assets(job.run, assets)
        write_model_files(saved, state, assets, others)
        copied = [*(f"{ASSETS}/{file}" for file in files_in(assets)), *files_in(others)]
        if target.has(EXPORT):
            _clear(target)
        record = {"weights": name, "run": job.exported_from or str(job.run), "directory": job.paths.directory}
        target.write_record(
            EXPORT,
            EXPORT_FORMAT,
            EXPORT_VERSION,
            record | {"config": redacted_config(job.config), "copied": copied},
        )
        store_assets(target, assets)
        target.upload_tree(others)
    save_load.save(
        target, saved.checkpoint.step, scores, save_load.CheckpointState({"base": state}, components)
    )


def _clear(earlier: StoragePath) -> None:
    """Remove what an earlier export wrote, and nothing that the user has added."""
    earlier.delete(MANIFEST)  # it is no longer whole
    earlier.delete(ASSET_MANIFEST)
    present = earlier.entries(recursive=True)
    for file in earlier.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION).get("copied", []):
        if file in present and present[file].is_file:
            earlier.delete(file)
