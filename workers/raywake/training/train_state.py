"""What changes as a run goes on (model, averages, optimizers), and the step that changes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.save_load import (
    RUN_LENGTH,
    TEACHERS,
    WORKER_STATES,
    CheckpointState,
    Component,
    load_weights,
)
from raywake.config.optimizers import section_of
from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.ema import EMA
from raywake.ema.average import STATE_VERSION
from raywake.errors import InputError
from raywake.events import Message
from raywake.modules import plain_state
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Task, provide_averages, recorded
from raywake.training import early_stopping
from raywake.training.accumulation import GradientAccumulator, copied
from raywake.training.bad_samples import BadSamples
from raywake.training.cadence import Cadence
from raywake.training.collective_guard import CollectiveGuard
from raywake.training.local_state import LocalState, WorkerStates, declare_late_buffers
from raywake.training.metrics import logged_values
from raywake.training.metrics.step_timer import StepTimer
from raywake.training.model.structure import Structure
from raywake.training.optimization.combined import CombinedOptimizer
from raywake.training.optimization.groups import parameter_groups, task_groups
from raywake.training.optimization.optimizer_state import OptimizerState
from raywake.training.optimization.scheduler import TaskScheduler
from raywake.training.optimization.unrounded import UnroundedWeights
from raywake.training.optimization.update import Update
from raywake.training.parallel.base import Strategy
from raywake.training.parallel.buffers import Buffers
from raywake.training.parallel.ddp import Ddp, Zero
from raywake.training.parallel.sharded_teachers import ShardedTeachers
from raywake.training.recovery.side_effects import SideEffects
from raywake.training.teachers import Teachers

BAD_STEPS = "nonfinite_steps"


def strategy_class(name: str, workers: int) -> type[Strategy]:
    if workers == 1:
        return Strategy
    if name == "fsdp":
        from raywake.training.parallel.fsdp import Fsdp  # late: it takes a second

        return Fsdp
    return Zero if name == "zero" else Ddp


class TrainState:
    """Results of a step stay on the device; reading one makes the host wait for a GPU.

    Attributes:
        is_recoverable: whether this rank alone could save the run after a failure.
        is_in_forward: true in the forward and backward passes of an update.
        is_torn: true from the start of an update, until the loop finds the step whole.
        has_side_effects: whether the last step's forward passes have changed the model on some rank.
    """

    def __init__(
        self,
        cadence: Cadence,
        task: Task,
        ranks: Ranks,
        optimizer_classes: Mapping[str, type[Optimizer]] = MappingProxyType({}),
    ) -> None:
        config = self._config = cadence.config
        self._cadence, self._task, self._ranks = cadence, task, ranks
        kind = strategy_class(config.workers.strategy, ranks.size)
        self.guard = CollectiveGuard(ranks)  # for the task's hooks
        self.strategy = kind(config.workers, config.train, config.optim.phases, config.run.seed, task, ranks)
        self.model, self._model_state = self.strategy.model, self.strategy.model_state
        self._buffers = Buffers(self.model, ranks)
        self._buffers.share()
        self.averages = self._new_averages()
        self.updates = self._new_updates(optimizer_classes)
        self._unrounded = UnroundedWeights(self._model_state.module, self.updates)
        self.teachers = self._new_teachers()
        self.structure = Structure(self.model)
        self.local_state = LocalState(task, self.model, self._buffers.unshared)
        self.workers = WorkerStates(self.local_state, ranks)
        self.logged = logged_values.LoggedValues(ranks)
        self.side_effects = SideEffects(self.model, self._buffers)
        self.is_recoverable = config.workers.recovery and not self._model_state.is_sliced
        self.is_torn = self.has_side_effects = self.is_in_forward = False
        self.early_stopping = early_stopping.EarlyStopping(config)
        self._components: dict[str, Component] = {}
        for update in self.updates:
            self._components |= update.components(self._model_state)
        self._components |= {
            WORKER_STATES: self.workers,
            "strategy": self.strategy,
            TEACHERS: self.teachers,
            early_stopping.COMPONENT: self.early_stopping,
            logged_values.COMPONENT: self.logged,
        }
        self.schedulers = [item for update in self.updates for item in update.schedulers.values()]
        self.timer = StepTimer(ranks.device)
        self._accumulator = GradientAccumulator(
            config, task.context, self.strategy, self.teachers, ranks, self.timer
        )
        self.step = 0
        self.skipped = torch.tensor(False)  # whether the last step changed nothing
        self.bad_steps = torch.zeros((), dtype=torch.int64, device=ranks.device)  # not finite, in a row
        self.last_counted_step = torch.zeros_like(self.bad_steps)  # where that streak ends

    def _new_averages(self) -> dict[str, EMA]:
        averages = {}
        for name, average in self._config.tracked.items():
            arguments = average.tensor_arguments() | self._cadence.decay_arguments(average)
            try:
                averages[name] = EMA(self._model_state.module, **arguments, skip_frozen=True)
            except InputError as error:
                raise InputError(f"ema: {error}") from None
        return averages

    def _new_updates(self, classes: Mapping[str, type[Optimizer]]) -> list[Update]:
        """The last one moves the averages, in its own pass over the weights."""
        model_state, configs = self._model_state, self._config.optim.updates
        given, updates = task_groups(self._task, self.model), list[Update]()
        all_reduce_sum = self._ranks.all_reduce_sum if model_state.is_sliced else None
        for phase, config in configs.items():
            groups = parameter_groups(
                config, given, self.model, self._own_parameters(phase), section_of(phase)
            )
            for group in (group for own in groups.values() for group in own):
                group["params"] = [model_state.local_shard(param) for param in group["params"]]
            emas = list(self.averages.values()) if len(updates) == len(configs) - 1 else []
            optimizer = CombinedOptimizer(config, groups, classes, emas, all_reduce_sum)
            updates.append(Update(phase, config, optimizer, self._task, self._cadence))
        return updates

    def _new_teachers(self) -> Teachers:
        strategy, task, workers = self.strategy, self._task, self._config.workers
        names, lookup = list(self._config.averages), self.averages.__getitem__
        if self._model_state.is_sliced and names:
            teachers: Teachers = ShardedTeachers(
                strategy, task, names, lookup, workers, self._ranks, self.guard
            )
        else:
            teachers = Teachers(strategy.blueprint, task, names, lookup, strategy.prepare_teacher)
        # Traced, the call that builds a teacher would give another graph than the calls after a resume.
        get = teachers.get if workers.compile is False else torch.compiler.disable(teachers.get)
        provide_averages(task.context, get)
        return teachers

    def _own_parameters(self, phase: str | None) -> set[Tensor] | None:
        return None if phase is None else self.strategy.phases[phase].own

    def train_step(
        self,
        micro_batches: list[MicroBatch],
        flags: Sequence[bool] = (),
        bad_samples: BadSamples | None = None,
    ) -> list[bool]:
        """Take one step. Returns rank 0's `flags`, and whether any rank has called `context.stop`."""
        context = self._task.context
        context.step = self.step
        flags = [flag and self._ranks.rank == 0 for flag in flags]
        due = [update for update in self.updates if update.is_due(self.step)]
        for update in due:
            context.phase = update.phase
            batches = micro_batches if update is due[-1] else copied(micro_batches)
            is_bad, heard = self._update(update, batches, flags, bad_samples)
            if update is due[0]:
                self.skipped, any_bad = update.skipped, is_bad
            else:
                self.skipped, any_bad = self.skipped & update.skipped, any_bad | is_bad
        context.phase = None
        if due[-1] is not self.updates[-1] and self.averages:
            self.updates[-1].optimizer.move_averages(self.skipped)
        self.teachers.weights_changed()
        for scheduler in self.schedulers:
            scheduler.after_step()
        self.step += 1
        self._count_nonfinite(any_bad)
        self.timer.end("update")
        return heard

    def _update(
        self,
        update: Update,
        micro_batches: list[MicroBatch],
        flags: Sequence[bool],
        bad_samples: BadSamples | None,
    ) -> tuple[Tensor, list[bool]]:
        """Forward, backward and the optimizers' step, for one loss.

        Returns whether that was not finite, and the flags as `train_step` does.
        """

        def own_flags() -> list[bool]:
            stops = recorded(self._task.context).stop_reason is not None
            has_side_effects = self.is_recoverable and self.side_effects.has_any()
            met_bad_samples = bad_samples is not None and bad_samples.has_new
            return [*flags, stops, met_bad_samples, self.logged.has_unshared, has_side_effects]

        self.strategy.begin_update(update.phase)
        update.set_rates(self.step)
        self._buffers.remember()
        if self.is_recoverable:
            self.side_effects.before_forward()
        self.is_in_forward = True
        total, count, scale, wait_for_flags = self._accumulator.run(
            micro_batches, update.scaler, self.logged, own_flags
        )
        self._buffers.share()
        # What else needs all ranks comes before the update, so that a lost rank cannot leave it half done.
        *heard, met_bad_samples, has_logged_more, self.has_side_effects = wait_for_flags()
        if met_bad_samples and bad_samples is not None:
            bad_samples.share()
        if has_logged_more:
            self.logged.share_the_rest()
        if self.is_recoverable:
            self._ranks.confirm_collectives()
        self.timer.end("exchange" if self._ranks.size > 1 else "forward_backward")
        self.structure.check_frozen()

        if update.optimizer.torch_parts and self._ranks.size > 1 and not self._model_state.is_sliced:
            # An optimizer that draws random numbers must draw the same on all ranks, or their weights part.
            number = self.updates.index(update)
            seed_all(
                derive(self._config.run.seed, SeedDomain.OPTIMIZER, self.step, number), self._ranks.device
            )
        self.is_torn, self.is_in_forward = True, False
        is_bad = update.apply(total, count, scale, self._ranks.size)
        self.logged.keep()
        if self._model_state.is_sliced:
            self.timer.end("update")
            self._model_state.all_gather_params(self._own_parameters(update.phase))
            self.timer.end("exchange")
        self._buffers.restore(update.skipped)
        self.strategy.end_update()
        if update.phase is not None:
            self.timer.end("update")
        return is_bad, heard

    def undo_forward(self) -> bool:
        """After a failure before an update: undo what its forward passes did. Returns whether that worked."""
        if not self.is_in_forward:
            return True
        self.model.zero_grad()  # a save may need the memory
        return self._buffers.undo() and not self.side_effects.has_written_weights()

    def keys_of_own_entries(self) -> list[str]:
        """Those in the model's `state_dict` that may differ between the ranks, or that no step can undo."""
        return [*self._buffers.irregular(), *self.local_state.extra_state_keys()]

    def _count_nonfinite(self, is_bad: Tensor) -> None:
        """A streak that has reached the limit stays, since the loop looks only now and then."""
        counts = self.bad_steps < self._config.train.max_nonfinite_steps
        streak = (self.bad_steps + 1) * is_bad
        for update in self.updates:
            if update.bad_streak is not None:  # the steps in which a phase rests do not end its streak
                streak = torch.maximum(streak, update.bad_streak * is_bad)
        self.bad_steps = torch.where(counts, streak, self.bad_steps)
        self.last_counted_step.masked_fill_(counts, self.step)

    def describe_bad_steps(self) -> str:
        bad, last = int(self.bad_steps), int(self.last_counted_step)
        for update in self.updates:
            if update.bad_streak is not None and int(update.bad_streak) >= bad:
                problem = f"The loss or gradient of the phase {update.phase} was non-finite (NaN or inf)"
                return f"{problem} in each of its {bad} steps up to step {last}"
        return f"The loss or its gradient was non-finite (NaN or inf) in steps {last - bad + 1} to {last}"

    def after_validation(self, scores: Mapping[str, float]) -> None:
        """Only validations at `eval.every` count, so that a run that is extended equals a straight one."""
        self.early_stopping.validated_step = self.step
        if not self._cadence.due(self._config.eval.every, self.step):
            return
        self.early_stopping.count(self.step, scores)
        if (score := scores.get(self._config.monitor or "")) is not None:
            for scheduler in self.schedulers:
                scheduler.after_validation(score)

    def hook_has_run(self) -> None:
        """It may have written to the weights, or given them other memory."""
        self._model_state.follow()
        self.teachers.weights_changed()

    def metrics(self) -> dict[str, float]:
        """The loss, rate and gradient norm of the last step, or of each phase's last."""
        return {name: value for update in self.updates for name, value in update.metrics().items()}

    def call(self, function: Callable[[], None]) -> None:
        """Run code that uses the model, within `scoring`."""
        self.teachers.reset_buffers()
        self.strategy.call(function)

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

    @contextmanager
    def _as_base(self) -> Iterator[bool]:
        """Yields whether the parameters differ from those in training, as a schedule-free optimizer's do."""
        with_modes = [part for it in self.updates for part in it.optimizer.torch_parts if part.has_modes]
        with ExitStack() as stack:
            for optimizer in with_modes:
                stack.enter_context(optimizer.evaluating())
            yield bool(with_modes)

    def base_weights(self) -> dict[str, Any]:
        with self._as_base() as will_change_back:
            state = self._model_state.weights_to_save(plain_state(self._model_state.module))
            return {key: _detached_copy(item) for key, item in state.items()} if will_change_back else state

    def load_average(self, checkpoint: Checkpoint, name: str) -> EMA:
        """Give an average a checkpoint's weights: the base ones, if the checkpoint is older than it."""
        average = self.averages[name]
        state = load_weights(checkpoint, name if name in checkpoint.weights else "base", lazy=True)
        weights = self._model_state.select_weights(state, checkpoint.path)
        average.load_state_dict({"version": STATE_VERSION, "step": average.step, "weights": weights})
        return average

    def put_weights(self, state: Mapping[str, Any], source: str) -> None:
        self._model_state.put(self._model_state.select_weights(state, source), source)

    def start_from(self, state: Mapping[str, Any], source: str) -> None:
        """Take some weights as those of step 0. The averages start as copies of them."""
        weights = self._model_state.select_weights(state, source)
        self._model_state.put(weights, source, strict=False)
        self._put_unrounded(weights, {})
        for average in self.averages.values():
            average.reset()

    def _put_unrounded(self, weights: Mapping[str, Any], components: Mapping[str, Any]) -> None:
        if self._unrounded.put(weights, components):
            self._model_state.all_gather_params()

    def contents(self) -> CheckpointState:
        model_state = self._model_state
        averages = {name: average.state_dict() for name, average in self.averages.items()}
        weights = {"base": self.base_weights()} | {
            name: model_state.weights_to_save(state.pop("weights")) for name, state in averages.items()
        }
        states = {name: component.state_dict() for name, component in self._components.items()}
        if bad_steps := int(self.bad_steps):  # as a failure may leave them
            states[BAD_STEPS] = bad_steps
        return CheckpointState(weights, {"averages": averages, RUN_LENGTH: self._cadence.steps} | states)

    def select(self, stored: CheckpointState, source: str) -> CheckpointState:
        """Read this worker's part of a checkpoint that was opened lazily."""
        optimizers = {
            name: component.select(stored.components[name])
            for name, component in self._components.items()
            if isinstance(component, OptimizerState) and name in stored.components
        }
        names = [name for name in stored.weights if name == "base" or name in self.averages]
        weights = {name: self._model_state.select_weights(stored.weights[name], source) for name in names}
        return CheckpointState(weights, stored.components | optimizers)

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
            elif isinstance(component, TaskScheduler):
                component.load_state_dict({"steps": step})
        self._put_unrounded(contents.weights["base"], states)
        self.teachers.weights_changed()
        self.step = step
        self.bad_steps.fill_(states.get(BAD_STEPS, 0))
        return notes

    def close(self) -> None:
        provide_averages(self._task.context, None)
        self.guard.close()
        self.strategy.close()


def _detached_copy(item: Any) -> Any:
    return item.detach().clone() if isinstance(item, nn.Parameter) else item
