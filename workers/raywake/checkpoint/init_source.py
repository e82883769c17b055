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

_WRAPPED_IN = "state_dict", "model_state_dict", "model"  # where training scripts keep the weights


@dataclass(frozen=True)
class InitSource:
    source: Checkpoint | StoragePath  # the latter is one file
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
