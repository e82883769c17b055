"""FSDP2: parameters and gradients are sharded too, and each block is gathered only while it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from raywake.data.sampling.partition import MicroBatch
from raywake.errors import InputError
from raywake.modules import own_parameters
from raywake.sizes import parse_size
from raywake.task import Loss
from raywake.torch_versions import reduce_unused_parameters
from raywake.training.losses import HALF_TYPES, half_type
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.model_state import ShardedState

T = TypeVar("T")
ONLY_INSIDE = (
    "Under fsdp, a block's parameters are whole only inside its forward(). Use them there; for an L2 "
    "penalty, set optim.weight_decay."
)


class Fsdp(Strategy):
    training_needs_lockstep = shards_blocks = True

    def _parallelize(self) -> None:
        for name, module in self.model.named_modules():
            if isinstance(module, torch.jit.ScriptModule) and own_parameters(module):
                raise InputError(
                    f"workers.strategy: fsdp cannot shard {name or 'the model'}, which is TorchScript. "
                    "Use zero or ddp, or do not script it."
                )
        params = list(self.model.parameters())
        self.scoring_needs_lockstep = sum(param.nbytes for param in params) > parse_size(
            self._config.gather_limit, ""
        )
        self._replicated: set[Any] = {param for param in params if not param.ndim}  # FSDP refuses them
        del params  # or the whole ones would stay
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, self._ranks.device.type)  # type: ignore[arg-type]
        self._units: list[Any] = []
        self._materialize(self._shard)
        self.has_blocks = bool(self._units)
        self._shard(self._wrapper)
        reduce_unused_parameters(self._units[-1])  # the ranks may differ in what they use
        self.model_state = ShardedState(self.model, self._ranks, self._config.bucket_bytes)
        self._watch_use()
        self._sharded = [
            (module, name, param)
            for module in self.model.modules()
            for name, param in own_parameters(module).items()
        ]

    def _shard(self, unit: nn.Module) -> None:
        for param in unit.parameters():
            if not isinstance(param, DTensor):
                param.data = param.data.contiguous()
                dist.broadcast(param.data, src=0)
        recurrent = [module for module in unit.modules() if isinstance(module, nn.RNNBase)]
        for module in recurrent:
            # cuDNN would move the weights to a buffer of its own, which FSDP never fills again.
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        half = None
        if unit is not self._wrapper and not recurrent:
            half = half_type(self._train.precision, self._ranks.device)
        if half is not None:
            self._prepare_half_gather(unit)
        reduced = HALF_TYPES.get(self._config.compression or "", None if half is None else torch.float32)
        policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=reduced, cast_forward_inputs=False)
        try:
            fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=self._replicated)
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"workers.strategy: fsdp cannot shard {type(unit).__name__}: {error}") from None
        self._units.append(unit)

    def _prepare_half_gather(self, block: nn.Module) -> None:
        """A block's matrices are gathered in 16 bits. Autocast's own copies would outlive the block's pass,
        so that every worker held the whole model.

        Biases and the norms' parameters are small and need fp32, so each worker keeps them whole.
        """
        for module in block.modules():
            own = [param for param in module.parameters(recurse=False) if not isinstance(param, DTensor)]
            small = [param for param in own if param.ndim < 2 or isinstance(module, nn.LayerNorm)]
            self._replicated.update(small)
            if len(small) < len(own):
                _widen_outside_autocast(module, self._ranks.device.type)

    def _watch_use(self) -> None:
        """FSDP gives an unused parameter a gradient of zeros, on which Adam would still move it."""
        self._trained = [param for param in self.model.parameters() if param.requires_grad]
        self._used = bytearray(len(self._trained))
        numbers = {param: number for number, param in enumerate(self._trained)}
        unwatched = {
            (module, name): numbers[param]
            for module in self.model.modules()
            for name, param in module._parameters.items()
            if param in numbers
        }

        def mark(number: int, param: Tensor) -> None:
            self._used[number] = 1

        def watch(places: list[tuple[nn.Module, str]], *_: Any) -> None:
            """Gathered parameters are other objects than the sharded ones, made in their first use."""
            for module, name in filter(unwatched.__contains__, places):
                if (param := module._parameters[name]) is not None and not isinstance(param, DTensor):
                    trainable = param.requires_grad
                    param.requires_grad_().register_post_accumulate_grad_hook(
                        partial(mark, unwatched.pop((module, name)))
                    )
                    param.requires_grad_(trainable)

        for unit in self._units:
            places = [(module, name) for module in unit.modules() for name in own_parameters(module)]
            unit.register_forward_pre_hook(partial(watch, places))

    def _summed(self, micro_batch: MicroBatch) -> Loss:
        try:
            loss = super()._summed(micro_batch)
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(ONLY_INSIDE)
            raise
        for module, name, sharded in self._sharded:
            # The task sees the root's gathered parameters. FSDP would forget that it has frozen one.
            gathered = module._parameters[name]
            if gathered is not None and gathered.requires_grad != sharded.requires_grad:
                sharded.requires_grad_(gathered.requires_grad)
        if isinstance(loss.total, DTensor):
            raise InputError(f"The task's loss() reads sharded parameters. {ONLY_INSIDE}")
        return loss

    def _idle_loss(self) -> Any:
        if self.has_blocks:
            raise InputError(
                "Under fsdp, the task's loss() must pass every batch through all blocks. For a batch with "
                "nothing to learn, return 0 times the model's output."
            )
        return super()._idle_loss()

    def end_backward(self) -> None:
        used = torch.frombuffer(self._used, dtype=torch.uint8)
        dist.all_reduce(used, dist.ReduceOp.MAX, self._ranks.cpu_group)
        replicated = []
        for param, is_used in zip(self._trained, self._used, strict=True):
            if not is_used:
                param.grad = None
            elif param in self._replicated:
                replicated.append(param)
        if replicated:
            self._average_gradients(replicated)
        used.zero_()
        super().end_backward()

    def _average_gradients(self, params: list[nn.Parameter]) -> None:
        """One all-reduce for all the parameters that FSDP does not manage."""
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
        flat = torch.cat([grad.flatten() for grad in grads]).div_(self._ranks.size)
        dist.all_reduce(flat)
        for param, part in zip(params, flat.split([param.numel() for param in params]), strict=True):
            param.grad = part.view_as(param).to(param.dtype)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """A model that is small enough is gathered once, and then each rank may call it as it likes."""
        blocks = [] if self.scoring_needs_lockstep else self._units[:-1]
        if not self.scoring_needs_lockstep:
            self._units[-1].unshard()
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        try:
            yield
        finally:
            for block in blocks:
                block.set_reshard_after_forward(True, recurse=False)
            for unit in self._units:
                unit.reshard()

    def call(self, function: Callable[[], T]) -> T:
        return self._wrapper(function)


def _widen_outside_autocast(module: nn.Module, device_type: str) -> None:
    """Where a task turns autocast off, the module gets its gathered weights in their own type again."""
    forward = module.forward
    types = {name: param.dtype for name, param in module.named_parameters(recurse=False)}

    @wraps(forward)
    def widened(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return forward(*args, **kwargs)
        gathered: dict[str, Any] = dict(module._parameters)
        module._parameters.update({name: gathered[name].to(dtype) for name, dtype in types.items()})
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters.update(gathered)

    module.forward = widened
