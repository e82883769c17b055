"""AdamW, Adam and SGD, with torch's arguments, defaults and `state_dict`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from raywake.errors import InputError
from raywake.optim.averaging import Average
from raywake.optim.fused import FusedOptimizer
from raywake.optim.kernels.formats import StateName
from raywake.optim.kernels.table import Algorithm, Group, TensorEntry


def _check(group: dict[str, Any], unsupported: Iterable[str]) -> None:
    for key in ("lr", "eps", "weight_decay", "momentum"):
        if not group.get(key, 0) >= 0:
            raise InputError(f"{key} must be 0 or more; got {group[key]}.")
    for key in unsupported:
        if group.get(key):
            raise InputError(f"Fused optimizers have no {key}. Use torch's optimizer, and ema.update().")


def _check_options(options: dict[str, Any], own: str) -> None:
    """Check torch's other arguments: its choice of kernel is ignored, and the rest must be off."""
    unsupported = own, "maximize", "capturable", "differentiable"
    if unknown := options.keys() - {"foreach", "fused", *unsupported}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    _check(options, unsupported)


class Adam(FusedOptimizer):
    """Adam, fused with unscaling, clipping and weight averages.

    Beyond torch's arguments:
        max_grad_norm: clips the norm of all gradients together.
        ema: one `EMA` or several, which every step then updates.
        skip_nonfinite: a step whose gradient norm is infinite or NaN changes nothing.
        state: "bf16" and "int8" hold the moments in fewer bytes, and "int8" the averages too.
    """

    algorithm = Algorithm.ADAM
    _decoupled = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        ema: Average | Iterable[Average] | None = None,
        skip_nonfinite: bool = False,
        state: StateName = "fp32",
        **torch_options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults["decoupled_weight_decay"] = torch_options.pop("decoupled_weight_decay", self._decoupled)
        _check_options(torch_options, "amsgrad")
        self._settings(defaults)
        super().__init__(params, defaults, max_grad_norm, ema, skip_nonfinite, state)

    def _settings(self, group: dict[str, Any]) -> Group:
        _check(group, ("amsgrad", "maximize"))
        beta1, beta2 = map(float, group["betas"])
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise InputError(f"betas must each be at least 0 and below 1; got {group['betas']}.")
        decay = float(group["weight_decay"])
        if self._decoupled or group.get("decoupled_weight_decay"):
            return Group(float(group["lr"]), beta1, beta2, float(group["eps"]), decoupled=decay)
        return Group(float(group["lr"]), beta1, beta2, float(group["eps"]), l2=decay)

    def _entry(self, param: Tensor, group: dict[str, Any]) -> TensorEntry:
        step = self._counter(param)
        first, second = self._moment(param, "exp_avg"), self._moment(param, "exp_avg_sq")
        return TensorEntry(param, first=first, second=second, step=step)


class AdamW(Adam):
    """Adam with decoupled weight decay. See `Adam` for the arguments beyond torch's."""

    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        ema: Average | Iterable[Average] | None = None,
        skip_nonfinite: bool = False,
        state: StateName = "fp32",
        **torch_options: Any,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            max_grad_norm=max_grad_norm,
            ema=ema,
            skip_nonfinite=skip_nonfinite,
            state=state,
            **torch_options,
        )


class SGD(FusedOptimizer):
    """SGD with optional momentum. See `Adam` for the arguments beyond torch's."""

    algorithm = Algorithm.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        max_grad_norm: float | None = None,
        ema: Average | Iterable[Average] | None = None,
        skip_nonfinite: bool = False,
        state: StateName = "fp32",
        **torch_options: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        defaults["dampening"] = 0  # torch's SGD needs the key in a state that it loads
        _check_options(torch_options, "dampening")
        if nesterov and not momentum:
            raise InputError("nesterov needs a momentum above 0.")
        self._settings(defaults)
        super().__init__(params, defaults, max_grad_norm, ema, skip_nonfinite, state)

    def _settings(self, group: dict[str, Any]) -> Group:
        _check(group, ("dampening", "maximize"))
        lr, momentum, decay = (float(group[key]) for key in ("lr", "momentum", "weight_decay"))
        return Group(lr, momentum, l2=decay, nesterov=float(group["nesterov"]))

    def _entry(self, param: Tensor, group: dict[str, Any]) -> TensorEntry:
        momentum = self._moment(param, "momentum_buffer") if group["momentum"] else None
        step = self._counter(param) if self._state_format else None  # for the noise of the rounding
        return TensorEntry(param, first=momentum, step=step)
