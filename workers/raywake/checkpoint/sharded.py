"""Tensors that are sharded over ranks: rank r has the r-th `chunk` elements of the flattened tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LocalShard:
    """This rank's part of a tensor, on its way into a checkpoint."""

    local: Tensor
    shape: torch.Size
    chunk: int

    def describe(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "chunk": self.chunk, "dtype": str(self.local.dtype).split(".")[1]}


@dataclass(frozen=True)
class LazyShardedTensor:
    """A tensor in a sharded checkpoint. A rank's file is opened only when a part of it is asked for."""

    shape: torch.Size
    dtype: torch.dtype
    chunk: int
    part: Callable[[int], Tensor]  # by rank

    @classmethod
    def described(cls, entry: dict[str, Any], part: Callable[[int], Tensor]) -> "LazyShardedTensor":
        return cls(torch.Size(entry["shape"]), getattr(torch, entry["dtype"]), entry["chunk"], part)

    def parts(self, start: int = 0, stop: int | None = None) -> list[Tensor]:
        """Elements `start` to `stop` of the flattened tensor, as views of the ranks' mapped files."""
        if stop is None:
            stop = self.shape.numel()
        if start >= stop:
            return []
        chunk = self.chunk
        ranks = range(start // chunk, math.ceil(stop / chunk))
        return [self.part(rank)[max(0, start - rank * chunk) : stop - rank * chunk] for rank in ranks]


Stored = Tensor | LazyShardedTensor


def elements(item: Stored, start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` of the flattened tensor."""
    if isinstance(item, Tensor):
        return item.reshape(-1)[start:stop]
    parts = item.parts(start, stop) or [torch.empty(0, dtype=item.dtype)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def assembled(item: Any) -> Any:
    """`item` with every `LazyShardedTensor` read into a whole tensor, also within dicts."""
    if type(item) is dict:
        return {key: assembled(value) for key, value in item.items()}
    if isinstance(item, LazyShardedTensor):
        return elements(item, 0, item.shape.numel()).view(item.shape)
    return item
