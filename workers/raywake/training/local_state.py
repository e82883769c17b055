"""The state that is each worker's own, and that the model's `state_dict` on rank 0 does not hold."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from raywake.checkpoint.state_tree import host_copy, map_tensors, pack, tensors_in
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.job import overrides
from raywake.modules import (
    buffer_places,
    named_parameters,
    own_buffers,
    plain_modules,
    set_buffer,
)
from raywake.task import Task


class LocalState:
    """The task's own state, and how training has changed the model: what rests, what is in eval mode, and
    the buffers that are not persistent. Only what differs from the model as it was built is kept.

    `unshared` gives the persistent buffers that are not rank 0's.
    """

    def __init__(
        self, task: Task, model: nn.Module, unshared: Callable[[], Mapping[str, Tensor]] = dict
    ) -> None:
        self._task, self._model, self._unshared = task, model, unshared
        self._modes = {prefix: module.training for prefix, module in plain_modules(model).items()}
        self._trainable = [name for name, param in named_parameters(model).items() if param.requires_grad]
        self._declared = set(buffer_places(model))
        self._digests = {key: digest(buffer) for key, buffer in self._transient().items()}

    def state_dict(self) -> dict[str, Any]:
        """A copy on the host. It is empty for most tasks."""
        modules, params = plain_modules(self._model), named_parameters(self._model)
        modes = {prefix: module.training for prefix, module in modules.items()}
        transient = {key: item for key, item in self._transient().items() if self._has_changed(key, item)}
        state: dict[str, Any] = {
            "modes": {prefix: mode for prefix, mode in modes.items() if mode != self._modes.get(prefix)},
            "resting": [
                name for name in self._trainable if name in params and not params[name].requires_grad
            ],
            "transient_buffers": transient,
            "late_buffers": [key for key in buffer_places(self._model) if key not in self._declared],
        }
        if self._task.context.rank:  # rank 0's are in the weights
            state["buffers"] = self._unshared()
            state["extra_state"] = {
                prefix: module.get_extra_state() for prefix, module in modules.items() if _has_extra(module)
            }
        state = {name: part for name, part in state.items() if part}
        if overrides(type(self._task), "state_dict"):
            own = self._task.state_dict()
            state["task"] = {"state": own, "on_gpu": _gpu_paths(own)}
        return host_copy(state, "")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        modules, params = plain_modules(self._model), named_parameters(self._model)
        for prefix, mode in (self._modes | state.get("modes", {})).items():
            if prefix in modules:
                modules[prefix].training = mode
        resting = set(state.get("resting", ()))
        for name in params.keys() & self._trainable:
            params[name].requires_grad_(name not in resting)
        for kind in ("buffers", "transient_buffers"):
            for key, value in state.get(kind, {}).items():
                prefix, name = _split(key)
                if prefix in modules:
                    set_buffer(modules[prefix], name, value, self._task.context.device)
                    if kind == "transient_buffers":
                        modules[prefix]._non_persistent_buffers_set.add(name)
        for prefix, extra in state.get("extra_state", {}).items():
            modules[prefix].set_extra_state(extra)
        if "task" in state:
            self._load_task(**state["task"])

    def _load_task(self, state: Any, on_gpu: list[str]) -> None:
        """A tensor goes to the device if it was on a GPU, or if the task has it on one now."""
        task = self._task
        if not overrides(type(task), "load_state_dict"):
            raise InputError("The checkpoint holds the task's state, but the task has no load_state_dict().")
        device = task.context.device
        moved = set(on_gpu) | set(_gpu_paths(task.state_dict()) if device.type != "cpu" else ())
        task.load_state_dict(
            map_tensors(state, lambda path, item: item.to(device if path in moved else "cpu", copy=True))
        )

    def extra_state_keys(self) -> list[str]:
        """The keys in the model's `state_dict` of what `get_extra_state` gives."""
        modules = plain_modules(self._model).items()
        return [f"{prefix}_extra_state" for prefix, module in modules if _has_extra(module)]

    def _transient(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in plain_modules(self._model).items()
            for name, buffer in own_buffers(module).items()
            if name in module._non_persistent_buffers_set
        }

    def _has_changed(self, key: str, buffer: Tensor) -> bool:
        return digest(buffer) != self._digests.get(key)


class WorkerStates:
    """A checkpoint's component that holds each worker's `LocalState`."""

    def __init__(self, local: LocalState, ranks: Ranks) -> None:
        self._local, self._ranks = local, ranks
        self._gathered: list[dict[str, Any]] = []

    def gather(self) -> None:
        """Take the states as they are now, for the saves that follow. A collective."""
        self._gathered = self._ranks.gather(self._local.state_dict())

    def state_dict(self) -> list[dict[str, Any]]:
        return self._gathered if any(self._gathered) else []

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """At another worker count, all get the state of rank 0."""
        own = self._ranks.rank if len(states) == self._ranks.size else 0
        self._local.load_state_dict(states[own] if states else {})


def declare_late_buffers(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Before the weights are loaded: make room for the buffers that training has added to the model."""
    modules = plain_modules(model)
    for prefix, name in map(_split, state.get("late_buffers", ())):
        if prefix in modules and not hasattr(modules[prefix], name):
            modules[prefix].register_buffer(name, None)


def _split(key: str) -> tuple[str, str]:
    """A key's prefix, as `plain_modules` has it, and the rest."""
    head, dot, name = key.rpartition(".")
    return head + dot, name


def digest(value: Any) -> str:
    """Equal for equal state. Torch's version counters would miss BatchNorm's updates, and `.data`."""
    tensors: dict[str, Tensor] = {}
    result = xxhash.xxh3_128(repr(pack(value, tensors)).encode())
    for tensor in tensors.values():
        result.update(f"{tensor.dtype}{tensor.shape}".encode())
        flat = tensor.detach().cpu().resolve_conj().contiguous()
        result.update(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data)
    return result.hexdigest()


def _gpu_paths(state: Any) -> list[str]:
    return [path for path, tensor in tensors_in(state).items() if not tensor.is_cpu]


def _has_extra(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state and not isinstance(
        module, torch.jit.ScriptModule
    )
