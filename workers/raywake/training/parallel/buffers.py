"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all ranks and free of skipped steps."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raywake.modules import saved_buffers
from raywake.optim.kernels.watch import fingerprint
from raywake.training.ranks import Ranks


class Buffers:
    """Each method takes a few operations for each type of buffer, however many buffers there are."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._modules, self._ranks = list(model.modules()), ranks
        self._holders = [module._buffers for module in self._modules]
        self._fingerprint: object = None
        self._alive: list[object] = []
        self._live: list[Tensor] = []
        self._before, self._now = _FlatCopy([]), _FlatCopy([])
        self._is_remembered = False

    def share(self) -> None:
        """Give every rank the buffers of rank 0. Before the update, so that their averages are equal too."""
        if self._ranks.size == 1 or not self._find():
            return
        if self._ranks.rank == 0:
            self._now.read(self._live)
        dist.broadcast(self._now.flat, src=0)
        if self._ranks.rank:
            self._now.write(self._live)

    def remember(self) -> None:
        """Keep the present values, for `restore`."""
        if self._find():
            self._before.read(self._live)
            self._is_remembered = True

    def restore(self, condition: Tensor) -> None:
        """Undo what the forward passes did: a NaN in BatchNorm's statistics would stay for good."""
        if condition.is_cpu and not condition:
            return
        if self._find() and self._is_remembered:
            self._now.read(self._live)
            torch.where(condition, self._before.flat, self._now.flat, out=self._now.flat)
            self._now.write(self._live)

    def _find(self) -> bool:
        """Follow the buffers, which a layer may replace or resize. Returns whether there are any."""
        found = fingerprint(self._holders)
        if found != self._fingerprint:
            saved = [module._buffers[name] for module in self._modules for name in saved_buffers(module)]
            distinct = {id(buffer): buffer for buffer in saved if buffer is not None and buffer.numel()}
            self._live = sorted(distinct.values(), key=lambda buffer: (-buffer.itemsize, str(buffer.dtype)))
            # A fingerprint holds addresses, which nothing else may take while it is in use.
            held = [item for holder in self._holders for item in holder.values() if item is not None]
            self._fingerprint, self._alive = found, [(item, item.detach()) for item in held]
            if not self._now.fits(self._live):
                self._before, self._now = _FlatCopy(self._live), _FlatCopy(self._live)
                self._is_remembered = False
        return bool(self._live)


class _FlatCopy:
    """One block of bytes with room for some tensors. The widest type comes first, so each is aligned."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = [tensor.nbytes for tensor in tensors]
        self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=tensors[0].device if tensors else None)
        self._views = [
            part.view(tensor.dtype).view(tensor.shape)
            for part, tensor in zip(self.flat.split(sizes), tensors, strict=True)
        ]
        # A GPU copies a list in one launch only if its tensors are of one type.
        types = [tensor.dtype for tensor in tensors]
        self._spans = [slice(types.index(kind), types.index(kind) + types.count(kind)) for kind in set(types)]

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        return [(item.dtype, item.shape) for item in tensors] == [(v.dtype, v.shape) for v in self._views]

    @torch.no_grad()
    def read(self, tensors: list[Tensor]) -> None:
        for span in self._spans:
            torch._foreach_copy_(self._views[span], tensors[span])

    @torch.no_grad()
    def write(self, tensors: list[Tensor]) -> None:
        for span in self._spans:
            torch._foreach_copy_(tensors[span], self._views[span])
