"""Scores the weights that a model holds on one split, counting each sample once."""

import operator
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from raywake.training.losses import autocast, summed
from raywake.training.metrics.accumulator import MetricAccumulator, merge
from raywake.training.splits import Splits

REPORT_SECONDS = 2.0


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
        try:
            with torch.no_grad(), evaluating(model):
                for number, micro_batches in enumerate(self.splits.eval_rounds(split, limit, self.lockstep)):
                    stop = self.ranks.start_flags(self.stop_requested())
                    for micro_batch in micro_batches:
                        batch = number * self.ranks.size + self.ranks.rank
                        self.call(partial(self._add_batch, model, micro_batch, batch, statistics))
                    self.end_round()
                    if any(stop()):
                        raise Stopped
                    if self.ranks.rank == 0 and time.monotonic() - told > REPORT_SECONDS:
                        told = time.monotonic()
                        self.emit(self._progress(split, weights, (number + 1) * self.ranks.size, limit))
            parts = self.ranks.gather(statistics.on_host())
            metrics = self.ranks.broadcast_from_rank0(lambda: self._summarize(merge(parts), output))
        finally:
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
        with autocast(self.config.train.precision, self.ranks.device):
            values = self.task.evaluate(model, batch)
            if not isinstance(values, Mapping):
                raise InputError(f"The task's evaluate() must return a dict; got {type(values).__name__}.")
            if "loss" not in values:
                seed_all(seed, self.ranks.device)
                values = {"loss": summed(self.task.loss(model, batch), micro_batch.samples), **values}
        values = dict(recorded(self.task.context).take_values()) | dict(values)
        if micro_batch.samples:
            for name, value in values.items():
                statistics.add(name, value, micro_batch.samples, number)

    def _summarize(self, merged: Mapping[str, Any], output: StoragePath | None) -> dict[str, float]:
        if output is not None:
            store_written(output, "write_predictions", partial(self.task.write_predictions, merged))
        metrics = {"loss": merged["loss"], **self.task.summarize(merged)}
        if missing := [name for name in self.task.metric_names if name not in metrics]:
            raise InputError(
                f"The task declares the metric {missing[0]}, but gave only: {', '.join(metrics)}."
            )
        return {name: float(value) for name, value in metrics.items()}
