"""fp32 stand-ins for 16-bit weights, so that a torch optimizer does not drop their small updates."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raywake.optim import remainders
from raywake.optim.kernels.formats import HALF_TYPES, joined, split_into
from raywake.optim.state import can_be_compact
from raywake.training.optimization.groups import Group


class _Weight(NamedTuple):
    param: Tensor  # the model's
    remainder: Tensor


class MasterWeights:
    """The optimizer is given the masters, and the model keeps its own parameters.

    As with the fused optimizers, a weight's value is the parameter with its remainder. A master is filled
    from those before each use, so whatever else writes to the parameter is followed.

    Attributes:
        groups: for the optimizer: the given ones, with a master in the place of each 16-bit parameter.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        self._weights: dict[Tensor, _Weight] = {}  # by master
        self.groups = [group | {"params": list(map(self._stand_in, group["params"]))} for group in groups]

    def _stand_in(self, param: Tensor) -> Tensor:
        if param.dtype not in HALF_TYPES or not can_be_compact(param):
            return param
        master = nn.Parameter(param.detach().float(), param.requires_grad)
        vars(master).update(vars(param))  # some optimizers read marks that a model leaves on its parameters
        self._weights[master] = _Weight(param, torch.zeros_like(param, dtype=torch.int16))
        remainders.publish(*self._weights[master])
        return master

    def param_of(self, master: Tensor) -> Tensor:
        """The model's parameter, for any tensor of `groups`."""
        return self._weights[master].param if master in self._weights else master

    def remainder_of(self, master: Tensor) -> Tensor | None:
        return self._weights[master].remainder if master in self._weights else None

    def take_gradients(self) -> None:
        for master, (param, _) in self._weights.items():
            if param.grad is not None:
                master.grad, param.grad = param.grad.float(), None

    @torch.no_grad()
    def read(self) -> None:
        """Fill the masters from the model."""
        for master, weight in self._weights.items():
            master.copy_(joined(*weight))

    @torch.no_grad()
    def write(self) -> None:
        """Give the model the masters' values."""
        for master, weight in self._weights.items():
            split_into(*weight, master)

    def remainders(self) -> list[Tensor]:
        return [weight.remainder for weight in self._weights.values()]
