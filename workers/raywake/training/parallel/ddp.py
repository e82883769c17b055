"""The strategies in which every worker runs the whole model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from raywake.modules import has_sparse_gradients
from raywake.torch_versions import DDP_SYNCS_BUFFERS
from raywake.training.building import place
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.exchange import Exchange
from raywake.training.parallel.holdings import Sliced, Whole
from raywake.training.parallel.one_message import OneMessage, suits


class Ddp(Strategy):
    _message: OneMessage | None = None

    def _spread(self) -> None:
        config = self._config
        place(self._job, self._task, self.model)
        self.holding = self._hold()
        if suits(self.model, config):
            self._message = OneMessage(self.model, self._ranks)
            return
        self._around = wrapper = DistributedDataParallel(
            self._around,
            bucket_cap_mb=config.bucket_bytes / 2**20 if config.bucket_size else None,
            # Also stops DDP from laying out its buckets anew after the first step, which from three
            # ranks up would make a resumed run add gradients in another order.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            **{DDP_SYNCS_BUFFERS: False},  # type: ignore[arg-type]  # see Buffers.share
        )
        if config.compression or config.hierarchical or has_sparse_gradients(self.model):
            exchange = Exchange(self._ranks, config.compression, config.hierarchical)
            wrapper.register_comm_hook(exchange, Exchange.average)

    def _hold(self) -> Whole:
        return Whole(self.model)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Only a step's last pass averages gradients over the ranks."""
        is_wrapped = isinstance(self._around, DistributedDataParallel)
        return self._around.no_sync() if more_to_come and is_wrapped else nullcontext()  # type: ignore[operator]

    def start_sum(self, tally: Tensor) -> Callable[[], object]:
        return self._message.later(tally) if self._message else super().start_sum(tally)


class Zero(Ddp):
    """Each worker updates and averages a slice of each parameter, and then sends it to the others."""

    def _hold(self) -> Whole:
        for param in self.model.parameters():
            param.data = param.data.contiguous()
        return Sliced(self.model, self._ranks, self._config.bucket_bytes)
