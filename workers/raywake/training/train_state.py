"""What changes as a run goes on (model, averages, optimizer, loss scale), and the step that changes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from raywake.checkpoint.save_load import WORKER_STATES, CheckpointState
from raywake.config.schema import Config
from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.ema import EMA
from raywake.errors import InputError
from raywake.events import Message
from raywake.modules import plain_state
from raywake.optim.fused import shard_gradient_norm
from raywake.optim.schedules import Schedule
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Task, recorded
from raywake.training.local_state import LocalState, WorkerStates, declare_late_buffers
from raywake.training.losses import autocast
from raywake.training.metrics.accumulator import MetricAccumulator
from raywake.training.metrics.step_timer import StepTimer
from raywake.training.model.structure import Structure
from raywake.training.optimization.factory import build_optimizer, parameter_groups
from raywake.training.optimization.optimizer_state import OptimizerState
from raywake.training.optimization.scaler import LossScaler
from raywake.training.optimization.torch_optimizer import TorchOptimizer
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.buffers import Buffers
from raywake.training.parallel.ddp import Ddp, Zero


class Component(Protocol):
    """A part of a run that owns its state. A checkpoint holds the weights, and a mapping of these."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


def strategy_class(name: str, workers: int) -> type[Strategy]:
    if workers == 1:
        return Strategy
    if name == "fsdp":
        from raywake.training.parallel.fsdp import Fsdp  # late: it takes a second

        return Fsdp
    return Zero if name == "zero" else Ddp


class TrainState:
    """Results of a step stay on the device; reading one makes the host wait for a GPU."""

    def __init__(
        self,
        config: Config,
        task: Task,
        ranks: Ranks,
        schedule: Schedule,
        optimizer_class: type[torch.optim.Optimizer] | None = None,
    ) -> None:
        self._config, self._task, self._ranks, self._schedule = config, task, ranks, schedule
        kind = strategy_class(config.workers.strategy, ranks.size)
        self.strategy = kind(config.workers, config.train, config.run.seed, task, ranks)
        self.model, self._model_state = self.strategy.model, self.strategy.model_state
        self._buffers = Buffers(self.model, ranks)
        self._buffers.share()
        shared: dict[str, Any] = {"batch_size": config.train.batch_size, "skip_frozen": True}
        try:
            self.averages = {
                name: EMA(self._model_state.module, **average.arguments(), **shared)
                for name, average in config.tracked.items()
            }
        except InputError as error:
            raise InputError(f"ema: {error}") from None
        groups = parameter_groups(config.optim, task, self.model)
        for group in groups:
            group["params"] = [self._model_state.local_shard(param) for param in group["params"]]
        self.optimizer = build_optimizer(config.optim, optimizer_class, groups, list(self.averages.values()))
        self._torch_optimizer = self.optimizer if isinstance(self.optimizer, TorchOptimizer) else None
        if self._torch_optimizer:
            self._torch_optimizer.warn = partial(task.context.note, warning=True)
        if self._model_state.is_sliced:
            if isinstance(self.optimizer, TorchOptimizer):
                self.optimizer.all_reduce_sum = ranks.all_reduce_sum
            else:
                shard_gradient_norm(self.optimizer, ranks.all_reduce_sum)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = None
        if config.train.precision == "fp16":
            self.scaler = LossScaler(**config.train.loss_scale.model_dump(), device=ranks.device)
        self.structure = Structure(self.model)
        self.workers = WorkerStates(LocalState(task, self.model, self._buffers.unshared), ranks)
        self._optimizer_state = OptimizerState(self.optimizer, self._model_state, config.optim.name)
        self._components: dict[str, Component] = {
            "optimizer": self._optimizer_state,
            WORKER_STATES: self.workers,
            "strategy": self.strategy,
        }
        if self.scaler is not None:
            self._components["scaler"] = self.scaler
        self.timer = StepTimer(ranks.device)
        self.step = 0
        self.loss = torch.zeros(())
        self.bad_steps = torch.zeros((), dtype=torch.int64, device=ranks.device)  # not finite, in a row
        self.last_counted_step = torch.zeros_like(self.bad_steps)  # where that streak ends
        self.logged = MetricAccumulator()  # from `context.log`, since the last row of metrics

    def train_step(self, micro_batches: list[MicroBatch], flags: Sequence[bool] = ()) -> list[bool]:
        """Take one optimizer step. Returns rank 0's `flags`, which travel beside it."""
        wait_for_flags = self.strategy.start_flags(flags)
        tally = torch.zeros(2, dtype=torch.float64, device=self._ranks.device)
        self._set_rates()
        self._buffers.remember()
        scale = self._accumulate(micro_batches, tally)
        total, count = tally[0], tally[1]
        self.strategy.end_backward()
        self._buffers.share()
        self.timer.end("exchange" if self._ranks.size > 1 else "forward_backward")
        self.structure.check_frozen()

        # The ranks have averaged the gradients of scale * (each rank's sum). The fused pass divides once,
        # and so gives the gradient of one large batch. All ranks see the same numbers, and skip together.
        count_or_one = torch.where(count > 0, count, 1)
        self.loss = total / count_or_one
        self.optimizer.grad_scale = scale * count_or_one / self._ranks.size
        is_finite = self.loss.isfinite()
        self.optimizer.found_inf = ~is_finite | (count == 0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._model_state.is_sliced:
            self.timer.end("update")
            self._model_state.all_gather_params()
            self.timer.end("exchange")

        self._buffers.restore(self.optimizer.skipped)
        overflow = ~self.optimizer.grad_norm.isfinite().to(self._ranks.device)
        if self.scaler is not None:
            expected = ~self.scaler.exhausted  # overflows are how the scale finds its level
            self.scaler.update(overflow)
            overflow = overflow & ~expected
        self.step += 1
        self._count_nonfinite(overflow | ~is_finite)
        self.strategy.end_step()
        self.timer.end("update")
        return wait_for_flags()

    def _set_rates(self) -> None:
        if self._torch_optimizer and self._torch_optimizer.sets_own_rate:
            return
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            if peak is not None:  # as with Adafactor, which can do without
                group["lr"] = peak * self._schedule(self.step)

    def _count_nonfinite(self, is_bad: Tensor) -> None:
        """A streak that has reached the limit stays, since the loop looks only now and then."""
        counts = self.bad_steps < self._config.train.max_nonfinite_steps
        self.bad_steps = torch.where(counts, (self.bad_steps + 1) * is_bad, self.bad_steps)
        self.last_counted_step.masked_fill_(counts, self.step)

    def _accumulate(self, micro_batches: list[MicroBatch], tally: Tensor) -> Tensor | float:
        """Run the micro-batches. Sums the loss and count in `tally`. Returns the gradients' scale."""
        context, device = self._task.context, self._ranks.device
        context.step = self.step
        for micro_batch in micro_batches:
            last = micro_batch is micro_batches[-1]
            seed = derive(self._config.run.seed, SeedDomain.TRAIN, self.step, micro_batch.batch_slice.start)
            seed_all(seed, device)
            with self.strategy.accumulating(not last):
                with autocast(self._config.train.precision, device):
                    total, count = self.strategy.loss(micro_batch)
                if micro_batch is micro_batches[0]:
                    scale = self._gradient_scale(count, micro_batch.samples)
                tally[0] += total.detach()
                tally[1] += count
                scaled = total * scale
                if last:
                    wait_for_tally = self.strategy.start_sum(tally)
                    if self._ranks.size > 1:
                        self.timer.end_after_backward(scaled, "forward_backward")
                scaled.backward()
            for name, value in recorded(context).take_values():
                if micro_batch.samples:
                    self.logged.add(name, value, micro_batch.samples)
        wait_for_tally()
        return scale

    def _gradient_scale(self, count: Tensor | float, samples: int) -> Tensor | float:
        """Roughly one over the global count, times any loss scale. It is divided out exactly later."""
        batch_size = self._config.train.batch_size
        if self.scaler is None:
            return 1 / batch_size
        # In fp16 the size matters, so estimate the units in a sample from the first micro-batches.
        seen = torch.zeros(2, dtype=torch.float64, device=self._ranks.device)
        seen[0] += count
        seen[1] += samples
        self._ranks.start_sum(seen)()
        return (self.scaler.scale / (batch_size * torch.where(seen[0] > 0, seen[0] / seen[1], 1))).float()

    def metrics(self) -> dict[str, float]:
        """The loss, rate and gradient norm of the last step."""
        values = {"loss": self.loss, "lr": self.optimizer.param_groups[0]["lr"]}
        if self._torch_optimizer and self._torch_optimizer.sets_own_rate:
            values["lr"] = self._torch_optimizer.used_rate
        values["grad_norm"] = self.optimizer.grad_norm
        values["loss_scale"] = 1 if self.scaler is None else self.scaler.scale
        return {name: float(value) for name, value in values.items() if value is not None}

    @contextmanager
    def scoring(self, weights: str) -> Iterator[None]:
        """The model holds these weights, for an evaluation. A collective."""
        with self._as_base() if weights == "base" else self.averages[weights].applied():
            if weights != "base":
                self._model_state.all_gather_params()
            with self.strategy.scoring():
                yield
        if weights != "base":
            # Not after an error: the run ends then, and saves only what it holds.
            self._model_state.all_gather_params()

    def _as_base(self) -> AbstractContextManager[None]:
        return self._torch_optimizer.evaluating() if self._torch_optimizer else nullcontext()

    def base_weights(self) -> dict[str, Any]:
        with self._as_base():
            state = self._model_state.weights_to_save(plain_state(self._model_state.module))
            if (
                self._torch_optimizer and self._torch_optimizer.has_modes
            ):  # the live tensors are about to change back
                state = {key: _detached_copy(item) for key, item in state.items()}
        return state

    def put_weights(self, state: Mapping[str, Any], source: str, strict: bool = True) -> None:
        self._model_state.put(self._model_state.select_weights(state, source), source, strict)

    def contents(self) -> CheckpointState:
        model_state = self._model_state
        averages = {name: average.state_dict() for name, average in self.averages.items()}
        weights = {"base": self.base_weights()} | {
            name: model_state.weights_to_save(state.pop("weights")) for name, state in averages.items()
        }
        states = {name: component.state_dict() for name, component in self._components.items()}
        return CheckpointState(weights, {"averages": averages} | states)

    def select(self, stored: CheckpointState, source: str) -> CheckpointState:
        """Read this worker's part of a checkpoint that was opened lazily."""
        optimizer = self._optimizer_state.select(stored.components["optimizer"])
        names = [name for name in stored.weights if name == "base" or name in self.averages]
        weights = {name: self._model_state.select_weights(stored.weights[name], source) for name in names}
        return CheckpointState(weights, stored.components | {"optimizer": optimizer})

    def restore(self, step: int, contents: CheckpointState, source: str) -> list[Message]:
        """Load what `select` returned. An average that it lacks starts from the base weights."""
        if worker_states := contents.components.get(WORKER_STATES):
            declare_late_buffers(self.model, worker_states[0])
        self._model_state.put(contents.weights["base"], source)
        notes = []
        for name, average in self.averages.items():
            if name in contents.weights:
                state = contents.components["averages"][name]
                average.load_state_dict(state | {"weights": contents.weights[name]})
                continue
            average.reset()
            if name in self._config.averages:
                notes.append(Message(f"The average {name} starts again from the base weights.", warning=True))
        # A run that is older than the gradient order keeps the buckets, and so the rounding, that it had.
        states: dict[str, Any] = {"strategy": {"gradient_order": []}, **contents.components}
        for name, component in self._components.items():
            if name in states:  # an older checkpoint, or one without fp16, lacks some
                component.load_state_dict(states[name])
        self.step = step
        return notes

    def close(self) -> None:
        self.strategy.close()


def _detached_copy(item: Any) -> Any:
    return item.detach().clone() if isinstance(item, nn.Parameter) else item
