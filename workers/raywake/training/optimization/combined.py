"""The optimizers that share one loss. Their gradients are clipped, and a step is skipped, as one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from raywake.config.optimizers import OptimizerSpec, UpdateConfig
from raywake.ema import EMA
from raywake.errors import InputError
from raywake.optim import SGD, Adam, AdamW
from raywake.optim.fused import FusedOptimizer, shard_gradient_norm, squared_norm, step_with_norm
from raywake.optim.kernels.table import Scalar
from raywake.training.optimization.groups import Group
from raywake.training.optimization.master_weights import MasterWeights
from raywake.training.optimization.torch_optimizer import TorchOptimizer

FUSED: dict[str, Any] = {"adamw": AdamW, "adam": Adam, "sgd": SGD}
RunOptimizer = FusedOptimizer | TorchOptimizer


class CombinedOptimizer:
    """Most runs have one part.

    Attributes:
        parts, specs: by the keys of `UpdateConfig.optimizers`.
        main: the first part. It steps last, and moves the averages.
    """

    def __init__(
        self,
        config: UpdateConfig,
        groups: Mapping[str, list[Group]],
        classes: Mapping[str, type[Optimizer]],
        emas: Sequence[EMA],
        all_reduce_sum: Callable[[Scalar], Scalar] | None,
    ) -> None:
        """`all_reduce_sum` is for gradients that are sharded."""
        self.specs = {key: spec for key, spec in config.optimizers().items() if key in groups}
        self.parts = {
            key: _build(config, spec, classes, groups[key], () if number else emas)
            for number, (key, spec) in enumerate(self.specs.items())
        }
        self.main = next(iter(self.parts.values()))
        self.torch_parts = [part for part in self.parts.values() if isinstance(part, TorchOptimizer)]
        self._all_reduce_sum = all_reduce_sum
        if isinstance(self.main, TorchOptimizer):
            self.main.all_reduce_sum = all_reduce_sum
        elif all_reduce_sum is not None:
            shard_gradient_norm(self.main, all_reduce_sum)

    def has_gradients(self) -> bool:
        for part in self.torch_parts:
            part.masters.take_gradients()
        groups = (group for part in self.parts.values() for group in part.param_groups)
        return any(param.grad is not None for group in groups for param in group["params"])

    def step(self, grad_scale: Tensor, skip: Tensor) -> None:
        """Step with the gradients divided by `grad_scale`, unless `skip` is true, and then drop them."""
        parts = list(self.parts.values())
        for part in parts:
            part.grad_scale, part.found_inf = grad_scale, skip
        if len(parts) == 1:
            self.main.step()
        else:
            self._step_together(parts)
        for part in parts:
            part.zero_grad()

    def _step_together(self, parts: list[RunOptimizer]) -> None:
        squares: Scalar = 0.0
        for part in parts:
            squares = squares + (
                part.squared_norm() if isinstance(part, TorchOptimizer) else squared_norm(part)
            )
        if self._all_reduce_sum is not None:
            squares = self._all_reduce_sum(squares)
        for part in reversed(parts):
            if isinstance(part, TorchOptimizer):
                part.step(squares)
            else:
                step_with_norm(part, squares)

    def move_averages(self, skip: Tensor) -> None:
        """For a step in which these optimizers rest. No parameter has a gradient."""
        if isinstance(self.main, FusedOptimizer):
            self.main.grad_scale, self.main.found_inf = None, skip
            step_with_norm(self.main, 0.0)
        elif not skip:
            self.main.move_averages()

    def rate(self) -> float | None:
        """That of the first group. Adafactor, for one, can do without."""
        if isinstance(self.main, TorchOptimizer) and self.main.sets_own_rate:
            return self.main.used_rate
        rate = self.main.param_groups[0]["lr"]
        return None if rate is None else float(rate)


def inner(optimizer: RunOptimizer) -> Optimizer:
    return optimizer.inner if isinstance(optimizer, TorchOptimizer) else optimizer


def _build(
    config: UpdateConfig,
    spec: OptimizerSpec,
    classes: Mapping[str, type[Optimizer]],
    groups: list[Group],
    emas: Sequence[EMA],
) -> RunOptimizer:
    if spec.is_fused:
        fused = {"max_grad_norm": config.max_grad_norm, "ema": emas, "skip_nonfinite": True}
        return FUSED[spec.name](groups, **spec.arguments, **fused, state=config.state)
    masters = MasterWeights(groups)
    try:
        optimizer = classes[spec.name](masters.groups, **spec.arguments)
    except ValueError as error:
        raise InputError(f"optim: {spec.name} refuses its arguments: {error}") from None
    return TorchOptimizer(optimizer, masters, config.max_grad_norm, emas, config.has_schedule)
