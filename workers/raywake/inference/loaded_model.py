"""A task with its model, built as a single worker would, into which saved weights can be loaded."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raywake.checkpoint import save_load
from raywake.config.schema import Config
from raywake.distributed import Ranks
from raywake.ema.average import EMA, STATE_VERSION
from raywake.ema.blueprint import Blueprint
from raywake.errors import InputError
from raywake.events import Emit
from raywake.inference.weights import SavedModel, WeightsSpec
from raywake.modules import evaluating
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_all
from raywake.storage.outputs import store_written
from raywake.storage.path import StoragePath
from raywake.task import Context, Task, provide_averages, recorded
from raywake.training.evaluation import Evaluator
from raywake.training.local_state import LocalState, declare_late_buffers
from raywake.training.losses import autocast
from raywake.training.model.model_setup import materialize, new_model
from raywake.training.splits import Splits
from raywake.training.teachers import Teachers
from raywake.training.update_bn import measured_statistics


@contextmanager
def loaded_model(saved: SavedModel, emit: Emit, device: torch.device) -> Iterator["LoadedModel"]:
    """The task's notes go to `emit` at the end of the block."""
    context = Context(saved.checkpoint.step, device=device, restoring=True)
    context.total_steps = save_load.load_component(saved.checkpoint, save_load.RUN_LENGTH)
    if context.total_steps is None and saved.job.config.train.epochs is None:  # an older checkpoint
        context.total_steps = saved.job.config.train.total_steps(0)
    with host_generators_kept(), saved.job.running_task(context) as task:
        yield LoadedModel(saved, task, emit)
    for message in recorded(context).take_messages():
        emit(message)


class LoadedModel:
    def __init__(self, saved: SavedModel, task: Task, emit: Emit) -> None:
        self.task, self._saved, self._emit = task, saved, emit
        self._config = _as_one_worker(saved.job.config)
        self._ranks = Ranks(task.context.device, alone=True)
        self.model = new_model(task, self._config.run.seed)
        blueprint = Blueprint(self.model)
        materialize(task, self.model, self._config.run.seed, self._config.train.channels_last)
        self._local = LocalState(task, self.model)
        self._local_state = save_load.first_workers_state(saved.checkpoint)
        declare_late_buffers(self.model, self._local_state)
        self._modes = save_load.load_component(saved.checkpoint, save_load.TEACHERS) or {}
        self._teachers = Teachers(blueprint, task, list(self._config.averages), self._stored_average)
        self._asked_for: set[str] = set()
        provide_averages(task.context, self._teacher)

    def _teacher(self, name: str) -> nn.Module:
        """An average is read only if the task asks for it. It has the mode that it had in training."""
        module = self._teachers.get(name)
        if name not in self._asked_for:
            self._asked_for.add(name)
            self._teachers.load_state_dict({name: self._modes.get(name, [])})
        return module

    def _stored_average(self, name: str) -> EMA:
        saved = self._saved
        if name not in saved.names:
            raise InputError(
                f"The task calls context.average({name!r}), but {saved.checkpoint.path} does not hold that "
                f"average. Use the run itself, or an export with --weights {name}."
            )
        match = self._config.averages[name].match
        average = EMA(self.model, match=match, skip_frozen=True)
        average.load_state_dict(
            {"version": STATE_VERSION, "step": 0, "weights": saved.state(WeightsSpec(name))}
        )
        return average

    def _call(self, function: Callable[[], None]) -> None:
        self._teachers.reset_buffers()
        function()

    @cached_property
    def _splits(self) -> Splits:
        return Splits(self._config, self.task, self._ranks)

    def load(self, state: dict[str, Any], bn_batches: int | None = None) -> dict[str, Any]:
        """Put the weights in the model. Returns them, with any BatchNorm statistics measured anew."""
        save_load.put_weights(self.model, state, self._saved.checkpoint.path)
        self._local.load_state_dict(self._local_state)
        self._teachers.catch_up()
        if not bn_batches:
            return state
        seed, precision = self._config.run.seed, self._config.train.precision
        statistics = measured_statistics(self.task, self._splits, self.model, bn_batches, seed, precision)
        return self.load(state | statistics)

    def score(self, split: str, weights: str, predictions: StoragePath | None) -> dict[str, float]:
        """`weights` is the name of those that are loaded."""
        if not self._splits.size(split):
            raise InputError(f"--split: the task has no samples in a split named {split}.")
        evaluator = Evaluator(
            self._config, self.task, self._splits, self._ranks, call=self._call, emit=self._emit
        )
        return evaluator.score(self.model, split, weights, split == "test", predictions)

    def predict(self, weights: str, source: Path, target: StoragePath) -> None:
        context = self.task.context
        context.weights = weights
        seed_all(derive(self._config.run.seed, SeedDomain.EVAL), context.device)
        with torch.no_grad(), evaluating(self.model), autocast(self._config.train.precision, context.device):
            store_written(target, "predict", partial(self.task.predict, self.model, source))


def _as_one_worker(trained_with: Config) -> Config:
    """Micro-batches stay no larger than in training, which is what is known to fit in memory."""
    config = trained_with.model_copy(deep=True)
    config.eval.batch_size = config.eval_batch_size
    per_worker = math.ceil(config.train.batch_size / config.workers.fewest)
    config.train.micro_batch_size = min(per_worker, config.train.micro_batch_limit or per_worker)
    return config
