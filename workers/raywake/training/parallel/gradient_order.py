"""Lays DDP's buckets out in the order in which gradients become ready, so that they leave during backward.

DDP sends its buckets strictly in turn, and assumes that gradients come in the reverse order of registration.
One early layer that is registered last then holds back all buckets until the backward pass ends. DDP's own
remedy does not work with unused parameters, and would start afresh after a resume. From three ranks up, the
layout decides the order of additions, so this one is observed once in a run and is part of its checkpoints.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn


class GradientOrder:
    def __init__(self, model: nn.Module, params: Mapping[str, nn.Parameter]) -> None:
        self._model, self._params = model, params
        self._ready: dict[str, None] = {}
        self._hooks = [
            param.register_post_accumulate_grad_hook(partial(self._note, name))
            for name, param in self._params.items()
        ]

    def _note(self, name: str, _: Tensor) -> None:
        self._ready.pop(name, None)  # the last micro-batch is the one that is exchanged
        self._ready[name] = None

    def stop_observing(self) -> list[str]:
        """The names of the parameters that have had a gradient, the earliest first."""
        for hook in self._hooks:
            hook.remove()
        return list(self._ready)

    def holders(self, ready: Sequence[str]) -> nn.ModuleList:
        """Modules that give DDP the parameters in the reverse of that order, if it meets them first."""
        position = {name: number for number, name in enumerate(ready)}
        names = sorted(self._params, key=lambda name: -position.get(name, len(ready)))
        # DDP expects a sparse gradient only from a parameter that it finds in its embedding layer.
        embeddings = {
            id(module.weight): module
            for module in self._model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        params = [self._params[name] for name in names]
        return nn.ModuleList(embeddings.get(id(param), nn.ParameterList([param])) for param in params)

    @contextmanager
    def all_trainable(self) -> Iterator[None]:
        """DDP leaves out for good a parameter that is frozen while it is built."""
        resting = [param for param in self._params.values() if not param.requires_grad]
        for param in resting:
            param.requires_grad_(True)
        try:
            yield
        finally:
            for param in resting:
                param.requires_grad_(False)
