"""Nested state as JSON and a dict of tensors. Values come back with their types, and nothing is pickled."""

import base64
import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raywake.checkpoint.sharded import LocalShard
from raywake.errors import InputError

_COLLECTIONS: dict[str, Any] = {"$size": torch.Size, "$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"$counter": Counter, "$ordered": OrderedDict}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, str, bool)}


def pack(value: Any, tensors: dict[str, Any], where: str = "") -> Any:
    """`value` as JSON, with each tensor moved into `tensors`. Types that JSON lacks get a `$` tag."""

    def items(values: Any) -> list[Any]:
        return [pack(item, tensors, f"{where}/{index}") for index, item in enumerate(values)]

    if isinstance(value, Tensor | LocalShard):
        return _pack_tensor(value, tensors, where)
    if isinstance(value, np.ndarray | np.generic):
        array = np.array(value)
        if array.dtype.kind not in "biufc":
            raise _cannot_save(f"array of {array.dtype}", where)
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: _pack_tensor(torch.from_numpy(array), tensors, where)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype | torch.qscheme):
        return {"$torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, list):
        return items(value)
    if isinstance(value, deque):
        return {"$deque": [items(value), value.maxlen]}
    if isinstance(value, Mapping):
        return _pack_mapping(value, tensors, where)
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: items(value)}
    raise _cannot_save(type(value).__name__, where)


def _pack_tensor(value: Tensor | LocalShard, tensors: dict[str, Any], where: str) -> Any:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return {"$sparse": pack(_sparse_parts(value.detach(), where), tensors, where)}
    if isinstance(value, Tensor) and value.is_quantized:
        if value.qscheme() == torch.per_tensor_affine:
            scales: tuple[Any, ...] = value.q_scale(), value.q_zero_point()
        else:
            scales = (
                value.q_per_channel_scales(),
                value.q_per_channel_zero_points(),
                value.q_per_channel_axis(),
            )
        return {"$quantized": pack([value.int_repr(), *scales], tensors, where)}
    key = f"{len(tensors)}{where}"
    tensors[key] = value
    return {"$tensor": key}


def _sparse_parts(value: Tensor, where: str) -> list[Any]:
    layout = str(value.layout).removeprefix("torch.")
    if value.layout == torch.sparse_coo:
        return [layout, value.shape, value._indices(), value._values(), value.is_coalesced()]
    if value.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [layout, value.shape, value.crow_indices(), value.col_indices(), value.values()]
    if value.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [layout, value.shape, value.ccol_indices(), value.row_indices(), value.values()]
    raise _cannot_save(f"{layout} tensor", where)


def _pack_mapping(value: Mapping[Any, Any], tensors: dict[str, Any], where: str) -> Any:
    packed = {key: pack(item, tensors, f"{where}/{key}") for key, item in value.items()}
    if not all(type(key) is str and not key.startswith("$") for key in packed):
        packed = {"$dict": [[pack(key, tensors, where), item] for key, item in packed.items()]}
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return {"$defaultdict": [value.default_factory.__name__, packed]}  # type: ignore[union-attr]
    for tag, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return {tag: packed}
    return packed


def _cannot_save(what: str, where: str) -> InputError:
    return InputError(
        f"Cannot save the {what} at {where}: checkpoints hold no pickles. "
        "Use tensors, arrays, numbers, strings, lists and dicts."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack`."""
    if isinstance(value, list):
        return [unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    parts = {key: unpack(item, tensors) for key, item in value.items()}
    if len(parts) != 1:
        return parts
    ((tag, content),) = parts.items()
    if tag in _COLLECTIONS or tag in _MAPPINGS:
        return (_COLLECTIONS | _MAPPINGS)[tag](content)
    match tag:
        case "$tensor":
            return tensors[content]
        case "$array":
            return content.numpy()
        case "$scalar":
            return content.numpy()[()]
        case "$float":
            return float(content)
        case "$bytes":
            return base64.b64decode(content)
        case "$torch":
            return vars(torch)[content]
        case "$device":
            return torch.device(content)
        case "$deque":
            return deque(*content)
        case "$dict":
            return dict(content)
        case "$defaultdict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "$sparse":
            return _sparse(*content)
        case "$quantized" if len(content) == 3:
            return torch._make_per_tensor_quantized_tensor(*content)
        case "$quantized":
            return torch._make_per_channel_quantized_tensor(*content)
    return parts


def _sparse(layout: str, shape: torch.Size, *parts: Any) -> Tensor:
    """A sparse tensor from its parts. The indices come from a file, so they are checked."""
    if layout == "sparse_coo":
        indices, values, is_coalesced = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )
    compressed, plain, values = parts
    kind = vars(torch)[layout]
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=kind, check_invariants=True
    )


def holds_tensors(packed: Any) -> bool:
    if isinstance(packed, dict):
        return "$tensor" in packed or holds_tensors(list(packed.values()))
    return isinstance(packed, list) and any(map(holds_tensors, packed))


def host_copy(value: Any, where: str) -> Any:
    """What would come back from a checkpoint of `value`. It shares no memory with it."""
    tensors: dict[str, Tensor] = {}
    packed = pack(value, tensors, where)
    return unpack(packed, {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()})


def map_tensors(value: Any, change: Callable[[str, Tensor], Any], where: str = "") -> Any:
    """The same containers, in which `change` has replaced each tensor. It also gets the tensor's path."""
    if isinstance(value, Tensor):
        return change(where, value)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change, f"{where}/{key}")
        return changed
    if type(value) not in (list, tuple, deque):
        return value
    items = [map_tensors(item, change, f"{where}/{index}") for index, item in enumerate(value)]
    return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)


def tensors_in(value: Any) -> dict[str, Tensor]:
    """The tensors in `value`, by the paths that `map_tensors` gives them."""
    found: dict[str, Tensor] = {}
    map_tensors(value, found.setdefault)
    return found
