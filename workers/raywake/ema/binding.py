"""Keeps track of which tensors a model holds now, after `.to()`, a reload or a replaced layer."""

from collections.abc import ValuesView
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from raywake.modules import saved_buffers, walk


class Binding:
    """A model's parameters and saved buffers at one moment, by their plain names."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.buffers: set[str] = set()
        self._views: list[ValuesView[Any]] = []
        for module, _, prefix in walk(model):
            buffers = {prefix + name: module._buffers[name] for name in saved_buffers(module)}
            params = {prefix + name: param for name, param in module._parameters.items()}
            self.tensors |= {name: item for name, item in (params | buffers).items() if item is not None}
            self.buffers.update(buffers)
            self._views += module._modules.values(), module._parameters.values(), module._buffers.values()
        self._held = self._contents()
        # Aliases pin the memory, so that an equal address means the same tensor.
        self._pinned = [tensor.detach() for tensor in self.tensors.values()]
        self._addresses = [tensor.data_ptr() for tensor in self._pinned]

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(filter(None, self._views)))

    def is_current(self) -> bool:
        """Runs at every step, so it does not walk the model."""
        held = self._contents()
        if len(held) != len(self._held) or not all(map(is_, held, self._held)):
            return False
        return [tensor.data_ptr() for tensor in self.tensors.values()] == self._addresses
