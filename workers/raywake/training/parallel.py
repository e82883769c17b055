"""Data parallelism: the task's whole loss call runs inside DDP, so that hooks see the bare module."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raywake.data.shares import Piece
from raywake.errors import InputError
from raywake.modules import buffers_of
from raywake.task import Loss, Task
from raywake.training.losses import summed
from raywake.training.ranks import Ranks


class _Objective(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Any, samples: int) -> Loss:
        total, count = summed(self.task.loss(self.model, batch), samples)
        if not total.requires_grad:
            if count and total.isfinite():
                raise InputError("The task's loss() returned a value that no trainable parameter affects.")
            # Nothing to learn from here, but the other ranks wait for this one's backward pass.
            total = total + 0 * next(param for param in self.model.parameters() if param.requires_grad).sum()
        return Loss(total, count)


class DataParallel:
    def __init__(self, task: Task, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._objective: nn.Module = _Objective(task, model)
        if ranks.size > 1:
            self._objective = DistributedDataParallel(
                self._objective,
                # Also stops DDP from laying out its buckets anew after the first step, which from three
                # ranks up would make a resumed run add gradients in another order.
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                forward_sync_buffers=False,  # see share_buffers
            )

    def loss(self, piece: Piece) -> Loss:
        total, count = self._objective(piece.batch, piece.cut.stop - piece.cut.start)
        return Loss(total * 0, 0) if piece.cut.filler else Loss(total, count)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Around a forward and backward pass. Only a step's last one averages gradients over the ranks."""
        if more_to_come and isinstance(self._objective, DistributedDataParallel):
            return self._objective.no_sync()
        return nullcontext()

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0. Before the update, so that their averages are equal too."""
        if self._ranks.size > 1 and (buffers := self._buffers()):
            flat = _flatten(buffers)
            dist.broadcast(flat, src=0)
            if self._ranks.rank:
                _unflatten(flat, buffers)

    def copy_buffers(self) -> Tensor | None:
        return _flatten(buffers) if (buffers := self._buffers()) else None

    def restore_buffers(self, copy: Tensor | None, condition: Tensor) -> None:
        """Undo what the forward passes did: a NaN in BatchNorm's statistics would stay for good."""
        if copy is None or (condition.is_cpu and not condition):
            return
        now = _flatten(buffers := self._buffers())
        if now.shape == copy.shape:
            _unflatten(torch.where(condition, copy, now), buffers)

    def close(self) -> None:
        """A process can hang on exit if the DDP wrapper outlives its process group."""
        del self._objective

    def _buffers(self) -> list[Tensor]:
        """Widest type first, so that each is aligned when they are laid end to end."""
        found = [buffer for buffer in buffers_of(self._model) if buffer.numel()]
        return sorted(found, key=lambda buffer: -buffer.itemsize)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors])


@torch.no_grad()
def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    parts = flat.split([tensor.nbytes for tensor in tensors])
    values = [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    torch._foreach_copy_(tensors, values)
