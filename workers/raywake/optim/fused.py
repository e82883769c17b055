"""The step that all fused optimizers share: the gradient norm, then one pass for everything else."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from raywake.errors import InputError, RaywakeError
from raywake.optim import remainders
from raywake.optim.averaging import Average, tracker_of
from raywake.optim.kernels.dispatch import Dispatcher
from raywake.optim.kernels.fingerprint import fingerprint, locate
from raywake.optim.kernels.formats import HALF_TYPES, Packed, StateFormat, StateName
from raywake.optim.kernels.table import (
    MAX_AVERAGES,
    Algorithm,
    Gradients,
    Group,
    Move,
    Scalar,
    TensorEntry,
    match_layout,
    wide_dtype,
)
from raywake.optim.quick_start import QuickStartOptimizer
from raywake.optim.state import (
    MOMENTS,
    REMAINDER,
    can_be_compact,
    exported,
    fit_remainder,
    fitted_moment,
    state_format,
)

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_GLOBAL_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


@dataclass
class _Plan:
    """A kernel with its table, and what must stay the same for that table to hold."""

    kernel: Dispatcher
    fingerprint: object
    params: list[Tensor]
    active: list[Tensor]
    idle: set[int]  # the ids of parameters that have had no gradient yet, and so have no state
    good_layouts: object = None  # gradient layouts that the kernel can read without a copy


class FusedOptimizer(QuickStartOptimizer):
    """The base of Adam, AdamW and SGD.

    After a step, `grad_norm` is the norm before clipping and `skipped` says if nothing moved.

    Gradients are only read: unlike `clip_grad_norm_`, a step leaves `.grad` as it was.
    """

    algorithm: ClassVar[Algorithm]
    # torch.amp.GradScaler then sets `grad_scale` and `found_inf`, and leaves the unscaling to `step`.
    _step_supports_amp_scaling = True
    grad_scale: Scalar | None
    found_inf: Scalar | None
    _all_reduce_sum: Callable[[Scalar], Scalar] | None = None  # see `shard_gradient_norm`
    _state_format = StateFormat.FP32
    _joint_squares: Scalar | None = None  # see `step_with_norm`

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        ema: Average | Iterable[Average] | None,
        skip_nonfinite: bool,
        state: StateName = "fp32",
    ) -> None:
        self._state_format = state_format(state)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be above 0, or None for no clipping; got {max_grad_norm}.")
        self.max_grad_norm = max_grad_norm
        self.skip_nonfinite = skip_nonfinite
        self.emas: list[Average] = []
        if ema is not None:
            self.emas = list(ema) if isinstance(ema, Iterable) else [ema]
        if len(self.emas) > MAX_AVERAGES or len(set(map(id, self.emas))) < len(self.emas):
            raise InputError(f"ema takes at most {MAX_AVERAGES} averages, each of them once.")
        super().__init__(params, defaults)
        self._attach()

    def _attach(self) -> None:
        self._norm: Scalar = math.nan
        self._should_step: Scalar = 1.0
        self._plan: _Plan | None = None
        self._trackers = [tracker_of(ema) for ema in self.emas]
        for tracker in self._trackers:
            tracker.owned = True
            tracker.set_compact(self._state_format == StateFormat.INT8)

    def _settings(self, group: dict[str, Any]) -> Group:
        raise NotImplementedError

    def _entry(self, param: Tensor, group: dict[str, Any]) -> TensorEntry:
        """The parameter's entry, with its state made if it has a gradient for the first time."""
        raise NotImplementedError

    def _format_for(self, param: Tensor) -> StateFormat:
        return self._state_format if can_be_compact(param) else StateFormat.FP32

    def _moment(self, param: Tensor, key: str) -> Tensor | Packed:
        state = self.state[param]
        state[key] = fitted_moment(state.get(key), key, param, self._format_for(param))
        return state[key]

    def _counter(self, param: Tensor) -> Tensor:
        state = self.state[param]
        state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=param.device)
        return state["step"]

    @property
    def grad_norm(self) -> Tensor:
        """The last unscaled gradient norm; NaN unless `max_grad_norm` or `skip_nonfinite` needed it."""
        return torch.as_tensor(self._norm)

    @property
    def skipped(self) -> Tensor:
        return torch.as_tensor(self._should_step) == 0

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Torch's wrapper takes a tenth of a small model's step, so it runs only for a hook or a profiler."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
            return (observed if hooks or torch.autograd._profiler_enabled() else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [self._settings(group) for group in self.param_groups]
        plan, grads = self._prepare()
        kernel = plan.kernel
        kernel.take(grads)

        scale = getattr(self, "grad_scale", None)
        overflow = getattr(self, "found_inf", None)
        factor: Scalar = 1.0 if scale is None else 1 / _scalar(scale)
        should_step: Scalar = 1.0 if overflow is None else _scalar(overflow) == 0
        if self.max_grad_norm is not None or self.skip_nonfinite:
            squares = self._joint_squares
            if squares is None:
                squares = kernel.sum_squares(factor)
                if self._all_reduce_sum is not None:
                    squares = self._all_reduce_sum(squares)
            self._norm = norm = squares**0.5
            if self.skip_nonfinite:
                should_step = should_step * (norm < math.inf)  # no branch: it may be on a GPU
            if self.max_grad_norm is not None:
                clip = self.max_grad_norm / (norm + CLIP_EPSILON)
                factor = factor * (clip.clamp(max=1.0) if isinstance(clip, Tensor) else min(clip, 1.0))
        self._should_step = should_step
        moves = [
            tracker.advance(should_step) if tracker.is_new_step(id(self), plan.params) else Move(0.0)
            for tracker in self._trackers
        ]
        kernel.update(groups, factor, moves, should_step)
        # The kernels write through addresses, which autograd's check for changed inputs cannot see.
        torch.autograd.graph.increment_version(plan.active)
        for tracker in self._trackers:
            tracker.changed()
        return loss

    def _fingerprint(self) -> object:
        """A value that changes whenever a table of addresses built earlier would be wrong."""
        tensors = fingerprint([*(group["params"] for group in self.param_groups), *self.state.values()])
        momenta = [bool(group.get("momentum")) for group in self.param_groups]
        averages = [(tracker.bind(), remainders.changes()) for tracker in self._trackers]
        return tensors, momenta, [*self.emas], averages

    def _prepare(self) -> tuple[_Plan, Gradients]:
        """The plan and the gradients. In most steps nothing has changed, and no tensor is looked at twice."""
        plan = self._plan
        if plan is None or plan.fingerprint != self._fingerprint():
            plan = self._new_plan()
        grads = [param.grad for param in plan.params]
        addresses, layouts = locate(grads)
        if layouts == plan.good_layouts:
            return plan, Gradients(grads, addresses)
        pairs = list(zip(plan.params, grads, strict=True))
        if any(grad is not None and grad.layout != torch.strided for grad in grads):
            raise RaywakeError("Fused optimizers need dense gradients. Make embeddings with sparse=False.")
        if any(grad is not None and id(param) in plan.idle for param, grad in pairs):
            plan = self._new_plan()
        fitted = [None if grad is None else match_layout(grad, param, param.dtype) for param, grad in pairs]
        if all(map(operator.is_, fitted, grads)):
            plan.good_layouts = layouts
        return plan, Gradients.of(fitted)

    @torch.no_grad()
    def _new_plan(self) -> _Plan:
        entries: list[TensorEntry] = []
        idle: set[int] = set()
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param.grad is None and not self.state.get(param):
                    idle.add(id(param))
                entry = TensorEntry(param) if id(param) in idle else self._entry(param, group)
                entry.group = index
                if id(param) not in idle:
                    entry.remainder = fit_remainder(self.state[param], param, self._format_for(param))
                entries.append(entry)
        params = [entry.weight for entry in entries]
        self._trackers = [tracker_of(ema) for ema in self.emas]
        for number, tracker in enumerate(self._trackers):
            tracker.add_to(entries, number)
        kernel = Dispatcher(entries, len(self.emas), self.algorithm)
        active = [param for param in params if id(param) not in idle]
        self._plan = _Plan(kernel, self._fingerprint(), params, active, idle)
        return self._plan

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Moments in int8 are given as bf16 copies, which hold them exactly."""
        whole = super().state_dict()
        if self._state_format == StateFormat.INT8:
            own = whole["state"].items()
            whole["state"] = {
                key: {name: exported(item) for name, item in state.items()} for key, state in own
            }
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state from this class, or from torch's optimizer of the same name."""
        for group in state_dict["param_groups"]:
            self._settings({**self.defaults, **group})
        super().load_state_dict(state_dict)
        # torch has cast the moments to each parameter's type, and shares memory with the source if it can.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = [param for group in self.param_groups for param in group["params"]]
        for key, param in zip(keys, params, strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor):
                    dtype = {"step": torch.float32, REMAINDER: value.dtype}.get(name, wide_dtype(param))
                    self.state[param][name] = value.to(param.device, dtype, copy=True)
                    if name in MOMENTS and value.shape == param.shape:  # else the next step says so
                        self._moment(param, name)
            if key in state_dict["state"]:
                fit_remainder(self.state[param], param, self._format_for(param), is_loaded=True)

    def __getstate__(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("max_grad_norm", "skip_nonfinite", "emas", "_state_format")
        }
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()


def remainder_in(optimizer: FusedOptimizer, param: Tensor) -> Tensor | None:
    """That of a 16-bit parameter, even before the first step."""
    if param.dtype not in HALF_TYPES:
        return None
    return fit_remainder(optimizer.state[param], param, optimizer._format_for(param))


def shard_gradient_norm(optimizer: FusedOptimizer, all_reduce_sum: Callable[[Scalar], Scalar]) -> None:
    """Make `optimizer` sum its squared gradient norm over ranks that each hold a shard of the parameters."""
    optimizer._all_reduce_sum = all_reduce_sum


def squared_norm(optimizer: FusedOptimizer) -> Scalar:
    """The square of the norm of the optimizer's own gradients, without `grad_scale`."""
    plan, grads = optimizer._prepare()
    plan.kernel.take(grads)
    scale = optimizer.grad_scale
    return plan.kernel.sum_squares(1.0 if scale is None else 1 / _scalar(scale))


def step_with_norm(optimizer: FusedOptimizer, squares: Scalar) -> None:
    """Clip, or skip, by this squared norm, which is that of several optimizers' gradients together."""
    optimizer._joint_squares = squares
    try:
        optimizer.step()
    finally:
        optimizer._joint_squares = None


def _scalar(value: Scalar) -> Scalar:
    """A float if reading it costs nothing, else a float64 that stays on its device."""
    return value.double().reshape(()) if isinstance(value, Tensor) and not value.is_cpu else float(value)
