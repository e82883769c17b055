"""Writes one set of weights as one file, or as a folder that needs no run."""

from typing import Any

from torch import Tensor

from raywake.checkpoint import files, hub
from raywake.checkpoint.manifest import MANIFEST
from raywake.checkpoint.tensors import encode
from raywake.errors import InputError
from raywake.layout import ASSETS, CHECKPOINTS, EXPORT, FINAL, RECORD, SNAPSHOTS
from raywake.storage import Bytes, Folder
from raywake_service.concealment import stored
from raywake_service.saved import EXPORT_FORMAT, EXPORT_VERSION, Choice, Saved


def is_one_file(target: Folder) -> bool:
    return target.name.endswith(".safetensors")


def as_one_file(state: dict[str, Any]) -> list[Bytes]:
    """Plain safetensors, so without any extra state that is not a tensor."""
    return list(encode({key: item for key, item in state.items() if isinstance(item, Tensor)}))


def export(saved: Saved, choice: Choice, output: str, bn_batches: int | None) -> Folder:
    target = Folder.at(output)
    one_file = is_one_file(target)
    own = saved.checkpoint.folder, *(saved.job.run / name for name in (CHECKPOINTS, SNAPSHOTS, FINAL))
    if any(f"{target}/".startswith(f"{folder}/") for folder in own):
        raise InputError(f"{target} is among the run's own checkpoints. Export to another place.")
    if not one_file and target.entries() and (target.has(RECORD) or not target.has(EXPORT)):
        raise InputError(f"{target} is not empty, and is not an earlier export. Choose another path.")

    state = saved.state(choice)
    if bn_batches:
        from raywake_service.inference import with_new_statistics  # late: it imports Ray

        state = with_new_statistics(saved, state, bn_batches)
    if one_file:
        target.parent.write(target.name, *as_one_file(state))
    else:
        known = {} if bn_batches else saved.checkpoint.metrics
        scores = {name: value for name, value in known.items() if name.split("/")[1] == choice.name}
        _export_folder(saved, choice.name, state, scores, target)
    return target


def _export_folder(
    saved: Saved, name: str, state: dict[str, Any], scores: dict[str, float | None], target: Folder
) -> None:
    """A checkpoint whose model is the chosen weights, with the task's assets and the config."""
    job = saved.job
    assets = [file for file, info in (job.run / ASSETS).entries(recursive=True).items() if info.is_file]
    copies = {f"{ASSETS}/{file}": job.run / ASSETS / file for file in assets} | hub.companions(job.run)
    if target.has(EXPORT):
        target.delete(MANIFEST)  # the earlier export is no longer whole
        present = target.entries(recursive=True)
        for file in target.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION).get("copied", []):
            if file in present and present[file].is_file:
                target.delete(file)
    record = {"weights": name, "run": job.exported_from or str(job.run), "directory": job.paths.directory}
    config = stored(job.config)
    target.write_record(
        EXPORT, EXPORT_FORMAT, EXPORT_VERSION, record | {"config": config, "copied": [*copies]}
    )
    for file, source in copies.items():
        with source.parent.reading(source.name) as path:
            target.upload(path, file)
    files.save(target, saved.checkpoint.step, scores, files.Contents({"base": state}, {}))
