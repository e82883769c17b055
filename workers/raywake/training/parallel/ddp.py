"""The strategies in which every worker runs the whole model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from raywake.errors import InputError
from raywake.modules import has_sparse_gradients
from raywake.torch_versions import DDP_SYNCS_BUFFERS
from raywake.training.model.activation_checkpointing import without_reentrance
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.comm_hooks import AllReduceHook
from raywake.training.parallel.flat_allreduce import FlatAllReduce, can_use_flat_allreduce
from raywake.training.parallel.model_state import ReplicatedState, ShardedState

HIDDEN_PARAMETERS = (
    "Some of the model's gradients come from a backward pass of its own, as in hand-written reentrant "
    "checkpointing, which DDP cannot follow. Use torch.utils.checkpoint, or workers.activation_checkpointing."
)


class Ddp(Strategy):
    _flat_allreduce: FlatAllReduce | None = None

    def _parallelize(self) -> None:
        config = self._config
        self._materialize()
        # DDP's own broadcast would send the buffers too, which may be sparse.
        for param in self.model.parameters():
            values = param.detach().contiguous()
            dist.broadcast(values, src=0)
            param.detach().copy_(values)
        self.model_state = self._new_model_state()
        if can_use_flat_allreduce(self.model, config):
            self._flat_allreduce = FlatAllReduce(self.model, self._ranks)
            return
        self._wrapper = wrapper = DistributedDataParallel(
            self._wrapper,
            bucket_cap_mb=config.bucket_bytes / 2**20 if config.bucket_size else None,
            # Also stops DDP from laying out its buckets anew after the first step, which from three
            # ranks up would make a resumed run add gradients in another order.
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=False,
            **{DDP_SYNCS_BUFFERS: False},  # type: ignore[arg-type]  # see Buffers.share
        )
        if config.compression or config.hierarchical or has_sparse_gradients(self.model):
            hook = AllReduceHook(self._ranks, config.compression, config.hierarchical)
            wrapper.register_comm_hook(hook, AllReduceHook.average)

    def _new_model_state(self) -> ReplicatedState:
        return ReplicatedState(self.model)

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """Only a step's last pass averages gradients over the ranks."""
        if not isinstance(self._wrapper, DistributedDataParallel):
            yield
            return
        try:
            with self._wrapper.no_sync() if more_to_come else nullcontext(), without_reentrance():
                yield
        except RuntimeError as error:
            if "mark a variable ready only once" not in str(error):
                raise
            raise InputError(HIDDEN_PARAMETERS) from None

    def start_sum(self, tally: Tensor) -> Callable[[], object]:
        return self._flat_allreduce.later(tally) if self._flat_allreduce else super().start_sum(tally)


class Zero(Ddp):
    """Each worker updates and averages a slice of each parameter, and then sends it to the others."""

    def _new_model_state(self) -> ReplicatedState:
        for param in self.model.parameters():
            param.data = param.data.contiguous()
        return ShardedState(self.model, self._ranks, self._config.bucket_bytes)
