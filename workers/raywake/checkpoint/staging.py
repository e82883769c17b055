"""Host memory that holds one copy of the state while a save writes it. Every save uses the same pages."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Groups = Mapping[str, Mapping[str, Tensor]]
ALIGNMENT = 64


class Staging:
    def __init__(self) -> None:
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._buffers: list[Tensor] = []

    def reserve(self, groups: Groups) -> None:
        """Get the pages now: their first use costs several times as much as a copy."""
        for buffer in self._fitting(list(_distinct(groups).values())):
            buffer.zero_()

    @torch.no_grad()
    def copy(self, groups: Groups) -> dict[str, dict[str, Tensor]]:
        """Copies that last until the next call. Tied weights, and frozen ones in an average, share one."""
        sources = _distinct(groups)
        copies = dict(zip(sources, self._fitting(list(sources.values())), strict=True))
        for key, source in sources.items():
            copies[key].copy_(source)  # from a GPU, this returns when the data has arrived
        return {
            file: {name: copies[_identity(tensor)] for name, tensor in tensors.items()}
            for file, tensors in groups.items()
        }

    def _fitting(self, tensors: list[Tensor]) -> list[Tensor]:
        if (layout := [(tensor.dtype, tensor.shape) for tensor in tensors]) != self._layout:
            self._layout, self._buffers = [], []  # first, so that there are never two
            sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
            parts = _pages(sum(sizes))[: sum(sizes)].split(sizes)
            self._buffers = [
                part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for part, tensor in zip(parts, tensors, strict=True)
            ]
            self._layout = layout
        return self._buffers


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    address = tensor.data_ptr() or id(tensor)  # a subclass that wraps other tensors has none
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()


def _distinct(groups: Groups) -> dict[tuple[Any, ...], Tensor]:
    return {_identity(tensor): tensor for tensors in groups.values() for tensor in tensors.values()}


def _pages(size: int) -> Tensor:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    # A forked loader worker would keep the old pages, and the next copy would have to get new ones.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with suppress(AttributeError, OSError):  # Linux has them
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)
