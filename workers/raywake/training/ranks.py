"""This worker's place among the others, and the small messages between them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """Every method is a collective: all ranks call it, in the same order."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        joined = not alone and dist.is_initialized()
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # Messages between hosts go over gloo, so that reading one never waits for a GPU.
        self.hosts: dist.ProcessGroup | None = None
        if self.size > 1:
            self.hosts = dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` returns on rank 0, the only one that calls it."""
        box: list[Any] = [make() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.hosts)
        return box[0]

    def gather(self, item: T) -> list[T]:
        """Every rank's item on rank 0; nothing on the others."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(item, items or None, dst=0, group=self.hosts)
        return items

    def start_flags(self, *values: bool) -> Callable[[], list[bool]]:
        """Start sending rank 0's flags. The result waits for them."""
        if self.size == 1:
            return lambda: list(values)
        flags = torch.tensor(values, dtype=torch.uint8, device="cpu")
        work = dist.broadcast(flags, src=0, group=self.hosts, async_op=True)

        def received() -> list[bool]:
            work.wait()
            return flags.bool().tolist()

        return received

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Start summing a device tensor over the ranks, in place. The result waits for it."""
        return dist.all_reduce(tensor, async_op=True).wait if self.size > 1 else lambda: None
