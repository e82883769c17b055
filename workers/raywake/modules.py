"""Looking into a user's module: its own names under any wrapper, and its train and eval modes."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

STANDS_FOR = "_stands_for"  # the attribute by which a mirror of a module names the real one
# By name, since importing torch.compile's wrapper takes seconds.
_WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


def wrapped_child(module: nn.Module) -> str | None:
    """If the module is DDP's or `torch.compile`'s wrapper, the name of the child that it wraps."""
    return next(filter(None, (_WRAPPED_CHILD.get(kind.__name__) for kind in type(module).__mro__)), None)


def walk(module: nn.Module, real: str = "", plain: str = "") -> Iterator[tuple[nn.Module, str, str]]:
    """Each module with its key prefix in `state_dict()`, and that prefix as it is without wrappers."""
    yield module, real, plain
    wrapped = wrapped_child(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{real}{name}.", plain if name == wrapped else f"{plain}{name}.")


def _rekeyed(state: Mapping[str, Any], prefixes: Mapping[str, str]) -> dict[str, Any]:
    """`state` with the module prefix of each key replaced as `prefixes` says."""
    renamed = {}
    for key, value in state.items():
        prefix = key[: key.rfind(".") + 1]
        renamed[prefixes.get(prefix, prefix) + key[len(prefix) :]] = value
    return renamed


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The live `state_dict()` entries, keyed as if nothing were wrapped by DDP or `torch.compile`."""
    return _rekeyed(model.state_dict(keep_vars=True), {real: plain for _, real, plain in walk(model)})


def wrapped_state(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Plainly keyed entries, under the keys that `model.load_state_dict` expects."""
    prefixes = {plain: real for _, real, plain in walk(model)}  # the innermost module comes last
    wrapped = OrderedDict(_rekeyed(state, prefixes))
    # Without their versions, modules such as observers take the entries for those of an early torch.
    wrapped._metadata = getattr(model.state_dict(keep_vars=True), "_metadata", None)  # type: ignore[attr-defined]
    return wrapped


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's own parameters, tied ones too. TorchScript keeps them in something like a dict."""
    return {name: param for name, param in module._parameters.items() if param is not None}


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A module's own buffers that are part of its `state_dict()`."""
    unsaved = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in own_buffers(module).items() if name not in unsaved}


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module by the prefix of its keys, which is empty or ends in a dot. Wrappers are left out."""
    return {prefix: module for module, _, prefix in walk(model)}


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters by their keys in a checkpoint. A tied parameter is there under each of its names."""
    return {
        prefix + name: param
        for module, _, prefix in walk(model)
        for name, param in own_parameters(module).items()
    }


def name_patterns(names: Iterable[str]) -> list[str]:
    """Patterns for the outer parts of a model with these parameters, to suggest in an error."""
    stems = (re.sub(rf"^((?:[^.]*\.){{{depth}}}).*", r"\1*", name) for name in names for depth in (1, 2))
    return list(dict.fromkeys(stems))


def is_dense(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor, and not a sparse, nested or quantized one."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def buffer_places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and the name of each saved buffer, even one that is None, by its `state_dict` key."""
    return {
        prefix + name: (module, name)
        for prefix, module in plain_modules(model).items()
        for name, _ in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }


def set_buffer(module: nn.Module, name: str, value: Tensor, device: torch.device) -> None:
    """Give a buffer a value, of whatever size. A buffer that is missing or None is made on `device`."""
    buffer = module._buffers[name] if name in module._buffers else None  # noqa: SIM401  # TorchScript's has no get
    if buffer is None:
        module._buffers[name] = value.to(device, copy=True)
    elif buffer.dtype != value.dtype:
        module._buffers[name] = value.to(buffer.device, copy=True)
    else:
        overwrite(buffer, value)


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", False) is True for module in model.modules())


def unexpanded(tensor: Tensor) -> tuple[slice, ...]:
    """The index that takes each stored element of an expanded tensor once."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def overwrite(target: Tensor, value: Tensor) -> None:
    """`copy_`, also from a tensor of another size, and into an expanded one, whose elements share memory."""
    if target.shape != value.shape or not is_dense(target):
        target.data = value.detach().to(target.device, target.dtype, copy=True)
        return
    once = unexpanded(target)
    target.detach()[once].copy_(value.detach()[once])


def start_training(model: nn.Module) -> None:
    """`model.train()`, except for the parts that were put in eval mode on purpose.

    Those are frozen submodules, and single layers that differ from their parent. A trainable submodule
    in eval mode is switched, since that is how pretrained models arrive.
    """
    kept: list[nn.Module] = []
    for parent in model.modules():
        for child in parent.children():
            params = list(child.parameters())
            frozen = bool(params) and not any(param.requires_grad for param in params)
            singled_out = parent.training and not (params and any(True for _ in child.children()))
            if not child.training and (frozen or singled_out):
                kept += [module for module in child.modules() if not module.training]
    model.train()
    for module in kept:
        module.training = False


def parts_in_eval_mode(model: nn.Module) -> list[str]:
    """The names of the outermost modules that are in eval mode."""
    names: list[str] = []
    for prefix, module in plain_modules(model).items():
        if not module.training and not any(prefix.startswith(f"{name}.") for name in names):
            names.append(prefix.removesuffix("."))
    return names


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for the block, then restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """As `in_eval_mode`, and every buffer is restored too."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in saved_buffers(module).items()
        if is_dense(buffer)
    ]
    try:
        with in_eval_mode(model):
            yield
    finally:
        for module, name, buffer, value in buffers:
            module._buffers[name] = buffer
            overwrite(buffer, value)
