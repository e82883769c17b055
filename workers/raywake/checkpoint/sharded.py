"""Tensors that are spread over ranks. Laid out flat, row after row, rank r has the r-th `chunk` elements."""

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
        """Views of the mapped files that, end to end, are these elements."""
        stop, chunk = self.shape.numel() if stop is None else stop, self.chunk
        ranks = range(start // chunk, math.ceil(stop / chunk)) if start < stop else ()
        return [self.part(rank)[max(0, start - rank * chunk) : stop - rank * chunk] for rank in ranks]


Stored = Tensor | LazyShardedTensor


def elements(item: Stored, start: int, stop: int) -> Tensor:
    if isinstance(item, Tensor):
        return item.reshape(-1)[start:stop]
    parts = item.parts(start, stop) or [torch.empty(0, dtype=item.dtype)]
    return torch.cat(parts) if parts[1:] else parts[0]


def assembled(item: Any) -> Any:
    """With every scattered tensor whole, also within dicts."""
    if type(item) is dict:
        return {key: assembled(value) for key, value in item.items()}
    return (
        elements(item, 0, item.shape.numel()).view(item.shape)
        if isinstance(item, LazyShardedTensor)
        else item
    )
