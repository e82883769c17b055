"""`train.micro_batch_size: auto`: halves the size after an out-of-memory error, and remembers from when."""

import math

import torch

from raywake.config.schema import Config
from raywake.distributed import Ranks
from raywake.errors import RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import MICRO_BATCHES

FORMAT, VERSION = "raywake.micro-batches", 1


class MicroBatchHalved(RaywakeError):
    """The run has stored a smaller size, with which the step is to be taken again."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator: " in str(error)


class MicroBatchSize:
    """Sets `train.micro_batch_size` in `config` to the size for a step. All ranks make it together.

    The size decides a step's random numbers and rounding. So the run stores each change with its step, and
    a resume from any checkpoint takes the steps as they were first taken.
    """

    def __init__(self, config: Config, run: StoragePath, ranks: Ranks) -> None:
        self._train, self._run = config.train, run
        self._per_worker = math.ceil(config.train.batch_size / ranks.size)
        self._is_auto = config.train.micro_batch_size == "auto"
        self._changes = ranks.broadcast_from_rank0(self._read) if self._is_auto else {}

    def changes_at(self, done: int) -> bool:
        """Whether the step after `done` finished ones is the first with another size."""
        return done in self._changes

    def set_for(self, done: int) -> None:
        if self._is_auto:
            sizes = [size for first, size in self._changes.items() if first <= done]
            self._train.micro_batch_size = min(sizes, default=None)

    def after_out_of_memory(self, done: int) -> MicroBatchHalved | str:
        """Store half the size, or else say what to do. Ranks that fail in one step store the same."""
        size = min(self._train.micro_batch_limit or self._per_worker, self._per_worker)
        if size == 1:
            return (
                "Even one sample at a time does not fit. Try workers.activation_checkpointing=true, "
                "train.precision=bf16 or workers.strategy=fsdp."
            )
        half = math.ceil(size / 2)
        if not self._is_auto:
            return (
                f"A worker takes {size} samples at a time. To take fewer in the same batch, set "
                f"train.micro_batch_size={half}, or train.micro_batch_size=auto."
            )
        changes = {first: old for first, old in self._changes.items() if first < done} | {done: half}
        self._run.write_record(MICRO_BATCHES, FORMAT, VERSION, {"changes": sorted(changes.items())})
        return MicroBatchHalved(
            f"Step {done + 1} ran out of memory with {size} samples at a time, so the run goes on with "
            f"train.micro_batch_size={half}."
        )

    def _read(self) -> dict[int, int]:
        if not self._run.has(MICRO_BATCHES):
            return {}
        return dict(self._run.read_record(MICRO_BATCHES, FORMAT, VERSION)["changes"])
