"""What the loop needs from whatever runs it, and what it tells the user's terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch

from raywake.checkpoint.manifest import Checkpoint
from raywake.data.sources.ray_data import RowStream
from raywake.events import Event, Message
from raywake.training.recovery.offers import Offer, Rescue


class Runtime(Protocol):
    device: torch.device
    streams: Mapping[str, RowStream]  # the splits that come through Ray Data

    def register(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Hand whole checkpoints, oldest first, to the store that prunes them. All ranks call it."""

    def wait_for_pruning(self) -> None:
        """Wait until the store has pruned what it is going to. All ranks call it."""

    def leave(self, error: BaseException) -> None:
        """Make it known that this rank has failed, so that none waits for it in a collective."""

    def rescue(self, offer: Offer, save: Callable[[Rescue], int | Message | None]) -> None:
        """Wait until what can be saved is saved. `save` gives the step that it has stored, or why not."""

    def emit(self, event: Event) -> None:
        """Only rank 0's events reach the user."""

    def stop_requested(self) -> bool:
        """Only rank 0's answer counts."""
