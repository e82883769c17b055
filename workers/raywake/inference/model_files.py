"""The files of an exported folder that are for other libraries: a model's config, and `save_model`'s."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open

from raywake.checkpoint.huggingface import weight_names
from raywake.checkpoint.manifest import MANIFEST, STATE, STATE_TENSORS, weights_file
from raywake.devices import select_device
from raywake.errors import InputError, RaywakeError
from raywake.events import Emit, Message
from raywake.inference.weights import SavedModel
from raywake.job import overrides
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ASSET_MANIFEST, ASSETS, EXPORT, RECORD
from raywake.tracebacks import task_errors

if TYPE_CHECKING:
    from raywake.inference.loaded_model import LoadedModel

WEIGHTS = weights_file("base")
LIBRARY_WEIGHTS = "pretrained.safetensors"  # where `save_model` has written other weights under our name
_RESERVED = ASSET_MANIFEST, ASSETS, EXPORT, MANIFEST, RECORD, STATE, STATE_TENSORS


def write_model_files(
    saved: SavedModel, state: dict[str, Any], assets: Path, directory: Path, emit: Emit
) -> None:
    """Fill the empty `directory`. `assets` holds the task's, and `state` is what `WEIGHTS` will hold."""
    _save_model(saved, state, directory, emit)
    if taken := [name for name in _RESERVED if (directory / name).exists()]:
        raise InputError(
            f"The task's save_model() wrote {taken[0]}, a name that the export needs. Choose another one."
        )
    written = {path.name for path in directory.iterdir()}
    is_described = not written.isdisjoint([weight_names.CONFIG, weight_names.ADAPTER_CONFIG])
    companions = weight_names.companions(saved.job.run, assets, is_described)
    config = weight_names.CONFIG
    if written.isdisjoint([config, WEIGHTS]) and config in companions and _misleads(saved, state):
        del companions[config]
        if not is_described:
            text = f"The export has no {config}, since transformers cannot read the keys of {WEIGHTS}."
            emit(Message(text, warning=True))
    _add_missing(companions, directory)
    _make_way(state, directory)


def write_merged_model(
    saved: SavedModel, state: dict[str, Any], assets: Path, directory: Path, emit: Emit
) -> None:
    """Fill the empty `directory` with a plain model and its tokenizer."""
    from raywake.checkpoint.huggingface.pretrained import save_merged  # late: most exports build no model

    with _built(saved, state, emit) as loaded:
        save_merged(loaded.model, directory, partial(loaded.task.context.note, warning=True))
    _add_missing(weight_names.companions(saved.job.run, assets, is_described=True), directory)


def _add_missing(files: Mapping[str, StoragePath], directory: Path) -> None:
    for name, source in files.items():
        if not (directory / name).exists():
            source.parent.download(source.name, directory / name)


def _misleads(saved: SavedModel, state: Mapping[str, Any]) -> bool:
    """Whether `from_pretrained`, given a config and our file, would leave wrapped layers random."""
    return weight_names.needs_model(saved.job.run, state) and any(map(weight_names.is_wrapped_key, state))


def _save_model(saved: SavedModel, state: dict[str, Any], directory: Path, emit: Emit) -> None:
    """Calls the hook where it can add something. Only a task's own hook must succeed."""
    job = saved.job
    try:
        with task_errors("while starting"), redirect_stdout(sys.stderr):
            has_own_hook = overrides(job.task_class(), "save_model")
    except RaywakeError as error:
        emit(Message(f"The export lacks what the task's save_model() may add. {error}", warning=True))
        return
    if not (has_own_hook or weight_names.needs_model(job.run, state)):
        return
    try:
        _call_hook(saved, state, directory, emit)
    except RaywakeError as error:
        if has_own_hook:
            raise
        shutil.rmtree(directory)
        directory.mkdir()
        emit(
            Message(
                f"The model could not be saved for from_pretrained; a save_model() can do that. {error}",
                warning=True,
            )
        )


def _call_hook(saved: SavedModel, state: dict[str, Any], directory: Path, emit: Emit) -> None:
    with _built(saved, state, emit) as loaded, torch.no_grad():
        loaded.task.save_model(loaded.model, directory)


@contextmanager
def _built(saved: SavedModel, state: dict[str, Any], emit: Emit) -> Iterator["LoadedModel"]:
    """The task and its model, with these weights, on the CPU and in eval mode."""
    from raywake.inference.loaded_model import loaded_model  # late: most exports build no model

    with (
        task_errors("during the export"),
        redirect_stdout(sys.stderr),
        loaded_model(saved, emit, select_device(use_gpu=False)) as loaded,
    ):
        loaded.load(state)
        loaded.model.eval()
        yield loaded


def _make_way(state: Mapping[str, Any], directory: Path) -> None:
    """`WEIGHTS` keeps the model's own keys. Where the library needs others, its config names their file."""
    theirs, index = directory / WEIGHTS, directory / f"{WEIGHTS}.index.json"
    config = _transformers_config(directory)
    if theirs.exists() and _is_same(theirs, state):
        theirs.unlink()
    elif theirs.exists() and config is None:
        raise InputError(
            f"The task's save_model() wrote other weights as {WEIGHTS}, which is the export's own file. "
            "Write them under another name, or in a subfolder."
        )
    elif config is not None and (theirs.exists() or index.exists()):
        named = theirs.rename(directory / LIBRARY_WEIGHTS) if theirs.exists() else index
        config[weight_names.WEIGHTS_KEY] = named.name
        (directory / weight_names.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _transformers_config(directory: Path) -> dict[str, Any] | None:
    try:
        config = json.loads((directory / weight_names.CONFIG).read_bytes())
    except (OSError, ValueError):
        return None
    return config if isinstance(config, dict) and "transformers_version" in config else None


def _is_same(path: Path, state: Mapping[str, Any]) -> bool:
    """Whether the file holds `state`. It may have a tied weight under just one of its names."""

    def equal(a: Any, b: Any) -> bool:
        comparable = isinstance(a, torch.Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape)
        return comparable and torch.equal(a, b)

    try:
        with safe_open(path, "pt") as file:
            keys = set(file.keys())
            if not all(equal(state.get(key), file.get_tensor(key)) for key in keys):
                return False
    except SafetensorError:
        return False
    rest = (item for key, item in state.items() if key not in keys and isinstance(item, torch.Tensor))
    return all(any(equal(item, state[key]) for key in keys) for item in rest)
