"""Any torch optimizer, behind the interface that the loop uses for the fused ones."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raywake.ema import EMA
from raywake.errors import InputError
from raywake.job import Job, import_object
from raywake.optim.fused import CLIP_EPSILON
from raywake.optim.kernels.table import Scalar

# These treat each element apart from the others, so they give the same on slices of a parameter.
ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)


def optimizer_class(job: Job) -> type[torch.optim.Optimizer]:
    """The class that `optim.name` gives the import path of, checked against the config's arguments."""
    config = job.config.optim
    path = config.name if ":" in config.name else ":".join(config.name.rsplit(".", 1))
    kind = import_object(path, "optim.name", job.paths.directory)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise InputError(f"optim.name: {config.name} is not a subclass of torch.optim.Optimizer.")
    strategy = job.config.workers.strategy
    if strategy != "ddp" and kind not in (getattr(torch.optim, name) for name in ELEMENTWISE):
        raise InputError(
            f"optim.name: {strategy} gives the optimizer flat slices of the parameters, which may not suit "
            f"{config.name}. Set workers.strategy=ddp, or use one of torch's {', '.join(ELEMENTWISE)}."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"optim.name: {config.name} needs a closure, which the loop does not give.")
    try:
        inspect.signature(kind).bind([], **config.arguments())
    except TypeError as error:
        raise InputError(
            f"optim: {config.name} {error}. Check the keys under optim and optim.args."
        ) from None
    return kind


class Unfused:
    """Unscales and clips with torch's operations, steps, and moves each average in a pass of its own."""

    grad_scale: Tensor
    found_inf: Tensor
    _total: Callable[[Scalar], Scalar] | None = None  # as in FusedOptimizer

    def __init__(
        self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None, emas: Sequence[EMA]
    ) -> None:
        self.inner, self._max_grad_norm, self._emas = optimizer, max_grad_norm, emas
        self._first_settings = copy.deepcopy(self._settings())
        self.grad_norm, self.skipped = torch.tensor(math.nan), torch.tensor(False)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    @torch.no_grad()
    def step(self) -> None:
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        for param in params:
            if param.grad.is_sparse:
                param.grad = param.grad.coalesce()
        grads = [param.grad.values() if param.grad.is_sparse else param.grad for param in params]
        scale = float(self.grad_scale)  # waits for a GPU, as the choice to skip must
        self.grad_norm = torch.nn.utils.get_total_norm(grads).double() / scale
        if self._total:
            self.grad_norm = torch.as_tensor(self._total(self.grad_norm.square()), dtype=torch.float64).sqrt()
        self.skipped = self.found_inf | ~self.grad_norm.isfinite()
        if self.skipped:
            return
        clip = min(1.0, (self._max_grad_norm or math.inf) / (float(self.grad_norm) + CLIP_EPSILON))
        if grads:
            torch._foreach_mul_(grads, clip / scale)
        self.inner.step()
        for ema in self._emas:
            ema.update()

    def zero_grad(self) -> None:
        self.inner.zero_grad()

    def group_state(self) -> list[dict[str, Any]]:
        """What the optimizer has changed in its groups, where some keep a part of their state."""
        pairs = zip(self._settings(), self._first_settings, strict=True)
        return [
            {key: item for key, item in now.items() if _differs(item, first.get(key))} for now, first in pairs
        ]

    def load_group_state(self, states: list[dict[str, Any]]) -> None:
        if any(states):
            if len(states) != len(self.param_groups):
                raise InputError(
                    "optim.groups: this optimizer keeps state in its groups, so they cannot change."
                )
            for group, state in zip(self.param_groups, states, strict=True):
                group.update(state)

    def _settings(self) -> list[dict[str, Any]]:
        left_out = "params", "lr"
        return [
            {key: item for key, item in group.items() if key not in left_out} for group in self.param_groups
        ]


def _differs(now: Any, first: Any) -> bool:
    return not callable(now) and (isinstance(now, Tensor) or now != first)
