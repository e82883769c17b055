"""What a new run starts from: another run's checkpoint, or a file of weights."""

import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from raywake.checkpoint import save_load
from raywake.checkpoint.manifest import Checkpoint
from raywake.errors import InputError
from raywake.storage.path import StoragePath

INDEX = ".index.json"  # ends the name of the file that lists the shards of a Hugging Face model
_WRAPPED_IN = "state_dict", "model_state_dict", "model"  # where training scripts keep the weights


@dataclass(frozen=True)
class InitSource:
    source: Checkpoint | StoragePath  # the latter is one file of weights, or an index of several
    weights: str = "base"  # which of a checkpoint's weights: "base", or an average's name

    def __str__(self) -> str:
        if isinstance(self.source, Checkpoint):
            name = self.source.weights_file(self.weights)
            return str(self.source.folder / (f"rank-*.{name}" if self.source.ranks else name))
        return str(self.source)

    def is_checkpoint_in(self, run: StoragePath) -> bool:
        def resolved(path: StoragePath) -> str:
            return f"{os.path.realpath(path.path) if path.is_local else path}/"

        return isinstance(self.source, Checkpoint) and resolved(self.source.folder).startswith(resolved(run))

    def read_weights(self) -> dict[str, Any]:
        if isinstance(self.source, Checkpoint):
            return save_load.load_weights(self.source, self.weights, lazy=True)
        parts = (InitSource(file)._read() for file in weight_files(self.source))
        return {key: item for part in parts for key, item in part.items()}

    def _read(self) -> dict[str, Any]:
        assert isinstance(self.source, StoragePath)
        with self.source.parent.reading(self.source.name) as path:
            state = self._read_file(path)
        if isinstance(state, Mapping):
            state = next((state[key] for key in _WRAPPED_IN if isinstance(state.get(key), Mapping)), state)
        if not (isinstance(state, Mapping) and any(isinstance(item, Tensor) for item in state.values())):
            raise InputError(f"init.weights: {self} holds no state_dict. Save model.state_dict() to it.")
        return {str(key): item for key, item in state.items()}

    def _read_file(self, path: Path) -> Any:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        try:
            if is_safetensors:
                return load_file(path)
            with warnings.catch_warnings(action="ignore"):
                return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # on other bytes, torch's reader raises nearly anything
            kind = re.search(r"GLOBAL (\S+)", str(error))
            if kind and isinstance(error, pickle.UnpicklingError):
                raise InputError(
                    f"init.weights: {self} holds a pickled {kind[1]}, and loading that could run any code. "
                    "Save only model.state_dict(), best as safetensors."
                ) from None
            raise InputError(
                f"init.weights: {self} is damaged, or is neither a safetensors nor a torch weights file."
            ) from None


def weight_files(file: StoragePath) -> list[StoragePath]:
    """The file itself, or the shards that it lists if it is an index."""
    if not file.name.endswith(INDEX):
        return [file]
    folder, index = file.parent, file.parent.read_json(file.name)
    by_key = index.get("weight_map") if isinstance(index, dict) else None
    if not (by_key and isinstance(by_key, dict) and all(isinstance(name, str) for name in by_key.values())):
        raise InputError(f"init.weights: {file} has no weight_map that gives each key's file. Restore it.")
    names, present = sorted(set(by_key.values())), folder.entries()
    for name in names:
        if name not in present or not present[name].is_file:
            raise InputError(f"init.weights: {file} lists {name}, which is not in that folder. Download it.")
    return [folder / name for name in names]
