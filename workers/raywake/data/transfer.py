"""Gets each batch onto a GPU while the step before it runs."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from raywake.data.batches import map_leaves, to_device
from raywake.data.shares import Piece


def on_device(steps: Iterable[list[Piece]], device: torch.device) -> Iterator[list[Piece]]:
    """Each step's pieces on the device. For a GPU, the next step's are sent before these are given."""

    def send(pieces: list[Piece]) -> list[Piece]:
        return [Piece(to_device(piece.batch, device), piece.cut) for piece in pieces]

    if device.type != "cuda":
        yield from steps if device.type == "cpu" else map(send, steps)
        return
    side, waiting = torch.cuda.Stream(device), None
    for pieces in steps:
        with torch.cuda.stream(side):
            sent = send(pieces), side.record_event()
        if waiting:
            yield _received(*waiting, device)
        waiting = sent
    if waiting:
        yield _received(*waiting, device)


def _received(pieces: list[Piece], arrived: Any, device: torch.device) -> list[Piece]:
    stream = torch.cuda.current_stream(device)
    stream.wait_event(arrived)

    def claim(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            item.record_stream(stream)  # or its memory could go to a later copy while the step still reads it
        return item

    for piece in pieces:
        map_leaves(piece.batch, claim)
    return pieces
