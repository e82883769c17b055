"""State as safetensors and JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raywake.checkpoint.slices import Scattered, Slice, Stored
from raywake.errors import RaywakeError
from raywake.storage import Bytes

_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.complex64: "C64"},
    **{torch.float8_e5m2: "F8_E5M2", torch.float8_e5m2fnuz: "F8_E5M2FNUZ"},
}


def check_storable(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.dtype not in _TYPES:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise RaywakeError(f"Cannot save {name}: safetensors has no {kind}.")


def encode(tensors: Mapping[str, Stored]) -> list[Bytes]:
    """A safetensors file, as its header and views of the tensors' own memory.

    The library writes only to a local path or to a copy in memory, and refuses tied weights. Here these
    are written under each of their names, so that the file loads strictly.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    chunks: list[Bytes] = []
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):  # so each is aligned
        item = tensors[name]
        offsets = [end, end := end + item.shape.numel() * item.dtype.itemsize]
        header[name] = {"dtype": _TYPES[item.dtype], "shape": list(item.shape), "data_offsets": offsets}
        for part in item.parts() if isinstance(item, Scattered) else [item]:
            tensor = part.detach().cpu().resolve_conj().contiguous()
            chunks.append(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *chunks]


def pack(value: Any, tensors: dict[str, Any], where: str = "") -> Any:
    """`value` as JSON, with each tensor moved into `tensors`. Types that JSON lacks get a `$` tag."""
    if isinstance(value, Tensor | Slice):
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
