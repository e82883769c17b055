"""This worker's place among the others, and the small messages between them."""

import copy
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raywake.errors import RaywakeError
from raywake.torch_versions import all_gather_single

T = TypeVar("T")
UNCOUNTED = "uncounted"  # describes a group in which the ranks do not keep in step
_UNUSED_TAG = 0x7A11
_aborted: weakref.WeakSet[Any] = weakref.WeakSet()  # NCCL's groups


def init_process_group(
    store: dist.Store, rank: int, size: int, device: torch.device, backend: str, timeout: float
) -> None:
    """With the backend "auto", GPUs use NCCL."""
    on_nccl = device.type == "cuda" and backend != "gloo"
    dist.init_process_group(
        "nccl" if on_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=device if on_nccl else None,
    )


def counted_groups() -> list[Any]:
    """This rank's groups in which the ranks keep in step. There are none until the ranks have met."""
    return [group for group in list(dist.distributed_c10d._world.pg_map) if group.group_desc != UNCOUNTED]


def collectives_begun() -> int:
    """How many collectives this rank has begun. Ranks that wait for a stuck one have begun more than it."""
    return sum(group._get_sequence_number_for_group() for group in counted_groups())


def hang_up(groups: Sequence[Any] | None = None) -> None:
    """End this rank's collectives, and so those of the ranks that wait for it. Any thread may call this.

    By default it does so in all groups. Gloo's come first, since an abort of NCCL's can take a while.
    """
    groups = list(dist.distributed_c10d._world.pg_map) if groups is None else groups
    for group in groups:
        if group.name() != "nccl":
            _close_connections(group)
    if on_nccl := [group for group in groups if group.name() == "nccl" and group not in _aborted]:
        _aborted.update(on_nccl)  # first, so that whoever is woken by the abort finds it
        backend = on_nccl[0]._get_backend(torch.device("cuda"))
        backend._group_start()  # aborted one by one, communicators can wait for each other
        for group in reversed(on_nccl):
            group.abort()
        backend._group_end()


def _close_connections(group: Any) -> None:
    """Gloo cannot abort a collective, but it closes a group's connections when a receive times out."""
    for peer in range(group.size()):  # a receive from a peer that has gone fails before that
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Ranks:
    """Every method is a collective: all ranks call it, in the same order."""

    def __init__(self, device: torch.device, alone: bool = False, timeout: float = 1800) -> None:
        joined = not alone and dist.is_initialized()
        self.device, self._timeout = device, timedelta(seconds=timeout)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # Messages between CPUs go over gloo, so that reading one never waits for a GPU.
        self.cpu_group: dist.ProcessGroup | None = None
        self._world, self._is_on_nccl = dist.group.WORLD, self.size > 1 and dist.get_backend() == "nccl"
        if self.size > 1:
            self.cpu_group = self.new_cpu_group() if self._is_on_nccl else self._world

    def new_cpu_group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=self._timeout)

    def for_another_thread(self) -> "Ranks":
        """The same ranks, with messages that cannot cross this object's."""
        other = copy.copy(self)
        other.cpu_group = dist.new_group(backend="gloo", timeout=self._timeout, group_desc=UNCOUNTED)
        return other

    def nodes(self) -> list[list[int]]:
        """The ranks on each node."""
        found: dict[str, list[int]] = {}
        for rank, node in enumerate(self.all_gather_object(lambda: os.environ.get("NODE_RANK", ""))):
            found.setdefault(node, []).append(rank)
        return list(found.values())

    def group_among(self, groups: Sequence[list[int]], description: str | None = None) -> Any:
        """Makes all these groups, and returns the one that this rank is in, if any."""
        made = [dist.new_group(ranks, self._timeout, group_desc=description) for ranks in groups]
        return next((group for group, ranks in zip(made, groups, strict=True) if self.rank in ranks), None)

    def broadcast_from_rank0(self, make: Callable[[], T]) -> T:
        """What `make` returns on rank 0, the only one that calls it."""
        box: list[Any] = [make() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.cpu_group)
        return box[0]

    def scatter(self, items: list[T] | None) -> T:
        """This rank's own of rank 0's items, of which there is one for each rank."""
        box: list[Any] = items[:1] if items else [None]
        if self.size > 1:
            dist.scatter_object_list(box, items, src=0, group=self.cpu_group)
        return box[0]

    def gather(self, item: T, to: int = 0) -> list[T]:
        """Every rank's item on one rank; nothing on the others."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size if self.rank == to else []
        dist.gather_object(item, items or None, dst=to, group=self.cpu_group)
        return items

    def exchange_bytes(self, data: bytes, receivers: Sequence[int], senders: Sequence[int]) -> list[bytes]:
        """Send `data` to some ranks. Returns what the ranks that send to this one have sent."""

        def exchange(own: Tensor, others: list[Tensor]) -> None:
            works: list[Any] = [dist.isend(own, rank, self.cpu_group) for rank in receivers]
            works += [
                dist.irecv(box, rank, self.cpu_group) for box, rank in zip(others, senders, strict=True)
            ]
            for work in works:
                work.wait()

        lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in senders]
        exchange(torch.tensor([len(data)], device="cpu"), lengths)
        boxes = [torch.empty(int(length), dtype=torch.uint8, device="cpu") for length in lengths]
        exchange(torch.frombuffer(bytearray(data), dtype=torch.uint8), boxes)
        return [box.numpy().tobytes() for box in boxes]

    def confirm_collectives(self) -> None:
        """Raises unless the collectives so far have ended well. It waits for the GPU, if they run on NCCL.

        An aborted collective of NCCL's just ends, and what is queued behind it would run on half a sum.
        """
        if self._is_on_nccl:
            torch.cuda.current_stream().synchronize()
            if self._world in _aborted:
                raise dist.DistNetworkError("The NCCL communicator was aborted, since a worker was lost")

    def all_gather_object(self, make: Callable[[], T]) -> list[T]:
        """What `make` returns on each rank. An error of ours or of storage on one is raised on all."""
        if self.size == 1:
            return [make()]
        results: list[Any] = [None] * self.size
        try:
            own: tuple[T | None, Exception | None] = make(), None
        except (RaywakeError, OSError) as error:
            own = None, error
        dist.all_gather_object(results, own, group=self.cpu_group)
        if failure := next((error for _, error in results if error), None):
            raise failure
        return [result for result, _ in results]

    def start_flags(self, *values: bool) -> Callable[[], list[bool]]:
        """Start sending rank 0's flags. The result waits for them."""
        if self.size == 1:
            return lambda: list(values)
        flags = torch.tensor(values, dtype=torch.uint8, device="cpu")
        work = dist.broadcast(flags, src=0, group=self.cpu_group, async_op=True)

        def received() -> list[bool]:
            work.wait()
            return flags.bool().tolist()

        return received

    def start_any(self, *values: bool) -> Callable[[], list[bool]]:
        """Start finding which flags are true on some rank. The result waits for them."""
        if self.size == 1:
            return lambda: list(values)
        flags = torch.tensor(values, dtype=torch.uint8, device="cpu")
        work = dist.all_reduce(flags, dist.ReduceOp.MAX, self.cpu_group, async_op=True)

        def received() -> list[bool]:
            work.wait()
            return flags.bool().tolist()

        return received

    def any(self, flag: bool) -> bool:
        """Whether it is true on some rank."""
        return self.start_any(flag)()[0]

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Start summing a device tensor over the ranks, in place. The result waits for it."""
        return dist.all_reduce(tensor, async_op=True).wait if self.size > 1 else lambda: None

    def all_reduce_sum(self, value: float | Tensor) -> float | Tensor:
        """The sum of one number from each rank. On a GPU the result stays there."""
        tensor = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        dist.all_reduce(tensor)
        return float(tensor) if tensor.is_cpu else tensor

    def all_gather(self, flat: Tensor) -> Tensor:
        """A flat device tensor from each rank, stacked as [rank, element]."""
        result = flat.new_empty(self.size * len(flat))
        all_gather_single(result.view(torch.uint8), flat.view(torch.uint8))
        return result.view(self.size, -1)
