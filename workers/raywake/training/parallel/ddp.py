"""The strategies in which every worker runs the whole model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raywake.errors import InputError
from raywake.modules import has_sparse_gradients
from raywake.torch_versions import DDP_SYNCS_BUFFERS
from raywake.training.model.activation_checkpointing import without_reentrance
from raywake.training.parallel.base import LossWrapper, Strategy
from raywake.training.parallel.comm_hooks import AllReduceHook
from raywake.training.parallel.flat_allreduce import FlatAllReduce, can_use_flat_allreduce
from raywake.training.parallel.gradient_order import GradientOrder
from raywake.training.parallel.model_state import ReplicatedState, ShardedState

HIDDEN_PARAMETERS = (
    "Some of the model's gradients come from a backward pass of its own, as in hand-written reentrant "
    "checkpointing, which DDP cannot follow. Use torch.utils.checkpoint, or workers.activation_checkpointing."
)


class Ddp(Strategy):
    _flat_allreduce: FlatAllReduce | None = None
    _hook: AllReduceHook | None = None
    _gradient_order: GradientOrder | None = None
    _ready_order: list[str] | None = None  # by which the buckets are laid out, after the run's first step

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
        if config.compression or config.hierarchical or has_sparse_gradients(self.model):
            # Synchronised BatchNorm has collectives in backward, and the hook's must not run beside them.
            overlaps = not (config.hierarchical and config.sync_batchnorm)
            self._hook = AllReduceHook(self._ranks, config.compression, config.hierarchical, overlaps)
        self._gradient_order = GradientOrder(self.model)
        self._wrap(self._wrapper)

    def _wrap(self, module: nn.Module) -> None:
        config = self._config
        self._wrapper = wrapper = DistributedDataParallel(
            module,
            bucket_cap_mb=config.bucket_bytes / 2**20 if config.bucket_size else None,
            find_unused_parameters=True,  # which also keeps DDP from changing its buckets by itself
            gradient_as_bucket_view=True,
            init_sync=False,
            **{DDP_SYNCS_BUFFERS: False},  # type: ignore[arg-type]  # see Buffers.share
        )
        if self._hook is not None:
            wrapper.register_comm_hook(self._hook, AllReduceHook.average)

    def _lay_out_buckets(self, order: GradientOrder, ready: list[str]) -> None:
        self._ready_order = ready
        assert isinstance(self._wrapper, DistributedDataParallel)
        self._wrapper._remove_autograd_hooks()
        del self._wrapper  # first, since its buckets are as large as the model
        with order.all_trainable():
            self._wrap(LossWrapper(self.model, first=order.holders(ready)))

    def end_step(self) -> None:
        if self._gradient_order is not None and self._ready_order is None:
            observed = self._gradient_order.stop_observing()
            self._lay_out_buckets(self._gradient_order, self._ranks.broadcast_from_rank0(lambda: observed))

    def state_dict(self) -> dict[str, Any]:
        return {"gradient_order": self._ready_order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._gradient_order is not None and state["gradient_order"] is not None:
            self._gradient_order.stop_observing()
            self._lay_out_buckets(self._gradient_order, list(state["gradient_order"]))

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

    def start_flags(self, flags: Sequence[bool]) -> Callable[[], list[bool]]:
        return self._flat_allreduce.carry(flags) if self._flat_allreduce else super().start_flags(flags)

    def start_sum(self, tally: Tensor) -> Callable[[], object]:
        if self._flat_allreduce:
            return self._flat_allreduce.later(tally)
        wait = super().start_sum(tally)
        if self._config.hierarchical:
            wait()  # on a GPU only the stream waits; see AllReduceHook
        return wait


class Zero(Ddp):
    """Each worker updates and averages a slice of each parameter, and then sends it to the others."""

    def _new_model_state(self) -> ReplicatedState:
        for param in self.model.parameters():
            param.data = param.data.contiguous()
        return ShardedState(self.model, self._ranks, self._config.bucket_bytes)
