"""Notices, in microseconds and without a host sync, when forward passes have changed the model."""

import torch
from torch import Tensor, nn

from raywake.modules import own_buffers, plain_modules
from raywake.optim.kernels.fingerprint import fingerprint
from raywake.optim.kernels.table import DTYPE_CODES, is_dense
from raywake.training.parallel.buffers import Buffers

PROBED_VALUES = 8


class SideEffects:
    """Looks at train and eval modes, at what is frozen, and at which tensors were replaced or written to.

    A write through `.data` leaves no mark in torch, so the weights' values are compared too: their norms in
    the first step, and after that a few values of each. On a GPU those are read only after a failure.

    Attributes:
        writes_weights: whether a forward pass has ever changed a parameter, as weight normalisation may.
    """

    def __init__(self, model: nn.Module, buffers: Buffers) -> None:
        self._modules, self._params = list(plain_modules(model).values()), list(model.parameters())
        self._buffers = buffers
        self._transient: list[Tensor] = []
        self._marks: object = None
        self._versions: list[int] = []
        self._norms: Tensor | None = None
        self._places: object = None
        self._probes: list[Tensor] = []  # views of the weights
        self._probed = torch.empty(0)
        self._is_first_step = True
        self.writes_weights = False

    def reset(self) -> None:
        """From now on `has_any` compares with the model as it is."""
        self._transient = [
            buffer
            for module in self._modules
            for name, buffer in own_buffers(module).items()
            if name in module._non_persistent_buffers_set and not buffer.is_inference()
        ]
        self._marks = self._present_marks()

    def before_forward(self) -> None:
        self._versions = [param._version for param in self._params]
        if (places := fingerprint([self._params])) != self._places:
            self._places, self._probes = places, [_probe(param) for param in self._params if _is_plain(param)]
        self._probed = self._probe_values()
        if self._is_first_step:
            self._is_first_step, self._norms = False, self._present_norms()

    def has_any(self) -> bool:
        """After the forward passes."""
        return self.has_written_weights(may_sync=False) or self.has_changed_marks()

    def has_changed_marks(self) -> bool:
        return self._present_marks() != self._marks

    def has_written_weights(self, may_sync: bool = True) -> bool:
        if self._norms is not None:
            self.writes_weights |= not torch.equal(self._norms, self._present_norms())
            self._norms = None
        self.writes_weights |= self._versions != [param._version for param in self._params]
        self.writes_weights |= fingerprint([self._params]) != self._places
        if may_sync or self._probed.is_cpu:
            self.writes_weights |= not torch.equal(self._probed, self._probe_values())
        return self.writes_weights

    def _probe_values(self) -> Tensor:
        """As bytes, so that a NaN equals itself."""
        return torch.cat(self._probes).view(torch.uint8) if self._probes else torch.empty(0)

    def _present_marks(self) -> object:
        return (
            [module.training for module in self._modules],
            [param.requires_grad for param in self._params],
            [buffer._version for buffer in self._transient],
            self._buffers.replacements(),
        )

    @torch.no_grad()
    def _present_norms(self) -> Tensor:
        """As bits, so that a NaN equals itself."""
        norms = [param.norm().float() for param in self._params if _is_plain(param)]
        return torch.stack(norms).view(torch.int32) if norms else torch.empty(0)


def _is_plain(param: Tensor) -> bool:
    is_ordinary = type(param) is nn.Parameter and param.layout == torch.strided
    return is_ordinary and param.dtype in DTYPE_CODES and is_dense(param) and param.numel() > 0


def _probe(param: Tensor) -> Tensor:
    count = min(PROBED_VALUES, param.numel())
    return param.detach().as_strided([count], [(param.numel() - 1) // max(1, count - 1)])
