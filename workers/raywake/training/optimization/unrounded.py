"""Keeps a 16-bit weight's remainder right where one optimizer alone cannot.

That is where several phases train the weight, and where it is loaded from a tensor of another type.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raywake.errors import InputError
from raywake.modules import named_parameters
from raywake.optim import remainders
from raywake.optim.fused import remainder_in
from raywake.optim.kernels.formats import HALF_TYPES, joined, split_into
from raywake.optim.state import REMAINDER
from raywake.training.optimization.combined import RunOptimizer
from raywake.training.optimization.torch_optimizer import TorchOptimizer
from raywake.training.optimization.update import Update, is_optimizer


class UnroundedWeights:
    """For the parameters of `module` that the updates train: the whole ones, or this rank's slices."""

    def __init__(self, module: nn.Module, updates: Sequence[Update]) -> None:
        self._named = named_parameters(module)
        self._optimizers: dict[Tensor, list[RunOptimizer]] = {}
        for optimizer in (part for update in updates for part in update.optimizer.parts.values()):
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                own = optimizer.masters.param_of(param) if isinstance(optimizer, TorchOptimizer) else param
                self._optimizers.setdefault(own, []).append(optimizer)
        for name, param in self._named.items():
            if param.dtype in HALF_TYPES and len(self._optimizers.get(param, ())) > 1:
                self._share(name, param)

    def _share(self, name: str, param: Tensor) -> None:
        """The last remainder that is made here is published, and each optimizer then takes that one."""
        made = [_remainder(optimizer, param) for optimizer in self._optimizers[param]]
        if len({item.dtype for item in made if item is not None}) > 1:
            raise InputError(
                f"optim.phases: several phases train the 16-bit weight {name}, and only some of them hold "
                "their state in int8. Set the same state for all."
            )
        remainders.share(param)
        for optimizer in self._optimizers[param]:
            _remainder(optimizer, param)

    @torch.no_grad()
    def put(self, weights: Mapping[str, Any], components: Mapping[str, Any]) -> bool:
        """After a load: take the parameters that were stored in another type again, without rounding them.

        `components` are a checkpoint's, with any remainders of `weights`. Returns whether there were such.
        """
        stored_remainders, has_any = _remainders_in(components), False
        for name, param in self._named.items():
            stored: Any = weights.get(name)
            if param not in self._optimizers or not _crosses_16_bits(stored, param):
                continue
            remainder = stored_remainders.get(name)
            if stored.dtype in HALF_TYPES and remainder is not None:
                stored = joined(stored, remainder)
            own = _remainder(self._optimizers[param][0], param)
            if own is None:
                param.copy_(stored)
            else:
                split_into(param, own, stored.to(param.device, torch.float32))
            has_any = True
        return has_any


def _crosses_16_bits(stored: Any, param: Tensor) -> bool:
    if not (isinstance(stored, Tensor) and stored.is_floating_point() and stored.shape == param.shape):
        return False
    return stored.dtype != param.dtype and (stored.dtype in HALF_TYPES or param.dtype in HALF_TYPES)


def _remainder(optimizer: RunOptimizer, param: Tensor) -> Tensor | None:
    if isinstance(optimizer, TorchOptimizer):
        return optimizer.masters.fit_remainder(param)
    return remainder_in(optimizer, param)


def _remainders_in(components: Mapping[str, Any]) -> dict[str, Tensor]:
    """By the parameter's name."""
    return {
        name: state[REMAINDER]
        for component, saved in components.items()
        if is_optimizer(component)
        for name, state in (*saved["parameters"].items(), *saved.get("remainders", {}).items())
        if REMAINDER in state
    }
