"""Saves and loads the files of a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from raywake.checkpoint import directories
from raywake.checkpoint.manifest import STATE, STATE_TENSORS, Checkpoint, describe, weights_file
from raywake.checkpoint.tensors import check_storable, encode, pack, unpack
from raywake.errors import InputError
from raywake.modules import wrapped_state
from raywake.storage import Bytes, Folder


@dataclass
class Contents:
    weights: dict[str, dict[str, Any]]  # "base" and each average, as a state_dict of the user's model
    components: dict[str, Any]  # the state of everything else, by name


@dataclass
class Draft:
    """Contents sorted into files. Only the tensors are still the live ones."""

    weights: list[str]
    tensors: dict[str, dict[str, Tensor]]  # by file
    tree: str  # all the rest, as JSON

    @classmethod
    def of(cls, contents: Contents) -> "Draft":
        tensors: dict[str, dict[str, Tensor]] = {}
        extras = {}  # what a module's get_extra_state gives need not be a tensor
        for name, state in contents.weights.items():
            tensors[weights_file(name)] = {
                key: item for key, item in state.items() if isinstance(item, Tensor)
            }
            extras[name] = {key: item for key, item in state.items() if not isinstance(item, Tensor)}
        tree = pack(
            {"components": contents.components, "extras": extras}, tensors.setdefault(STATE_TENSORS, {})
        )
        for group in tensors.values():
            for key, tensor in group.items():
                check_storable(key, tensor)
        return cls(list(contents.weights), tensors, json.dumps(tree))

    def write(self, folder: Folder, step: int, metrics: Mapping[str, float | None]) -> Checkpoint:
        """Every file and then the manifest, so that a killed save leaves no checkpoint."""
        files, names = {}, [*self.tensors, STATE]
        with directories.saving(folder, names):
            for name in names:
                chunks: list[Bytes] = [self.tree.encode()] if name == STATE else encode(self.tensors[name])
                folder.write(name, *chunks)
                files[name] = describe(chunks)
            checkpoint = Checkpoint(folder, step, dict(metrics), self.weights, files, folder.name)
            checkpoint.commit()
        return checkpoint


def save(folder: Folder, step: int, metrics: Mapping[str, float | None], contents: Contents) -> Checkpoint:
    return Draft.of(contents).write(folder, step, metrics)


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


def describe_components(checkpoint: Checkpoint) -> dict[str, Any]:
    """The components as `pack` left them, without reading any tensor."""
    return _read_tree(checkpoint)["components"]


def load(checkpoint: Checkpoint) -> Contents:
    components = unpack(_read_tree(checkpoint)["components"], _read_tensors(checkpoint, STATE_TENSORS))
    return Contents({name: load_weights(checkpoint, name) for name in checkpoint.weights}, components)


def put_weights(model: nn.Module, state: Mapping[str, Any], source: str) -> None:
    """Load plainly keyed weights strictly, into a model whose parts may be compiled."""
    try:
        model.load_state_dict(wrapped_state(model, state))
    except RuntimeError as error:
        raise InputError(f"The weights in {source} do not fit the task's model. {error}") from None
