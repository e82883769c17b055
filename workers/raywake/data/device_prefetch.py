"""Gets each batch onto a GPU while the step before it runs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from raywake.data.pytree import map_leaves
from raywake.data.sampling.partition import MicroBatch
from raywake.modules import is_dense


def on_device(steps: Iterable[list[MicroBatch]], device: torch.device) -> Iterator[list[MicroBatch]]:
    """Yield each step's micro-batches on the device. For a GPU, the next step's copy has begun by then."""
    if device.type == "cpu":
        yield from steps
    elif device.type == "cuda":
        yield from _prefetched(iter(steps), device)
    else:
        for micro_batches in steps:
            yield _map_micro_batches(micro_batches, lambda item: _moved(item, device))


def _prefetched(steps: Iterator[list[MicroBatch]], device: torch.device) -> Iterator[list[MicroBatch]]:
    """A thread pins dense tensors and copies them on a side stream, so that the loop waits for neither.

    Reading stays on the caller's thread, since it seeds the global generators. Sparse tensors and objects
    with a `to` of their own move on the caller's stream: nothing could tell the allocator that this stream
    uses their memory, and a later copy on the side stream might overwrite it in the middle of a step.
    """
    device = torch.empty(0, device=device).device  # with its index: the thread has another current device
    side = torch.cuda.Stream(device)

    def upload(item: Any) -> Any:
        if not (_is_dense(item) and item.is_cpu):
            return item
        pinned = item if item.is_pinned() else torch.empty_like(item, pin_memory=True).copy_(item)
        return pinned.to(device, non_blocking=True)

    def send(micro_batches: list[MicroBatch]) -> tuple[list[MicroBatch], Any]:
        with torch.cuda.stream(side):
            return _map_micro_batches(micro_batches, upload), side.record_event()

    def receive(item: Any) -> Any:
        if _is_dense(item) and item.device == device:
            item.record_stream(torch.cuda.current_stream(device))
            return item
        return _moved(item, device)

    with ThreadPoolExecutor(1, "raywake-upload") as thread:

        def start_next() -> Future[tuple[list[MicroBatch], Any]] | None:
            micro_batches = next(steps, None)
            return None if micro_batches is None else thread.submit(send, micro_batches)

        sending = start_next()
        while sending is not None:
            micro_batches, arrived = sending.result()
            torch.cuda.current_stream(device).wait_event(arrived)
            micro_batches = _map_micro_batches(micro_batches, receive)
            sending = start_next()  # only now, since a dataset may reuse the memory of its last batch
            yield micro_batches


def _map_micro_batches(micro_batches: list[MicroBatch], change: Callable[[Any], Any]) -> list[MicroBatch]:
    return [
        micro_batch._replace(batch=map_leaves(micro_batch.batch, change)) for micro_batch in micro_batches
    ]


def _is_dense(item: Any) -> bool:
    return isinstance(item, Tensor) and is_dense(item)


def _moved(item: Any, device: torch.device) -> Any:
    return item.to(device) if hasattr(item, "to") else item
