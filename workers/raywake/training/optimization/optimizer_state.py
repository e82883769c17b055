"""An optimizer's state as a checkpoint's component."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raywake.checkpoint.state_tree import map_tensors, tensors_in
from raywake.modules import named_parameters
from raywake.optim.fused import FusedOptimizer
from raywake.optim.state import REMAINDER
from raywake.training.optimization.master_weights import MasterWeights
from raywake.training.optimization.torch_optimizer import TorchOptimizer
from raywake.training.parallel.model_state import ReplicatedState


class OptimizerState:
    """All that the optimizer's own `state_dict` holds, with each parameter's state under its name.

    The groups' settings are left out, unless the optimizer has changed them: on resume the config's apply.
    """

    def __init__(
        self, optimizer: FusedOptimizer | TorchOptimizer, model_state: ReplicatedState, name: str
    ) -> None:
        self._model_state, self._name = model_state, name
        self._torch_optimizer = optimizer if isinstance(optimizer, TorchOptimizer) else None
        self._inner = optimizer.inner if isinstance(optimizer, TorchOptimizer) else optimizer
        named = named_parameters(model_state.module)
        names: dict[Tensor, str] = {param: name for name, param in reversed(named.items())}
        # In the order in which torch numbers them. Whether a parameter rests at some moment plays no part.
        own = [param for group in self._inner.param_groups for param in group["params"]]
        masters = self._torch_optimizer.masters if self._torch_optimizer else MasterWeights([])
        self._params = {names[masters.param_of(param)]: param for param in own}
        self._model_params = {name: masters.param_of(param) for name, param in self._params.items()}
        # A fused optimizer has the remainders of 16-bit weights in its own state.
        self._remainders = {
            name: masters.state[param] for name, param in self._model_params.items() if param in masters.state
        }

    def state_dict(self) -> dict[str, Any]:
        whole, names = dict(self._inner.state_dict()), dict(enumerate(self._params))
        entries = whole.pop("state") if _is_standard(whole) else {}
        parameters = {name: entries[number] for number, name in names.items() if entries.get(number)}
        saved = {
            "name": self._name,
            "parameters": self._model_state.moments_to_save(parameters),
            "groups": [],
        }
        if self._torch_optimizer is None:
            return saved
        saved |= self._torch_optimizer.state_dict(self._model_params)
        if self._remainders:
            saved["remainders"] = self._model_state.moments_to_save(self._remainders)
        if "state" in whole or "param_groups" not in whole:  # it has a form of its own
            return saved | {"verbatim": whole}
        del whole["param_groups"]
        return saved | {
            "shared": {key: item for key, item in entries.items() if key not in names},
            "rest": whole,
        }

    def select(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Read this worker's part of a state that was opened lazily."""
        by_parameter = saved.keys() & {"parameters", "remainders"}
        return {**saved, **{key: self._model_state.select_moments(saved[key]) for key in by_parameter}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """From what `select` gave."""
        stored = saved["parameters"]
        state = {number: stored[name] for number, name in enumerate(self._params) if name in stored}
        if "verbatim" in saved:
            self._inner.load_state_dict(self._on_device(saved["verbatim"], self._inner.state_dict()))
        else:
            fresh = self._inner.state_dict()
            rest = {"state": saved.get("shared", {}), **saved.get("rest", {})}
            whole = fresh | self._on_device(rest, fresh)
            self._inner.load_state_dict(whole | {"state": whole["state"] | state})
        if self._torch_optimizer is not None:
            kept = saved.get("remainders", {})
            for name in kept.keys() & self._remainders.keys():
                self._remainders[name][REMAINDER].copy_(kept[name][REMAINDER])
            # State that was saved for a 16-bit weight with no master stays in fp32, as torch has cast it.
            widened = self._remainders.keys() - kept.keys()
            self._restore_types({name: item for name, item in stored.items() if name not in widened})
            self._torch_optimizer.load_state_dict(saved, self._model_params)

    def _on_device(self, state: Any, fresh: Any) -> Any:
        """torch moves only the parameters' own state. The rest goes where a new optimizer has it, or else,
        unless it is a single number, to the parameters' device."""
        devices = {path: tensor.device for path, tensor in tensors_in(fresh).items()}
        device = next(iter(self._params.values())).device
        return map_tensors(
            state, lambda path, item: item.to(devices.get(path, device if item.ndim else "cpu"), copy=True)
        )

    def _restore_types(self, stored: Mapping[str, Any]) -> None:
        """torch casts each tensor to its parameter's type, and rebuilds strings and containers wrongly."""
        if type(self._inner).load_state_dict is not torch.optim.Optimizer.load_state_dict:
            return  # it knows best what its state_dict has packed
        for name in stored.keys() & self._params.keys():
            param = self._params[name]
            live = self._inner.state[param]
            live.update(_like(stored[name], tensors_in(live), param.device))


def _like(state: Any, loaded: Mapping[str, Tensor], device: torch.device) -> Any:
    """The stored state, with each tensor where torch has put its copy of it."""

    def restore(path: str, item: Tensor) -> Tensor:
        copy = loaded.get(path)
        if copy is not None and copy.dtype == item.dtype:
            return copy
        return item.to(device if copy is None else copy.device, copy=True)

    return map_tensors(state, restore)


def _is_standard(state: Mapping[str, Any]) -> bool:
    return isinstance(state.get("state"), Mapping) and "param_groups" in state
