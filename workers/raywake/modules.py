"""Looking into a user's module: its own names under any wrapper, and its train and eval modes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

# By name, since importing torch.compile's wrapper takes seconds.
_WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


def walk(module: nn.Module, real: str = "", plain: str = "") -> Iterator[tuple[nn.Module, str, str]]:
    """Each module with its key prefix in `state_dict()`, and that prefix as it is without wrappers."""
    yield module, real, plain
    wrapped = {_WRAPPED_CHILD.get(kind.__name__) for kind in type(module).__mro__}
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{real}{name}.", plain if name in wrapped else f"{plain}{name}.")


def _rekeyed(state: Mapping[str, Any], prefixes: Mapping[str, str]) -> dict[str, Any]:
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
    return _rekeyed(state, {plain: real for _, real, plain in walk(model)})  # the innermost module comes last


def saved_buffers(module: nn.Module) -> list[str]:
    """The names of a module's own buffers that are part of its `state_dict()`."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(module, "sparse", False) is True for module in model.modules())


def overwrite(target: Tensor, value: Tensor) -> None:
    """`copy_`, also into an expanded tensor, whose elements share memory."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode; then each module's mode and every buffer is as it was before."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name in saved_buffers(module)
        if (buffer := module._buffers[name]) is not None
    ]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode
        for module, name, buffer, value in buffers:
            module._buffers[name] = buffer
            overwrite(buffer, value)
