"""State as safetensors and JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from raywake.errors import RaywakeError


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Tied weights are written under each of their names, so the file loads strictly."""
    apart, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    # safetensors makes a file that only its owner can read; a run is for whoever the umask allows.
    path.touch()
    mode = path.stat().st_mode
    save_file(apart, path, metadata={"format": "pt"})
    path.chmod(mode)


def pack(value: Any, tensors: dict[str, Tensor], where: str = "") -> Any:
    """`value` as JSON, with each tensor moved into `tensors`. Types that JSON lacks get a `$` tag."""
    if isinstance(value, Tensor):
        tensors[key := f"{len(tensors)}{where}"] = value
        return {"$tensor": key}
    if isinstance(value, np.ndarray):
        return {"$array": pack(torch.from_numpy(value.copy()), tensors, where)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [pack(item, tensors, f"{where}/{index}") for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        packed = {key: pack(item, tensors, f"{where}/{key}") for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in packed):
            return packed
        return {"$dict": [[pack(key, tensors, where), item] for key, item in packed.items()]}
    raise RaywakeError(
        f"Cannot save the {type(value).__name__} at {where}: checkpoints hold no pickles. "
        "Use tensors, numbers, strings, lists and dicts."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"$tensor": key}:
            return tensors[key]
        case {"$array": tensor}:
            return unpack(tensor, tensors).numpy()
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(unpack(items, tensors))
        case {"$dict": pairs}:
            return dict(unpack(pairs, tensors))
        case dict():
            return {key: unpack(item, tensors) for key, item in value.items()}
        case list():
            return [unpack(item, tensors) for item in value]
    return value
