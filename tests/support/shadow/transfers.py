"""The tensor methods that move or pin memory."""

import torch
from torch import Tensor

from shadow.memory import CPU, GPU


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def note_copy(shadow, source, target, non_blocking):
    """Only a copy between the GPU and pinned memory can leave the host free."""
    origin, destination = shadow.memory(source), shadow.memory(target)
    for memory in (origin, destination):
        shadow.use(memory)
    if origin.on_gpu == destination.on_gpu or source.is_meta or target.is_meta or not source.numel():
        return
    kind, host = ("download", target) if origin.on_gpu else ("upload", source)
    shadow.note(kind, f"{source.dtype} {tuple(source.shape)}")
    if not non_blocking:
        shadow.sync(f"a blocking {kind}")
    elif not shadow.memories.is_pinned(host):
        shadow.sync(f"{kind} of memory that is not pinned")
    elif origin.on_gpu:
        shadow.arriving.append(destination)


def to(shadow, tensor, *arguments, **keywords):
    flags = iter(("non_blocking", "copy"))
    for item in arguments:
        if isinstance(item, Tensor):
            keywords |= {"device": GPU if shadow.memory(item).on_gpu else item.device, "dtype": item.dtype}
        elif isinstance(item, bool):
            keywords[next(flags)] = item
        elif item is not None:
            keywords["dtype" if isinstance(item, torch.dtype) else "device"] = item
    device, non_blocking = keywords.pop("device", None), keywords.pop("non_blocking", False)
    was_on_gpu = shadow.memory(tensor).on_gpu
    on_gpu = was_on_gpu if device is None else is_gpu(device)
    copy = keywords.pop("copy", False) or on_gpu != was_on_gpu
    moved = tensor.to(device=CPU if on_gpu else device, copy=copy, **keywords)
    shadow.place(moved, on_gpu, pinned=non_blocking and was_on_gpu and not on_gpu)
    note_copy(shadow, tensor, moved, non_blocking)
    return moved


def copy_(shadow, target, source, non_blocking=False):
    if isinstance(source, Tensor):
        note_copy(shadow, source, target, non_blocking)
    return target.copy_(source)


def pin_memory(shadow, tensor):
    if shadow.memory(tensor).on_gpu:
        shadow.note("fault", "only a host tensor can be pinned")
    return shadow.place(tensor.clone(), on_gpu=False, pinned=True)


METHODS = {
    "to": to,
    "cpu": lambda shadow, tensor, **keywords: to(shadow, tensor, CPU, **keywords),
    "cuda": lambda shadow, tensor, device=None, **keywords: to(shadow, tensor, GPU, **keywords),
    "type_as": to,
    "copy_": copy_,
    "pin_memory": pin_memory,
    "is_pinned": lambda shadow, tensor: shadow.memories.is_pinned(tensor),
}
