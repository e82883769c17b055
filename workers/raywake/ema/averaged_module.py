"""A module that computes with an average's tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from raywake.ema.blueprint import Blueprint
from raywake.modules import is_dense, own_buffers, plain_modules
from raywake.optim.kernels.fingerprint import fingerprint


class AveragedModule:
    """A parameter shares the memory of its value, unless that has another type or device than the model's.

    Buffers are always copies, since a forward pass may write to them: BatchNorm's would move the average,
    or the live model, and differently on each worker.

    Attributes:
        linked_to: the token that `link` was given, by which its caller tells whether the link still holds.
    """

    @torch.inference_mode(False)
    def __init__(
        self, blueprint: Blueprint, parameters: Mapping[str, nn.Parameter], shared: Iterable[object] = ()
    ) -> None:
        """`parameters` are the live ones, by name. `shared` is what the model refers to and is not copied."""
        self._blueprint, self._parameters = blueprint, parameters
        self._twins = {id(param): _twin(param) for param in parameters.values()}
        self.module = blueprint.build(self._twins, shared)
        self._parts = plain_modules(self.module)
        for part in self._parts.values():
            part.training = False
        self._holders = [item for part in self._parts.values() for item in (part._parameters, part._buffers)]
        self.linked_to: object = None
        self._values: Mapping[str, Tensor] = {}
        self._linked: tuple[object, list[Tensor]] = None, []  # a fingerprint, and what pins its addresses
        self._converted, self._scratch = _Copies(), _Copies()
        self._versions: dict[str, tuple[Tensor, int]] = {}  # of the parameters that nothing should write to

    def fits(self, model: nn.Module) -> bool:
        """Whether the model still has the layers that it had when this was made."""
        return list(map(id, model.modules())) == list(map(id, self._blueprint.modules))

    def link(self, token: object, values: Mapping[str, Tensor]) -> None:
        """Hold `values`, and the live model's tensors for the names that it lacks."""
        self.linked_to, self._values = token, values
        self._link()

    def refresh(self) -> None:
        """Catch up with the linked tensors, which have changed in place."""
        self._converted.refresh()
        self.reset_buffers()

    def written_parameter(self) -> str | None:
        """The name of a parameter that has been changed in place through the module, if there is one."""
        return next((name for name, (twin, first) in self._versions.items() if twin._version != first), None)

    def reset_buffers(self) -> None:
        """Undo what the module's forward passes, or its user, have done to it."""
        if fingerprint(self._holders) == self._linked[0]:
            self._scratch.refresh()
        else:
            self._link()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _link(self) -> None:
        self._converted, self._scratch = _Copies(), _Copies()
        places = {name: self._place(name) for name in self._parameters}
        # An embedding with max_norm rescales its rows in place.
        written = {
            id(self._parameters[name])
            for name, (part, _) in places.items()
            if getattr(part, "max_norm", None) is not None
        }
        done: set[int] = set()  # tied weights stay so
        for name, param in self._parameters.items():
            twin, value = self._twins[id(param)], self._values.get(name, param).detach()
            if twin is not param and id(param) not in done:
                done.add(id(param))
                if id(param) in written:
                    value = self._scratch.of(value, param)
                elif (value.dtype, value.device) != (param.dtype, param.device):
                    value = self._converted.of(value, param)
                twin.data = value
                if id(param) not in written:
                    self._versions.setdefault(name, (twin, twin._version))
            part, key = places[name]
            part._parameters[key] = twin
        self._link_buffers()
        for part in self._parts.values():
            if isinstance(part, nn.RNNBase):
                # cuDNN would move the weights to memory of its own, where the average does not reach them.
                part.flatten_parameters = _leave_in_place  # type: ignore[method-assign]
                part._init_flat_weights()
        held = [item.detach() for holder in self._holders for _, item in holder.items() if item is not None]
        self._linked = fingerprint(self._holders), held

    def _link_buffers(self) -> None:
        for prefix, live in plain_modules(self._blueprint.model).items():
            if (part := self._parts.get(prefix)) is None:
                continue
            for name, buffer in own_buffers(live).items():
                value = self._values.get(prefix + name, buffer)
                part._buffers[name] = self._scratch.of(value, buffer) if is_dense(buffer) else buffer

    def _place(self, name: str) -> tuple[nn.Module, str]:
        head, dot, key = name.rpartition(".")
        return self._parts[head + dot], key


def _twin(param: nn.Parameter) -> nn.Parameter:
    """What stands for a live parameter. A frozen one of a special class, as a quantized one is, is shared."""
    if not (type(param) is nn.Parameter or param.requires_grad or hasattr(param, "device_mesh")):
        return param
    return nn.Parameter(torch.empty(0, dtype=param.dtype, device=param.device), requires_grad=False)


def _leave_in_place() -> None:
    pass


class _Copies:
    """Copies of tensors, which are brought up to date in one operation for each type."""

    def __init__(self) -> None:
        self._pairs: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))

    def of(self, source: Tensor, like: Tensor) -> Tensor:
        result = source.detach().to(like.device, like.dtype, copy=True)
        copies, sources = self._pairs[source.dtype, source.device, like.dtype, like.device]
        copies.append(result)
        sources.append(source.detach())
        return result

    def refresh(self) -> None:
        for copies, sources in self._pairs.values():
            torch._foreach_copy_(copies, sources)
