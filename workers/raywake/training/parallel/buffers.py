"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all ranks and free of skipped steps."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raywake.modules import saved_buffers
from raywake.training.ranks import Ranks


class Buffers:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._modules, self._ranks = list(model.modules()), ranks

    def share(self) -> None:
        """Give every rank the buffers of rank 0. Before the update, so that their averages are equal too."""
        if self._ranks.size > 1 and (buffers := self._now()):
            flat = _flatten(buffers)
            dist.broadcast(flat, src=0)
            if self._ranks.rank:
                _unflatten(flat, buffers)

    def copy(self) -> Tensor | None:
        return _flatten(buffers) if (buffers := self._now()) else None

    def restore(self, copy: Tensor | None, condition: Tensor) -> None:
        """Undo what the forward passes did: a NaN in BatchNorm's statistics would stay for good."""
        if copy is None or (condition.is_cpu and not condition):
            return
        now = _flatten(buffers := self._now())
        if now.shape == copy.shape:
            _unflatten(torch.where(condition, copy, now), buffers)

    def _now(self) -> list[Tensor]:
        """Widest type first, so that each is aligned when they are laid end to end."""
        found = (
            item._buffers[name] for item in self._modules if item._buffers for name in saved_buffers(item)
        )
        distinct = {id(buffer): buffer for buffer in found if buffer is not None and buffer.numel()}
        return sorted(distinct.values(), key=lambda buffer: -buffer.itemsize)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors])


@torch.no_grad()
def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    parts = flat.split([tensor.nbytes for tensor in tensors])
    values = [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    torch._foreach_copy_(tensors, values)
