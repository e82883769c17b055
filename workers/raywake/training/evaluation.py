"""Scores the weights that a model holds on one split, counting each sample once."""

import operator
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from raywake.config.schema import Config
from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.events import EvalProgress
from raywake.modules import evaluating
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.storage.outputs import store_written
from raywake.storage.path import StoragePath
from raywake.task import Task, recorded
from raywake.training.collective_guard import CollectiveGuard
from raywake.training.losses import autocast, summed
from raywake.training.metrics.accumulator import MetricAccumulator, merge
from raywake.training.metrics.task_metrics import TaskMetrics, named_scores
from raywake.training.splits import Splits

REPORT_SECONDS = 2.0
UNEVEN_BATCHES = (
    "Workers may get different numbers of batches, so return statistics from evaluate(), or update "
    "torchmetrics objects from build_metrics(). Both are merged for you."
)
NO_OWN_SYNC = "The states of the objects from build_metrics() are merged already, so leave the call out."
ON_ONE_WORKER = (
    "This hook runs on one worker, and its statistics are merged already. A torchmetrics compute() is a "
    "collective: return the object from build_metrics(), or make it with sync_on_compute=False."
)


class Stopped(Exception):
    """All ranks have left an evaluation together, because the run was asked to stop."""


@dataclass
class Evaluator:
    config: Config
    task: Task
    splits: Splits
    ranks: Ranks
    stop_requested: Callable[[], bool] = lambda: False
    call: Callable[[Callable[[], None]], None] = operator.call  # runs code that uses the model
    lockstep: bool = False  # whether a rank that has no batch must run a padding one
    emit: Callable[[EvalProgress], None] = lambda _: None
    end_round: Callable[[], None] = lambda: None  # all ranks call it, whether or not they had a batch
    guard: CollectiveGuard = field(default_factory=CollectiveGuard, kw_only=True)

    def __post_init__(self) -> None:
        self._metrics = TaskMetrics(self.task, self.config)

    def score(
        self,
        model: nn.Module,
        split: str,
        weights: str,
        whole: bool = False,
        output: StoragePath | None = None,
    ) -> dict[str, float]:
        """Metrics named SPLIT/WEIGHTS/NAME, on every rank.

        `whole` sets `eval.limit_batches` aside. `output` is a file for the task's predictions.
        """
        context, statistics = self.task.context, MetricAccumulator()
        limit = None if whole else self.config.eval.limit_batches
        context.split, context.weights = split, weights
        told = time.monotonic()
        self._metrics.begin()
        try:
            with torch.no_grad(), evaluating(model):
                for number, micro_batches in enumerate(self.splits.eval_rounds(split, limit, self.lockstep)):
                    stop = self.ranks.start_flags(self.stop_requested())
                    with self.guard.watching("evaluate() or loss()", UNEVEN_BATCHES):
                        for micro_batch in micro_batches:
                            batch = number * self.ranks.size + self.ranks.rank
                            self.call(partial(self._add_batch, model, micro_batch, batch, statistics))
                        self.end_round()
                    if any(stop()):
                        raise Stopped
                    if self.ranks.rank == 0 and time.monotonic() - told > REPORT_SECONDS:
                        told = time.monotonic()
                        self.emit(self._progress(split, weights, (number + 1) * self.ranks.size, limit))
            metrics = self._conclude(statistics, output)
        finally:
            self._metrics.end()
            context.split = context.weights = None
        return {f"{split}/{weights}/{name}": value for name, value in metrics.items()}

    def _progress(self, split: str, weights: str, batches: int, limit: int | None) -> EvalProgress:
        size, samples = self.config.eval_batch_size, self.splits.size(split) or 1
        total = min(samples, limit * size) if limit else samples
        done = min(batches * size, total)
        return EvalProgress(f"Scoring the {weights} weights on {split}", done, done / total)

    def _add_batch(
        self, model: nn.Module, micro_batch: MicroBatch, number: int, statistics: MetricAccumulator
    ) -> None:
        # The same draws for a batch whatever the step, the weights and the rank, so that scores compare.
        seed = derive(self.config.run.seed, SeedDomain.EVAL, number)
        seed_all(seed, self.ranks.device)
        batch = micro_batch.batch
        with (
            autocast(self.config.train.precision, self.ranks.device),
            self._metrics.batch(number, micro_batch.samples),
        ):
            values = self.task.evaluate(model, batch)
            if not isinstance(values, Mapping):
                raise InputError(f"The task's evaluate() must return a dict; got {type(values).__name__}.")
            if "loss" not in values:
                seed_all(seed, self.ranks.device)
                with self._metrics.second_pass():
                    values = {"loss": summed(self.task.loss(model, batch), micro_batch.samples), **values}
        values = dict(recorded(self.task.context).take_values()) | dict(values)
        if micro_batch.samples:
            for name, value in values.items():
                statistics.add(name, value, micro_batch.samples, number)

    def _conclude(self, statistics: MetricAccumulator, output: StoragePath | None) -> dict[str, float]:
        """Rank 0 merges and summarizes, while the others wait in the guard."""
        is_first = self.ranks.rank == 0
        parts = self.ranks.gather((statistics.on_host(), self._metrics.on_host()))
        merged = merge(own for own, _ in parts)
        with self.guard.watching("metrics' compute()", NO_OWN_SYNC):
            results = self._metrics.compute([states for _, states in parts]) if is_first else {}
        computed = named_scores(results, merged)
        merged |= results
        if output is not None:
            with self.guard.watching("write_predictions()", ON_ONE_WORKER):
                if is_first:
                    store_written(output, "write_predictions", partial(self.task.write_predictions, merged))
        with self.guard.watching("summarize()", ON_ONE_WORKER):
            metrics = self._summarize(merged, computed) if is_first else {}
        return self.ranks.broadcast_from_rank0(lambda: metrics)

    def _summarize(self, merged: Mapping[str, Any], computed: Mapping[str, float]) -> dict[str, float]:
        metrics = {"loss": merged["loss"], **computed, **self.task.summarize(merged)}
        self._metrics.check_monitored(metrics)
        if missing := [name for name in self.task.metric_names if name not in metrics]:
            raise InputError(
                f"The task declares the metric {missing[0]}, but gave only: {', '.join(metrics)}."
            )
        return {name: float(value) for name, value in metrics.items()}
