"""Averages a small model's gradients in a single all-reduce, where DDP would send four messages.

It is the one path that CPUs take and GPUs do not. `benchmarks/exchange.py` measures what it gains.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raywake.config.schema import WorkersConfig
from raywake.distributed import Ranks

MOST_BYTES = 2**22  # beyond this, the count of messages hardly matters
PARTS = 3  # float32 numbers whose sum is a float64


def can_use_flat_allreduce(params: Sequence[nn.Parameter], config: WorkersConfig) -> bool:
    """With one bucket, DDP has nothing to overlap. On a GPU, the host would have to wait for the result."""
    return (
        not (config.bucket_size or config.compression or config.hierarchical)
        and sum(param.nbytes for param in params) <= MOST_BYTES
        and all(param.is_cpu and param.dtype == torch.float32 and param.is_contiguous() for param in params)
    )


class FlatAllReduce:
    """One tensor holds the gradients, whether each parameter has one, the flags, and each rank's tally."""

    def __init__(self, params: Sequence[nn.Parameter], ranks: Ranks) -> None:
        self._params, self._ranks = params, ranks
        self._sizes = [param.numel() for param in self._params]
        self._flat = torch.zeros(0)
        self._own_flags: Sequence[bool] = ()

    def carry(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        """Send flags with the gradients. After the exchange, the result gives those that any rank has set."""
        self._own_flags = flags
        return lambda: self._flags.astype(bool).tolist()

    def later(self, tally: Tensor) -> Callable[[], None]:
        """The result, called after the backward pass, averages the gradients and sums `tally` in place."""
        return lambda: self._exchange(tally)

    def _lay_out(self, tally: Tensor) -> None:
        shape = self._ranks.size, PARTS, len(tally)
        sizes = sum(self._sizes), len(self._params), len(self._own_flags), torch.Size(shape).numel()
        self._flat = torch.zeros(sum(sizes), dtype=torch.float32)
        self._all_grads, used, flags, tallies = self._flat.split(sizes)
        parts = zip(self._all_grads.split(self._sizes), self._params, strict=True)
        self._grads = [part.view_as(param) for part, param in parts]
        self._used, self._flags, self._tallies = used.numpy(), flags.numpy(), tallies.view(shape).numpy()

    def _exchange(self, tally: Tensor) -> None:
        if not len(self._flat) or self._tallies.shape[-1] != len(tally):
            self._lay_out(tally)
        self._used[:] = [param.grad is not None for param in self._params]
        self._flags[:] = self._own_flags
        own = [
            torch.zeros_like(param) if param.grad is None else param.grad.to_dense() for param in self._params
        ]
        torch._foreach_copy_(self._grads, own)
        self._all_grads.div_(self._ranks.size)
        self._tallies[:], rest = 0, tally.clone()
        for part in self._tallies[self._ranks.rank]:
            part[:] = rest.float()
            rest = (rest - rest.float()).nan_to_num(0, 0, 0)
        dist.all_reduce(self._flat)
        tally.copy_(torch.from_numpy(self._tallies.sum((0, 1), dtype="float64")))
        for param, grad, used in zip(self._params, self._grads, self._used.tolist(), strict=True):
            param.grad = grad if used else None
