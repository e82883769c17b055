"""Tensors as a safetensors file."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raywake.checkpoint.sharded import LazyShardedTensor, Stored
from raywake.errors import RaywakeError
from raywake.storage.transfer import Bytes

_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.bool: "BOOL",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.complex64: "C64",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
}


def check_storable(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.dtype not in _TYPES:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise RaywakeError(f"Cannot save {name}: safetensors has no {kind}.")


def encode(tensors: Mapping[str, Stored]) -> list[Bytes]:
    """A safetensors file, as its header and views of the tensors' own memory.

    The safetensors library writes only to a local path or to a copy in memory, and refuses tied weights.
    Here they are written under each of their names, so that the file loads strictly.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    chunks: list[Bytes] = []
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):  # so each is aligned
        item = tensors[name]
        start = end
        end += item.shape.numel() * item.dtype.itemsize
        header[name] = {"dtype": _TYPES[item.dtype], "shape": list(item.shape), "data_offsets": [start, end]}
        parts = item.parts() if isinstance(item, LazyShardedTensor) else [item]
        for part in parts:
            tensor = part.detach().cpu().resolve_conj().contiguous()
            chunks.append(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *chunks]
