"""Writes a checkpoint's weights as one file, or as a folder that needs no run."""

from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.checkpoint.manifest import Checkpoint
from raywake.errors import InputError
from raywake.layout import ASSETS, CHECKPOINTS, RECORD
from raywake.storage import Folder
from raywake_service.runs import Run

FORMAT, VERSION = "raywake.export", 1
EXPORT = "export.json"


def export(run: Run, output: str, weights: str | None, which: str) -> tuple[Folder, str, Checkpoint]:
    """Returns where it went, the weights' name and the checkpoint."""
    checkpoint, target = run.checkpoint(which), Folder.at(output)
    weights = weights or ("ema" if "ema" in checkpoint.weights else "base")
    file = checkpoint.weights_file(weights)
    if f"{target}/".startswith(f"{run._folder / CHECKPOINTS}/"):
        raise InputError(f"{target} is among the run's own checkpoints. Export to another place.")
    if target.name.endswith(".safetensors"):
        with checkpoint.verified(file) as path:
            target.parent.upload(path, target.name)
    else:
        _export_folder(run, checkpoint, weights, target)
    return target, weights, checkpoint


def _export_folder(run: Run, checkpoint: Checkpoint, weights: str, target: Folder) -> None:
    """A checkpoint whose model is the chosen weights, with the task's assets and the config."""
    from raywake.checkpoint import files  # late: one file can be exported without torch

    if target.entries() and (target.has(RECORD) or not target.has(EXPORT)):
        raise InputError(f"{target} is not empty, and is not an earlier export. Choose another path.")
    contents = files.Contents({"base": files.load_weights(checkpoint, weights)}, {})
    record = {
        "weights": weights,
        "run": run.path,
        "directory": run._record.directory,
        "config": run._record.config,
    }
    with TemporaryDirectory(prefix="raywake-") as assets:
        (run._folder / ASSETS).download_tree(Path(assets))
        target.write_record(EXPORT, FORMAT, VERSION, record)
        target.delete(ASSETS)
        (target / ASSETS).upload_tree(Path(assets))
    scores = {name: value for name, value in checkpoint.metrics.items() if name.split("/")[1] == weights}
    files.save(target, checkpoint.step, scores, contents)
