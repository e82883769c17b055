"""The forward and backward passes for one loss: of a step, or of one phase in it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raywake.config.schema import Config
from raywake.data.pytree import map_leaves
from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.optim.kernels.formats import HALF_TYPES
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Context, recorded
from raywake.training.losses import autocast
from raywake.training.metrics.logged_values import LoggedValues
from raywake.training.metrics.step_timer import StepTimer
from raywake.training.optimization.scaler import LossScaler
from raywake.training.parallel.base import Strategy
from raywake.training.teachers import Teachers

MOST_16_BIT_TERMS = 64


class Accumulated(NamedTuple):
    total: Tensor  # the loss and the units in it, summed over all ranks' micro-batches
    units: Tensor
    scale: Tensor | float  # by which the loss was multiplied
    flags: Callable[[], list[bool]]  # waits for those that any rank has set


class GradientAccumulator:
    def __init__(
        self,
        config: Config,
        context: Context,
        strategy: Strategy,
        teachers: Teachers,
        ranks: Ranks,
        timer: StepTimer,
    ) -> None:
        self._config, self._context, self._strategy = config, context, strategy
        self._teachers, self._ranks, self._timer = teachers, ranks, timer
        self._phase_numbers = {name: number for number, name in enumerate(config.optim.updates)}
        self._has_checked_types = False

    def run(
        self,
        micro_batches: list[MicroBatch],
        scaler: LossScaler | None,
        logged: LoggedValues,
        flags: Callable[[], Sequence[bool]],
    ) -> Accumulated:
        """For the context's step and phase. `flags` is called after the last forward pass."""
        strategy, device, record = self._strategy, self._ranks.device, recorded(self._context)
        tally = torch.zeros(2 + logged.room, dtype=torch.float64, device=device)
        self._warn_of_long_sums(len(micro_batches))
        self._teachers.catch_up()
        for number, micro_batch in enumerate(micro_batches):
            last = number == len(micro_batches) - 1
            if number:
                self._teachers.reset_buffers()
            seed_all(self._seed(micro_batch), device)
            with strategy.accumulating(not last):
                with autocast(self._config.train.precision, device):
                    total, count = strategy.loss(micro_batch)
                if not number:
                    scale = self._gradient_scale(scaler, count, micro_batch.samples)
                tally[0] += total.detach()
                tally[1] += count
                scaled = total * scale
                logged.add(record.take_values(), micro_batch.samples)
                if last:
                    if logged.room:
                        logged.move_into(tally[2:])
                    wait_for_flags = strategy.start_flags(flags())
                    wait_for_tally = strategy.start_sum(tally)
                    if self._ranks.size > 1:
                        self._timer.end_after_backward(scaled, "forward_backward")
                strategy.backward(scaled)
            if late := record.take_values():
                logged.add(late, micro_batch.samples)
                logged.come_late = True
        wait_for_tally()
        if logged.room:
            logged.take_from(tally[2:])
        strategy.end_backward()
        return Accumulated(tally[0], tally[1], scale, wait_for_flags)

    def _warn_of_long_sums(self, micro_batches: int) -> None:
        """torch sums a parameter's gradients in its own type, where a small term is lost in a large sum."""
        if micro_batches <= MOST_16_BIT_TERMS or self._has_checked_types:
            return
        self._has_checked_types = True
        if any(
            param.requires_grad and param.dtype in HALF_TYPES for param in self._strategy.model.parameters()
        ):
            self._context.note(
                f"16-bit weights have their gradients summed in 16 bits over {micro_batches} micro-batches, "
                "which loses part of them. Raise train.micro_batch_size, or keep the weights in fp32.",
                warning=True,
            )

    def _seed(self, micro_batch: MicroBatch) -> int:
        """Each phase has its own draws. The first has those of a run without phases."""
        context = self._context
        seed = derive(self._config.run.seed, SeedDomain.TRAIN, context.step, micro_batch.batch_slice.start)
        phase = self._phase_numbers[context.phase]
        return derive(seed, phase) if phase else seed

    def _gradient_scale(
        self, scaler: LossScaler | None, count: Tensor | float, samples: int
    ) -> Tensor | float:
        """Roughly one over the global count, times any loss scale. It is divided out exactly later."""
        batch_size = self._config.train.batch_size
        if scaler is None:
            return 1 / batch_size
        # In fp16 the size matters, so estimate the units in a sample from the first micro-batches.
        seen = torch.zeros(2, dtype=torch.float64, device=self._ranks.device)
        seen[0] += count
        seen[1] += samples
        self._ranks.start_sum(seen)()
        return (scaler.scale / (batch_size * torch.where(seen[0] > 0, seen[0] / seen[1], 1))).float()


def copied(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    """For a phase that another follows, since a loss may change its batch in place."""

    def copy(item: Any) -> Any:
        return item.clone() if isinstance(item, Tensor) else item

    return [micro_batch._replace(batch=map_leaves(micro_batch.batch, copy)) for micro_batch in micro_batches]
