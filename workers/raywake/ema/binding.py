"""Keeps track of which tensors a model holds now, after `.to()`, a reload or a replaced layer."""

from typing import Any

from torch import Tensor, nn

from raywake.modules import saved_buffers, walk
from raywake.optim.kernels.watch import fingerprint


class Binding:
    """A model's parameters and saved buffers at one moment, by their plain names."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.buffers: set[str] = set()
        self._holders: list[dict[str, Any]] = []
        for module, _, prefix in walk(model):
            buffers = {prefix + name: module._buffers[name] for name in saved_buffers(module)}
            params = {prefix + name: param for name, param in module._parameters.items()}
            self.tensors |= {name: item for name, item in (params | buffers).items() if item is not None}
            self.buffers.update(buffers)
            self._holders += module._modules, module._parameters, module._buffers
        self._fingerprint = fingerprint(self._holders)
        aliases = [tensor.detach() for tensor in self.tensors.values()]  # these pin the memory
        self._alive = aliases, [list(holder.values()) for holder in self._holders]

    def is_current(self) -> bool:
        """Runs at every step, so it does not walk the model."""
        return fingerprint(self._holders) == self._fingerprint
