"""A copy of a run's whole state that is taken again and again, into the same memory."""

from typing import Any

import psutil
import torch
from torch import Tensor

from raywake.checkpoint.save_load import CheckpointState
from raywake.checkpoint.staging import identity
from raywake.checkpoint.state_tree import pack, unpack

HEADROOM = 3  # memory is used for a copy only if this many times its size is free


class StateCopy:
    """It stays on the GPU if `may_use_gpu` and there is room. Where the host has none either, it is empty."""

    def __init__(self, may_use_gpu: bool) -> None:
        self._may_use_gpu = may_use_gpu
        self._layout: list[tuple[Any, ...]] | None = None
        self._buffers: list[Tensor] | None = None
        self._tree: Any = None
        self._tensors: dict[str, Tensor] = {}

    @torch.no_grad()
    def take(self, contents: CheckpointState) -> bool:
        """Returns whether there was room for it."""
        tensors: dict[str, Tensor] = {}
        tree = pack([contents.weights, contents.components], tensors)
        # Tied weights, and frozen ones in an average, share one copy.
        sources = {identity(tensor): tensor for tensor in tensors.values()}
        layout = [(tensor.dtype, tensor.shape, tensor.device) for tensor in sources.values()]
        if layout != self._layout:
            self._buffers, self._tensors = None, {}  # first, so that there are never two copies
            self._layout, self._buffers = layout, self._allocate(list(sources.values()))
        if self._buffers is None:
            return False
        copies = dict(zip(sources, self._buffers, strict=True))
        for key, source in sources.items():
            copies[key].copy_(source)
        self._tree, self._tensors = tree, {name: copies[identity(item)] for name, item in tensors.items()}
        return True

    def read(self) -> CheckpointState:
        """The result's tensors are this object's, until the next `take`."""
        return CheckpointState(*unpack(self._tree, self._tensors))

    def _allocate(self, tensors: list[Tensor]) -> list[Tensor] | None:
        needed = HEADROOM * sum(tensor.nbytes for tensor in tensors)
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if self._may_use_gpu and gpu is not None and torch.cuda.mem_get_info(gpu)[0] >= needed:
            return [torch.empty(item.shape, dtype=item.dtype, device=item.device) for item in tensors]
        if psutil.virtual_memory().available >= needed:
            return [torch.empty(item.shape, dtype=item.dtype, device="cpu") for item in tensors]
        return None
