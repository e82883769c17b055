"""Averages some parameters' gradients over the ranks: through DDP, or for a small model in one message."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raywake.config.schema import WorkersConfig
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.modules import has_sparse_gradients
from raywake.torch_versions import DDP_SYNCS_BUFFERS
from raywake.training.model.activation_checkpointing import without_reentrance
from raywake.training.optimization.phases import BackwardSet
from raywake.training.parallel.base import LossWrapper
from raywake.training.parallel.comm_hooks import AllReduceHook
from raywake.training.parallel.flat_allreduce import FlatAllReduce, can_use_flat_allreduce
from raywake.training.parallel.gradient_order import GradientOrder

HIDDEN_PARAMETERS = (
    "Some of the model's gradients come from a backward pass of its own, as in hand-written reentrant "
    "checkpointing, which DDP cannot follow. Use torch.utils.checkpoint, or workers.activation_checkpointing."
)


class GradientExchange:
    """For all trainable parameters, or with `part` for those of some phases.

    Attributes:
        wrapper: through which the loss is computed.
        ready_order: by which the buckets are laid out, after the first backward pass of the run.
    """

    def __init__(
        self, model: nn.Module, config: WorkersConfig, ranks: Ranks, part: BackwardSet | None = None
    ) -> None:
        self._model, self._config, self._ranks, self._part = model, config, ranks, part
        self.wrapper: nn.Module = LossWrapper(model)
        self.flat: FlatAllReduce | None = None
        self.ready_order: list[str] | None = None
        self._order: GradientOrder | None = None
        self._hook: AllReduceHook | None = None
        everything = {name: param for name, param in model.named_parameters() if param.requires_grad}
        params = everything if part is None else part.params
        if can_use_flat_allreduce(list(params.values()), config) and not has_sparse_gradients(model):
            self.flat = FlatAllReduce(list(params.values()), ranks)
            return
        if config.compression or config.hierarchical or has_sparse_gradients(model):
            # Synchronised BatchNorm has collectives in backward, and the hook's must not run beside them.
            overlaps = not (config.hierarchical and config.sync_batchnorm)
            self._hook = AllReduceHook(ranks, config.compression, config.hierarchical, overlaps)
        self._order = GradientOrder(model, params if part is None else params | {"": part.anchor})
        self._wrap(self.wrapper if part is None else LossWrapper(self._order.holders([])))

    def _wrap(self, module: nn.Module) -> None:
        config = self._config
        self.wrapper = wrapper = DistributedDataParallel(
            module,
            bucket_cap_mb=config.bucket_bytes / 2**20 if config.bucket_size else None,
            find_unused_parameters=True,  # which also keeps DDP from changing its buckets by itself
            gradient_as_bucket_view=True,
            init_sync=False,
            **{DDP_SYNCS_BUFFERS: False},  # type: ignore[arg-type]  # see Buffers.share
        )
        if self._hook is not None:
            wrapper.register_comm_hook(self._hook, AllReduceHook.average)

    def settle_buckets(self, stored: list[str] | None = None) -> None:
        """Lay the buckets out once, in a checkpoint's order or else in the one that rank 0 has observed."""
        order = self._order
        if order is None or self.ready_order is not None:
            return
        observed = order.stop_observing()
        ready = self._ranks.broadcast_from_rank0(lambda: observed) if stored is None else list(stored)
        self.ready_order = ready
        assert isinstance(self.wrapper, DistributedDataParallel)
        self.wrapper._remove_autograd_hooks()
        del self.wrapper  # first, since its buckets are as large as the model
        with order.all_trainable():
            holders = order.holders(ready)
            self._wrap(
                LossWrapper(self._model, first=holders) if self._part is None else LossWrapper(holders)
            )

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """Only the last pass averages gradients over the ranks."""
        if not isinstance(self.wrapper, DistributedDataParallel):
            yield
            return
        try:
            with self.wrapper.no_sync() if more_to_come else nullcontext(), without_reentrance():
                yield
        except RuntimeError as error:
            if "mark a variable ready only once" not in str(error):
                raise
            raise InputError(HIDDEN_PARAMETERS) from None
