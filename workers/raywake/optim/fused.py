"""The step that all fused optimizers share: the gradient norm, then one pass for everything else."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from raywake.errors import InputError, RaywakeError
from raywake.optim.kernels.dispatch import Dispatcher
from raywake.optim.kernels.table import MAX_AVERAGES, Algorithm, Group, Row, Scalar, conform, wide_dtype

if TYPE_CHECKING:
    from raywake.ema import EMA

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class FusedOptimizer(torch.optim.Optimizer):
    """After a step, `grad_norm` is the norm before clipping and `skipped` says if nothing moved.

    Gradients are only read: unlike `clip_grad_norm_`, a step leaves `.grad` as it was.
    """

    algorithm: ClassVar[Algorithm]
    # torch.amp.GradScaler then sets `grad_scale` and `found_inf`, and leaves the unscaling to `step`.
    _step_supports_amp_scaling = True
    grad_scale: Scalar | None
    found_inf: Scalar | None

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
        self._planned: tuple[Dispatcher, list[Tensor], object] | None = None
        self._good_layouts: object = None
        for ema in self.emas:
            ema._owned = True

    def _settings(self, group: dict[str, Any]) -> Group:
        raise NotImplementedError

    def _row(self, param: Tensor, group: dict[str, Any]) -> Row:
        """The parameter's row, with its state made if it has a gradient for the first time."""
        raise NotImplementedError

    def _moment(self, param: Tensor, key: str) -> Tensor:
        state = self.state[param]
        if state.get(key) is None:
            state[key] = torch.zeros_like(param, dtype=wide_dtype(param))
        elif state[key].shape != param.shape:
            shapes = f"{tuple(state[key].shape)}, but its parameter has {tuple(param.shape)}"
            raise InputError(f"The optimizer's {key} has shape {shapes}. Is the state from another model?")
        state[key] = conform(state[key], param, wide_dtype(param))
        return state[key]

    @property
    def grad_norm(self) -> Tensor:
        """The last unscaled gradient norm; NaN unless `max_grad_norm` or `skip_nonfinite` needed it."""
        return torch.as_tensor(self._norm)

    @property
    def skipped(self) -> Tensor:
        return torch.as_tensor(self._go) == 0

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [self._settings(group) for group in self.param_groups]
        params = [param for group in self.param_groups for param in group["params"]]
        grads = self._gradients(params)
        kernel, changed = self._plan(params, grads)
        kernel.take(grads)

        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        factor: Scalar = 1.0 if scale is None else 1 / _scalar(scale)
        go: Scalar = 1.0 if overflow is None else _scalar(overflow) == 0
        if self.max_grad_norm is not None or self.skip_nonfinite:
            self._norm = norm = kernel.sum_squares(factor) ** 0.5
            if self.skip_nonfinite:
                go = go * (norm < math.inf)
            if self.max_grad_norm is not None:
                clip = self.max_grad_norm / (norm + CLIP_EPSILON)
                factor = factor * (clip.clamp(max=1.0) if isinstance(clip, Tensor) else min(clip, 1.0))
        self._go = go
        kernel.update(groups, factor, [ema._advance(go) for ema in self.emas], go)
        # The kernels write through addresses, which autograd's check for changed inputs cannot see.
        torch.autograd.graph.increment_version(changed)
        return loss

    def _gradients(self, params: Sequence[Tensor]) -> list[Tensor | None]:
        """Each gradient, in its parameter's type and order in memory."""
        grads = [param.grad for param in params]
        layouts = [None if grad is None else (grad.layout, grad.dtype, grad.stride()) for grad in grads]
        if layouts == self._good_layouts:
            return grads
        if any(grad is not None and grad.layout != torch.strided for grad in grads):
            raise RaywakeError("Fused optimizers need dense gradients. Make embeddings with sparse=False.")
        fitted = [None if g is None else conform(g, p, p.dtype) for p, g in zip(params, grads, strict=True)]
        self._good_layouts = layouts if all(a is b for a, b in zip(fitted, grads, strict=True)) else None
        self._planned = None if self._lacks_state(params) else self._planned
        return fitted

    def _lacks_state(self, params: Sequence[Tensor]) -> bool:
        return any(param.grad is not None and not self.state.get(param) for param in params)

    def _signature(self, params: Sequence[Tensor]) -> object:
        """Changes whenever a table of addresses built earlier would be wrong."""
        states = self.state.values()
        return (
            [(len(group["params"]), bool(group.get("momentum"))) for group in self.param_groups],
            [param.data_ptr() for param in params],
            [item.data_ptr() for state in states for item in state.values() if isinstance(item, Tensor)],
            [ema._bind() for ema in self.emas],
        )

    def _plan(self, params: Sequence[Tensor], grads: list[Tensor | None]) -> tuple[Dispatcher, list[Tensor]]:
        if self._planned is None or self._planned[2] != self._signature(params):
            rows = []
            for index, group in enumerate(self.param_groups):
                for param in group["params"]:
                    active = param.grad is not None or self.state.get(param)
                    rows.append(self._row(param, group) if active else Row(param))
                    rows[-1].group = index
            changed = [param for param in params if param.requires_grad or param.grad is not None]
            for number, ema in enumerate(self.emas):
                ema._add_to(rows, number)
            self._good_layouts = None  # a parameter may have another layout now
            grads[:] = self._gradients(params)
            self._planned = Dispatcher(rows, len(self.emas), self.algorithm), changed, self._signature(params)
        return self._planned[:2]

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


def _scalar(value: Scalar) -> Scalar:
    """A float if reading it costs nothing, else a float64 that stays on its device."""
    return value.double().reshape(()) if isinstance(value, Tensor) and not value.is_cpu else float(value)
