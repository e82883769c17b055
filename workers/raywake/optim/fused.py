"""The step that all fused optimizers share: the gradient norm, then one pass for everything else."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from raywake.errors import InputError, RaywakeError
from raywake.optim.kernels.dispatch import Dispatcher
from raywake.optim.kernels.fingerprint import fingerprint, locate
from raywake.optim.kernels.table import (
    MAX_AVERAGES,
    Algorithm,
    Gradients,
    Group,
    Scalar,
    TensorEntry,
    match_layout,
    wide_dtype,
)

if TYPE_CHECKING:
    from raywake.ema import EMA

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
    good_layouts: object = None  # of gradients that the kernel can read as they are


class FusedOptimizer(torch.optim.Optimizer):
    """After a step, `grad_norm` is the norm before clipping and `skipped` says if nothing moved.

    Gradients are only read: unlike `clip_grad_norm_`, a step leaves `.grad` as it was.
    """

    algorithm: ClassVar[Algorithm]
    # torch.amp.GradScaler then sets `grad_scale` and `found_inf`, and leaves the unscaling to `step`.
    _step_supports_amp_scaling = True
    grad_scale: Scalar | None
    found_inf: Scalar | None
    _total: Callable[[Scalar], Scalar] | None = None  # sums over ranks, if each has a slice of the parameters

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        ema: "EMA | Iterable[EMA] | None",
        skip_nonfinite: bool,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be above 0, or None for no clipping; got {max_grad_norm}.")
        self.max_grad_norm = max_grad_norm
        self.skip_nonfinite = skip_nonfinite
        self.emas = [] if ema is None else list(ema) if isinstance(ema, Iterable) else [ema]
        if len(self.emas) > MAX_AVERAGES or len(set(map(id, self.emas))) < len(self.emas):
            raise InputError(f"ema takes at most {MAX_AVERAGES} averages, each of them once.")
        super().__init__(params, defaults)
        self._attach()

    def _attach(self) -> None:
        self._norm: Scalar = math.nan
        self._go: Scalar = 1.0
        self._plan: _Plan | None = None
        for ema in self.emas:
            ema._owned = True

    def _settings(self, group: dict[str, Any]) -> Group:
        raise NotImplementedError

    def _row(self, param: Tensor, group: dict[str, Any]) -> TensorEntry:
        """The parameter's row, with its state made if it has a gradient for the first time."""
        raise NotImplementedError

    def _moment(self, param: Tensor, key: str) -> Tensor:
        state = self.state[param]
        if state.get(key) is None:
            state[key] = torch.zeros_like(param, dtype=wide_dtype(param))
        elif state[key].shape != param.shape:
            shapes = f"{tuple(state[key].shape)}, but its parameter has {tuple(param.shape)}"
            raise InputError(f"The optimizer's {key} has shape {shapes}. Is the state from another model?")
        state[key] = match_layout(state[key], param, wide_dtype(param))
        return state[key]

    @property
    def grad_norm(self) -> Tensor:
        """The last unscaled gradient norm; NaN unless `max_grad_norm` or `skip_nonfinite` needed it."""
        return torch.as_tensor(self._norm)

    @property
    def skipped(self) -> Tensor:
        return torch.as_tensor(self._go) == 0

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

        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        factor: Scalar = 1.0 if scale is None else 1 / _scalar(scale)
        should_step: Scalar = 1.0 if overflow is None else _scalar(overflow) == 0
        if self.max_grad_norm is not None or self.skip_nonfinite:
            squares = kernel.sum_squares(factor)
            self._norm = norm = (self._total(squares) if self._total else squares) ** 0.5
            if self.skip_nonfinite:
                should_step = should_step * (norm < math.inf)
            if self.max_grad_norm is not None:
                clip = self.max_grad_norm / (norm + CLIP_EPSILON)
                factor = factor * (clip.clamp(max=1.0) if isinstance(clip, Tensor) else min(clip, 1.0))
        self._go = should_step
        lerp_weights = [
            ema._advance(should_step) if ema._counts(id(self), plan.params) else 0.0 for ema in self.emas
        ]
        kernel.update(groups, factor, lerp_weights, should_step)
        # The kernels write through addresses, which autograd's check for changed inputs cannot see.
        torch.autograd.graph.increment_version(plan.active)
        return loss

    def _fingerprint(self) -> object:
        """Changes whenever a table of addresses built earlier would be wrong."""
        tensors = fingerprint([*(group["params"] for group in self.param_groups), *self.state.values()])
        momenta = [bool(group.get("momentum")) for group in self.param_groups]
        return tensors, momenta, [ema._bind() for ema in self.emas]

    def _prepare(self) -> tuple[_Plan, Gradients]:
        """The plan and the gradients. In most steps nothing has changed, and no tensor is looked at twice."""
        plan = (
            self._plan if self._plan and self._plan.fingerprint == self._fingerprint() else self._new_plan()
        )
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
        rows, idle = [], set()
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param.grad is None and not self.state.get(param):
                    idle.add(id(param))
                rows.append(TensorEntry(param) if id(param) in idle else self._row(param, group))
                rows[-1].group = index
        params = [row.weight for row in rows]
        for number, ema in enumerate(self.emas):
            ema._add_to(rows, number)
        kernel = Dispatcher(rows, len(self.emas), self.algorithm)
        active = [param for param in params if id(param) not in idle]
        self._plan = _Plan(kernel, self._fingerprint(), params, active, idle)
        return self._plan

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, whose optimizer of the same name may have written the state."""
        for group in state_dict["param_groups"]:
            self._settings({**self.defaults, **group})
        super().load_state_dict(state_dict)
        # torch has cast the moments to each parameter's type, and shares memory with the source if it can.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = [param for group in self.param_groups for param in group["params"]]
        for key, param in zip(keys, params, strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor):
                    dtype = torch.float32 if name == "step" else wide_dtype(param)
                    self.state[param][name] = value.to(param.device, dtype, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_grad_norm", "skip_nonfinite", "emas")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()


def shard_gradient_norm(optimizer: FusedOptimizer, all_reduce_sum: Callable[[Scalar], Scalar]) -> None:
    """Make `optimizer` sum its squared gradient norm over ranks that each hold a shard of the parameters."""
    optimizer._total = all_reduce_sum


def _scalar(value: Scalar) -> Scalar:
    """A float if reading it costs nothing, else a float64 that stays on its device."""
    return value.double().reshape(()) if isinstance(value, Tensor) and not value.is_cpu else float(value)
