"""Writes one set of weights as one file, or as a folder that needs no run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from raywake.checkpoint import files
from raywake.checkpoint.manifest import MANIFEST
from raywake.checkpoint.tensors import write_tensors
from raywake.errors import InputError
from raywake.layout import ASSETS, CHECKPOINTS, EXPORT, RECORD, SNAPSHOTS
from raywake.storage import Folder
from raywake_service.saved import EXPORT_FORMAT, EXPORT_VERSION, Choice, Saved


def is_one_file(target: Folder) -> bool:
    return target.name.endswith(".safetensors")


def export(saved: Saved, choice: Choice, output: str, bn_batches: int | None) -> Folder:
    target = Folder.at(output)
    one_file = is_one_file(target)
    own = saved.checkpoint.folder, saved.job.run / CHECKPOINTS, saved.job.run / SNAPSHOTS
    if any(f"{target}/".startswith(f"{folder}/") for folder in own):
        raise InputError(f"{target} is among the run's own checkpoints. Export to another place.")
    if not one_file and target.entries() and (target.has(RECORD) or not target.has(EXPORT)):
        raise InputError(f"{target} is not empty, and is not an earlier export. Choose another path.")

    state = saved.state(choice)
    if bn_batches:
        from raywake_service.inference import with_new_statistics  # late: it imports Ray

        state = with_new_statistics(saved, state, bn_batches)
    if one_file:
        with target.parent.writing(target.name) as path:
            write_tensors({key: item for key, item in state.items() if isinstance(item, Tensor)}, path)
    else:
        stored = {} if bn_batches else saved.checkpoint.metrics
        scores = {name: value for name, value in stored.items() if name.split("/")[1] == choice.name}
        _export_folder(saved, choice.name, state, scores, target)
    return target


def _export_folder(
    saved: Saved, name: str, state: dict[str, Any], scores: dict[str, float | None], target: Folder
) -> None:
    """A checkpoint whose model is the chosen weights, with the task's assets and the config."""
    job = saved.job
    record = {"weights": name, "run": job.origin or str(job.run), "directory": job.paths.directory}
    with TemporaryDirectory(prefix="raywake-") as assets:
        (job.run / ASSETS).download_tree(Path(assets))
        config = job.config.model_dump(mode="json")
        target.write_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION, {**record, "config": config})
        target.delete(MANIFEST)  # an earlier export is no longer whole
        target.delete(ASSETS)
        (target / ASSETS).upload_tree(Path(assets))
    files.save(target, saved.checkpoint.step, scores, files.Contents({"base": state}, {}))
