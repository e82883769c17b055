"""Makes a second module of a model's class, without copying its weights or what was wrapped around it."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raywake.errors import InputError
from raywake.modules import wrapped_child

_TORCHS_OWN = frozenset(vars(nn.Module()))  # the attributes that hold a module's tensors, children and hooks
Memo = dict[int, Any]  # as `copy.deepcopy` takes it: what stands for an object in the copy, by its id


class Blueprint:
    """A model's classes, attributes and hooks as they are now. It holds no parameter, and costs little.

    Compiling, activation checkpointing and FSDP change modules in place, with closures over them. A deep
    copy made afterwards would go on calling the original.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())
        self._parts = [
            (module, type(module), _attributes(module))
            for module in self.modules
            if not isinstance(module, torch.jit.ScriptModule)  # which can only copy itself
        ]

    def build(self, tensors: Mapping[int, Tensor], shared: Iterable[object]) -> nn.Module:
        """A copy whose parameters and buffers are still to be set.

        An attribute that refers to a tensor whose id is in `tensors` gets that one. `shared` is not copied.
        """
        memo: Memo = {id(item): item for item in shared} | dict(tensors)
        plain = [(module, kind, state) for module, kind, state in self._parts if not wrapped_child(module)]
        memo |= {id(module): object.__new__(kind) for module, kind, _ in plain}
        try:
            with _DetachingCopies():
                for module, _, _ in reversed(self._parts):
                    if name := wrapped_child(module):
                        memo[id(module)] = copy.deepcopy(module._modules[name], memo)
                for module, _, state in plain:
                    _note_special_attributes(state, memo)
                    memo[id(module)].__dict__.update(copy.deepcopy(state, memo))
                return copy.deepcopy(self.model, memo)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise InputError(
                f"The average's module is a copy of the model, which has an attribute that copy.deepcopy "
                f"refuses: {error}. Keep that outside the model."
            ) from None


def _attributes(module: nn.Module) -> dict[str, Any]:
    state = {name: copy.copy(item) if name in _TORCHS_OWN else item for name, item in vars(module).items()}
    state.pop("_compiled_call_impl", None)  # from `module.compile()`
    for holder in ("_parameters", "_buffers"):
        state[holder] = dict.fromkeys(state[holder])
    if isinstance(module, nn.RNNBase):
        state["_flat_weights"] = []
    return state


def _note_special_attributes(state: Mapping[str, Any], memo: Memo) -> None:
    """An optimizer is not copied. A function is, if its closure holds a part of the model."""
    for value in state.values():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for item in members:
            if isinstance(item, torch.optim.Optimizer):
                memo[id(item)] = item
            elif isinstance(item, FunctionType):
                _rebound(item, memo)


def _rebound(function: FunctionType, memo: Memo) -> Any:
    """The function as the copy has it: `lambda x: self.head(x)` must call the copy's head."""
    if id(function) in memo:
        return memo[id(function)]
    memo[id(function)] = function  # it may refer to itself
    cells, has_changed = list(function.__closure__ or ()), False
    for number, cell in enumerate(cells):
        with suppress(ValueError):  # the cell is empty
            old = cell.cell_contents
            if isinstance(old, FunctionType):
                new = _rebound(old, memo)
            elif isinstance(getattr(old, "__self__", old), nn.Module | nn.Parameter):
                new = copy.deepcopy(old, memo) if id(getattr(old, "__self__", old)) in memo else old
            else:
                continue
            if new is not old:
                cells[number], has_changed = CellType(new), True
    if has_changed:
        twin = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells)
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        memo[id(function)] = twin
    return memo[id(function)]


class _DetachingCopies(TorchFunctionMode):
    """torch refuses to copy a computed tensor, such as the `weight` that pruning or weight norm leaves."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
