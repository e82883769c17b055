"""fp32 stand-ins for 16-bit weights, so that a torch optimizer does not drop their small updates."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from raywake.optim.kernels.formats import HALF_TYPES, StateFormat, joined, split_into
from raywake.optim.state import REMAINDER, can_be_compact, fit_remainder
from raywake.training.optimization.groups import Group


class MasterWeights:
    """The optimizer is given the masters, and the model keeps its own parameters.

    As with the fused optimizers, a weight's value is the parameter with its remainder. A master is filled
    from those before each use, so whatever else writes to the parameter is followed.

    Attributes:
        groups: for the optimizer: the given ones, with a master in the place of each 16-bit parameter.
        state: by the model's 16-bit parameters: each one's remainder, as a fused optimizer holds it.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        self._params: dict[Tensor, Tensor] = {}  # by master
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self.groups = [group | {"params": list(map(self._stand_in, group["params"]))} for group in groups]

    def _stand_in(self, param: Tensor) -> Tensor:
        if param.dtype not in HALF_TYPES or not can_be_compact(param):
            return param
        master = nn.Parameter(param.detach().float(), param.requires_grad)
        vars(master).update(vars(param))  # some optimizers read marks that a model leaves on its parameters
        self._params[master], self.state[param] = param, {}
        self.fit_remainder(param)
        return master

    def param_of(self, master: Tensor) -> Tensor:
        """The model's parameter, for any tensor of `groups`."""
        return self._params.get(master, master)

    def fit_remainder(self, param: Tensor) -> Tensor | None:
        return fit_remainder(self.state[param], param, StateFormat.FP32) if param in self.state else None

    def take_gradients(self) -> None:
        for master, param in self._params.items():
            if param.grad is not None:
                master.grad, param.grad = param.grad.float(), None

    @torch.no_grad()
    def read(self) -> None:
        """Fill the masters from the model."""
        for master, param in self._params.items():
            master.copy_(joined(param, self.state[param][REMAINDER]))

    @torch.no_grad()
    def write(self) -> None:
        """Give the model the masters' values."""
        for master, param in self._params.items():
            split_into(param, self.state[param][REMAINDER], master)
