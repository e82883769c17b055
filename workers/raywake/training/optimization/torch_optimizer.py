"""Any torch optimizer, behind the interface that the loop uses for the fused ones."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from raywake.checkpoint.state_tree import map_tensors, tensors_in
from raywake.ema import EMA
from raywake.errors import InputError
from raywake.optim.fused import CLIP_EPSILON
from raywake.optim.kernels.table import Scalar
from raywake.optim.state import REMAINDER
from raywake.training.optimization.master_weights import MasterWeights
from raywake.training.optimization.nested_optimizers import NestedOptimizers

TRAINED_WEIGHTS = "trained_weights"  # in the state of an optimizer with train and eval modes
WATCHED_STEPS = 3  # at a run's start, in which an optimizer may first set its own rate


class TorchOptimizer:
    """Unscales and clips with torch's operations, steps, and moves each average in a pass of its own."""

    grad_scale: Tensor
    found_inf: Tensor
    all_reduce_sum: Callable[[Scalar], Scalar] | None = None  # set if the gradients are sharded
    warn: Callable[[str], None] | None = None  # tells the user, once

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        masters: MasterWeights,
        max_grad_norm: float | None,
        emas: Sequence[EMA],
        is_scheduled: bool,
    ) -> None:
        self.inner, self._max_grad_norm, self._emas = optimizer, max_grad_norm, emas
        self.masters, self.is_scheduled = masters, is_scheduled
        self._nested = NestedOptimizers(optimizer)
        self._first_settings = copy.deepcopy(self._settings())
        self.grad_norm, self.skipped = torch.tensor(math.nan), torch.tensor(False)
        self.sets_own_rate = False
        self.used_rate: float | None = None  # in the last step, if it sets its own
        self._steps_to_watch = WATCHED_STEPS
        self.has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        if self.has_modes:
            optimizer.train()  # type: ignore[attr-defined]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    def squared_norm(self) -> Tensor:
        """Of the optimizer's own gradients, without `grad_scale`."""
        return self._norm(self._gradients()).square()

    def _gradients(self) -> list[Tensor]:
        self.masters.take_gradients()
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        for param in params:
            if param.grad.is_sparse:
                param.grad = param.grad.coalesce()
        return [param.grad.values() if param.grad.is_sparse else param.grad for param in params]

    def _norm(self, grads: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(grads).double() / float(self.grad_scale)

    @torch.no_grad()
    def step(self, joint_squares: Scalar | None = None) -> None:
        """`joint_squares` is the squared norm of several optimizers' gradients, to clip or skip by."""
        grads = self._gradients()
        scale = float(self.grad_scale)  # waits for a GPU, as the choice to skip must
        if joint_squares is None and self.all_reduce_sum:
            joint_squares = self.all_reduce_sum(self._norm(grads).square())
        if joint_squares is None:
            self.grad_norm = self._norm(grads)
        else:
            self.grad_norm = torch.as_tensor(joint_squares, dtype=torch.float64).sqrt()
        self.skipped = self.found_inf | ~self.grad_norm.isfinite()
        if self.skipped:
            return
        clip = min(1.0, (self._max_grad_norm or math.inf) / (float(self.grad_norm) + CLIP_EPSILON))
        if grads:
            torch._foreach_mul_(grads, clip / scale)
        self.masters.read()
        self._step_inner()
        self.masters.write()
        self._check_nested_rates()
        self.move_averages()

    def move_averages(self) -> None:
        for ema in self._emas:
            ema.update()

    def zero_grad(self) -> None:
        self.inner.zero_grad()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The parameters are those to evaluate and save, which a schedule-free optimizer keeps apart from
        those that it trains. Its way back rounds, so afterwards they are put back bit for bit."""
        if not self.has_modes:
            yield
            return
        params = [self.masters.param_of(param) for group in self.param_groups for param in group["params"]]
        params += [state[REMAINDER] for state in self.masters.state.values()]
        trained = [param.detach().clone() for param in params]
        self.masters.read()
        self.inner.eval()  # type: ignore[attr-defined]
        self.masters.write()
        try:
            yield
        finally:
            self.inner.train()  # type: ignore[attr-defined]
            for param, value in zip(params, trained, strict=True):
                param.detach().copy_(value)

    def state_dict(self, params: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the optimizer has changed in its groups, and its like. `params` are its own, by name."""
        pairs = zip(self._settings(), self._first_settings, strict=True)
        groups = [
            {key: item for key, item in now.items() if _differs(item, first.get(key))} for now, first in pairs
        ]
        state: dict[str, Any] = {"groups": groups}
        if self.sets_own_rate:
            state["rates"] = [group["lr"] for group in self.param_groups]
        if schedulers := self._schedulers():
            state["schedulers"] = {name: scheduler.state_dict() for name, scheduler in schedulers.items()}
        if nested := self._nested.state_dict():
            state["nested"] = nested
        if self.has_modes:
            state[TRAINED_WEIGHTS] = dict(params)
        return state

    def load_state_dict(self, state: Mapping[str, Any], params: Mapping[str, Tensor]) -> None:
        groups, self._steps_to_watch = state["groups"], 0
        if "rates" in state:
            self.sets_own_rate = True
            groups = [group | {"lr": rate} for group, rate in zip(groups, state["rates"], strict=True)]
        if any(groups):
            if len(groups) != len(self.param_groups):
                raise InputError(
                    "optim.groups: this optimizer keeps state in its groups, so they cannot change."
                )
            for group, own in zip(self.param_groups, groups, strict=True):
                group.update(map_tensors(own, lambda _, item, group=group: _beside(item, group)))  # type: ignore[misc]
        self._nested.load_state_dict(state.get("nested", {}))
        for name, scheduler in self._schedulers().items():
            if name in state.get("schedulers", {}):
                scheduler.load_state_dict(state["schedulers"][name])
        for name, value in state.get(TRAINED_WEIGHTS, {}).items():
            params[name].detach().copy_(value)

    def _step_inner(self) -> None:
        """Notices an optimizer that sets its own rate, and finds the one that it uses."""
        before, watch = self._rates(), _RateAtUpdate(self._rates)
        with watch if self.sets_own_rate or self._steps_to_watch else nullcontext():
            self.inner.step()
        self._steps_to_watch = max(0, self._steps_to_watch - 1)
        self.sets_own_rate |= self._rates() != before
        if self.sets_own_rate and self.is_scheduled:
            raise InputError(
                f"optim.name: {type(self.inner).__name__} sets its own learning rate, which a schedule "
                "would overwrite. Set optim.schedule=constant and optim.warmup=0, with no build_scheduler()."
            )
        self.used_rate = (watch.rates or before)[0] if self.sets_own_rate else None

    def _check_nested_rates(self) -> None:
        if self.warn is not None and self._nested.ignore_the_rate():
            self.warn(
                f"optim.name: the schedule sets the rate in the param_groups of {type(self.inner).__name__}, "
                "which does not pass it on to the optimizers that it wraps. So train/lr is not their rate. "
                "Make their groups its own, or copy the rate in its step()."
            )
            self.warn = None

    def _rates(self) -> list[Any]:
        return [None if group["lr"] is None else float(group["lr"]) for group in self.param_groups]

    def _schedulers(self) -> dict[str, LRScheduler]:
        return {name: item for name, item in vars(self.inner).items() if isinstance(item, LRScheduler)}

    def _settings(self) -> list[dict[str, Any]]:
        left_out = "params", "lr"
        return [
            {key: item for key, item in group.items() if key not in left_out} for group in self.param_groups
        ]


class _RateAtUpdate(TorchFunctionMode):
    """Reads the rates at a step's first in-place operation: some set theirs before that, and some after."""

    def __init__(self, read: Callable[[], list[Any]]) -> None:
        self._read = read
        self.rates: list[Any] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if self.rates is None and (
            name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        ):
            self.rates = self._read()
        return function(*args, **(kwargs or {}))


def _beside(tensor: Tensor, group: Mapping[str, Any]) -> Tensor:
    """A copy, on the parameters' device unless it is a single number."""
    return tensor.to(group["params"][0].device if tensor.ndim else "cpu", copy=True)


def _differs(now: Any, first: Any) -> bool:
    return not callable(now) and (bool(tensors_in(now)) or isinstance(now, np.ndarray) or now != first)
