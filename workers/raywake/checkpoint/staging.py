"""Host memory that holds one copy of the state while a save writes it. Every save uses the same pages."""

import mmap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from raywake.devices import pin_in_place, unpin

Groups = Mapping[str, Mapping[str, Tensor]]
ALIGNMENT = 64


class Staging:
    def __init__(self) -> None:
        self._pages: Tensor | None = None
        self._is_pinned = False
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._buffers: list[Tensor] = []

    def fits(self, groups: Groups) -> bool:
        return self._pages is not None and sum(_sizes(_distinct(groups).values())) <= len(self._pages)

    def preallocate(self, groups: Groups) -> None:
        """Allocate the pages, whose first use costs several times as much as a copy. For a GPU, pin them.

        Call it on a thread that launches no kernels: after a refusal to pin, CUDA would fail the next one.
        """
        tensors = _distinct(groups).values()
        size = sum(_sizes(tensors))
        if self._pages is not None:  # the state has grown, and may go on doing so
            size += size // 16
        self.release()  # first, so that there are never two
        self._pages = _pages(size).zero_()
        gpus = _gpus(tensors)
        self._is_pinned = bool(gpus) and pin_in_place(self._pages, gpus[0])

    @torch.no_grad()
    def copy(self, groups: Groups) -> dict[str, dict[str, Tensor]]:
        """Copy the tensors to host memory, where they last until the next call.

        Tied weights, and frozen ones in an average, share one copy.
        """
        if not self.fits(groups):
            self.preallocate(groups)
        sources = _distinct(groups)
        copies = dict(zip(sources, self._laid_out(list(sources.values())), strict=True))
        for key, source in sources.items():
            copies[key].copy_(source, non_blocking=source.is_cuda)
        for gpu in _gpus(sources.values()):
            torch.cuda.current_stream(gpu).synchronize()
        return {
            file: {name: copies[identity(tensor)] for name, tensor in tensors.items()}
            for file, tensors in groups.items()
        }

    def release(self) -> None:
        if self._pages is not None and self._is_pinned:
            unpin(self._pages)
        self._pages = None
        self._layout = []
        self._buffers = []

    def _laid_out(self, tensors: list[Tensor]) -> list[Tensor]:
        """A view of the pages for each tensor."""
        assert self._pages is not None
        layout = [(tensor.dtype, tensor.shape) for tensor in tensors]
        sizes = _sizes(tensors)
        if layout != self._layout:
            self._layout = layout
            self._buffers = [
                part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for part, tensor in zip(self._pages[: sum(sizes)].split(sizes), tensors, strict=True)
            ]
        return self._buffers


def _sizes(tensors: Iterable[Tensor]) -> list[int]:
    """Each tensor's bytes, rounded up to a multiple of `ALIGNMENT`."""
    return [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]


def _gpus(tensors: Iterable[Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same view of the same memory."""
    address = tensor.data_ptr() or id(tensor)  # a subclass that wraps other tensors has none
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()


def _distinct(groups: Groups) -> dict[tuple[Any, ...], Tensor]:
    return {identity(tensor): tensor for tensors in groups.values() for tensor in tensors.values()}


def _pages(size: int) -> Tensor:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    # A forked loader worker would keep the old pages, and the next copy would have to get new ones.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with suppress(AttributeError, OSError):  # Linux has them
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)
