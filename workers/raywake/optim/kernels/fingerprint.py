"""Notices when tensors have moved or changed shape, so that no kernel is given a stale address.

This runs at every step. For a model of many small tensors, asking each from Python takes as long as the
update itself, so fingerprint.c does it where that was built.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn


def _in_c(name: str) -> Callable[[list[Any]], Any]:
    """The function of that name in fingerprint.c. It gives None wherever Python has to do the work."""
    try:
        function = getattr(import_module("raywake.optim.kernels._fingerprint"), name)
        bound = partial(function, Tensor.__dlpack_c_exchange_api__, Tensor, nn.Parameter)
        bound([])
    except (ImportError, AttributeError, ValueError):
        return lambda _: None
    return bound


_fingerprint = _in_c("fingerprint")
_locate = _in_c("locate")


def fingerprint(groups: list[Any]) -> object:
    """A value that stays equal while these lists and dicts hold the same objects, at the same addresses.

    The caller keeps the objects and their memory alive, or another could take the place of one.
    """
    if (found := _fingerprint(groups)) is not None:
        return found
    return [_described(group.values() if hasattr(group, "values") else group) for group in groups]


def locate(tensors: list[Tensor | None]) -> tuple[bytes, object]:
    """Each tensor's address as int64, 0 for None; and a value that is equal while their layouts are."""
    return _locate(tensors) or (array("q", map(address, tensors)).tobytes(), list(map(_layout, tensors)))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.layout != torch.strided else tensor.data_ptr()


def _layout(tensor: Tensor | None) -> Sequence[object] | None:
    if tensor is None:
        return None
    return tensor.layout == torch.strided and tensor.stride(), tensor.shape, tensor.dtype, tensor.device


def _described(items: Iterable[Any]) -> list[object]:
    return [
        (id(item), address(item), _layout(item)) if isinstance(item, Tensor) else id(item) for item in items
    ]
