"""Keeps track of which tensors a model holds now, after `.to()`, a reload or a replaced layer."""

from typing import Any

from torch import Tensor, nn

from raywake.ema.buffers import derived_buffers
from raywake.modules import is_dense, own_parameters, saved_buffers, walk
from raywake.optim.kernels.fingerprint import fingerprint


class ModelTensors:
    """A model's parameters and saved buffers at one moment, by their plain names.

    Attributes:
        buffers: the names in `tensors` that are buffers'. Sparse ones are left out, and so never averaged.
        derived: the names of buffers whose average would mean nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.buffers: set[str] = set()
        self.derived: set[str] = set()
        self._holders: list[dict[str, Any]] = []
        for module, _, prefix in walk(model):
            buffers = {prefix + name: item for name, item in saved_buffers(module).items() if is_dense(item)}
            self.tensors |= {prefix + name: param for name, param in own_parameters(module).items()}
            self.tensors |= buffers
            self.buffers.update(buffers)
            self.derived.update(prefix + name for name in derived_buffers(module))
            self._holders += module._modules, module._parameters, module._buffers
        self._fingerprint = fingerprint(self._holders)
        aliases = [tensor.detach() for tensor in self.tensors.values()]  # these pin the memory
        self._alive = aliases, [list(holder.values()) for holder in self._holders]

    def is_current(self) -> bool:
        """Whether the model still holds these tensors. It runs at every step, so it walks no modules."""
        return fingerprint(self._holders) == self._fingerprint
