"""Saves and loads the files of a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from raywake.checkpoint.manifest import Checkpoint, describe_file, weights_file
from raywake.checkpoint.tensors import pack, unpack, write_tensors
from raywake.errors import InputError
from raywake.modules import wrapped_state
from raywake.storage import Folder

STATE, STATE_TENSORS = "state.json", "state.safetensors"


@dataclass
class Contents:
    weights: dict[str, dict[str, Any]]  # "base" and each average, as a state_dict of the user's model
    components: dict[str, Any]  # the state of everything else, by name


def save(folder: Folder, step: int, metrics: Mapping[str, float | None], contents: Contents) -> Checkpoint:
    """Write every file and then the manifest, so that a killed save leaves no checkpoint."""
    groups: dict[str, dict[str, Tensor]] = {STATE_TENSORS: {}}
    extras = {}  # what a module's get_extra_state gives need not be a tensor
    for name, state in contents.weights.items():
        groups[weights_file(name)] = {key: item for key, item in state.items() if isinstance(item, Tensor)}
        extras[name] = {key: item for key, item in state.items() if not isinstance(item, Tensor)}
    tree = pack({"components": contents.components, "extras": extras}, groups[STATE_TENSORS])
    files = {}
    for name in [*groups, STATE]:
        with folder.writing(name) as path:
            if name == STATE:
                path.write_text(json.dumps(tree))
            else:
                write_tensors(groups[name], path)
            files[name] = describe_file(path)
    checkpoint = Checkpoint(folder, step, dict(metrics), list(contents.weights), files)
    checkpoint.commit()
    return checkpoint


def _read_tensors(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    with checkpoint.verified(name) as path:
        return load_file(path)


def _read_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    with checkpoint.verified(STATE) as path:
        return json.loads(path.read_text())


def load_weights(checkpoint: Checkpoint, weights: str) -> dict[str, Any]:
    state = _read_tensors(checkpoint, checkpoint.weights_file(weights))
    if extras := _read_tree(checkpoint)["extras"][weights]:
        state |= unpack(extras, _read_tensors(checkpoint, STATE_TENSORS))
    return state


def load_component(checkpoint: Checkpoint, name: str) -> Any:
    """One that holds no tensors."""
    return unpack(_read_tree(checkpoint)["components"][name], {})


def load(checkpoint: Checkpoint) -> Contents:
    components = unpack(_read_tree(checkpoint)["components"], _read_tensors(checkpoint, STATE_TENSORS))
    return Contents({name: load_weights(checkpoint, name) for name in checkpoint.weights}, components)


def put_weights(model: nn.Module, state: Mapping[str, Any], source: str) -> None:
    """Load plainly keyed weights strictly, into a model whose parts may be compiled."""
    try:
        model.load_state_dict(wrapped_state(model, state))
    except RuntimeError as error:
        raise InputError(f"The weights in {source} do not fit the task's model. {error}") from None
