"""Saved weights put to work in this process: evaluation, prediction, and new BatchNorm statistics."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raywake.checkpoint import save_load
from raywake.config.schema import Config
from raywake.distributed import Ranks
from raywake.errors import InputError
from raywake.job import Job
from raywake.modules import evaluating
from raywake.seeds import SeedDomain
from raywake.storage.path import StoragePath
from raywake.task import Context, Task
from raywake.training.evaluation import Evaluator, store_written
from raywake.training.local_state import LocalState, declare_late_buffers
from raywake.training.loop import worker_task
from raywake.training.losses import autocast
from raywake.training.model.model_setup import materialize, new_model
from raywake.training.splits import Splits
from raywake.training.update_bn import measured_statistics
from raywake_service.cluster.session import Cluster
from raywake_service.config.redaction import redact
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display
from raywake_service.console.signals import StopSignals
from raywake_service.launch.preflight import require_hook, task_errors
from raywake_service.runs.weights import SavedModel, WeightsSpec


class _Loaded:
    """A task with its model and data, as one worker."""

    def __init__(self, saved: SavedModel, task: Task, display: Display) -> None:
        self.display = display
        self.job, self.task, self._source = _as_one_worker(saved.job), task, saved.checkpoint.path
        self.model = new_model(self.job, task)
        materialize(self.job, task, self.model)
        self._local = LocalState(task, self.model)
        self._local_state = save_load.first_workers_state(saved.checkpoint)
        declare_late_buffers(self.model, self._local_state)
        self.ranks = Ranks(task.context.device, alone=True)
        self.splits = Splits(self.job, task, self.ranks, {})

    def load(self, state: dict[str, Any], bn_batches: int | None = None) -> dict[str, Any]:
        """Put the weights in the model. Returns them, with any statistics that were measured anew."""
        save_load.put_weights(self.model, state, self._source)
        self._local.load_state_dict(self._local_state)
        if not bn_batches:
            return state
        return self.load(
            state | measured_statistics(self.job, self.task, self.splits, self.model, bn_batches)
        )


def _as_one_worker(job: Job) -> Job:
    """With micro-batches no larger than in training, which is what is known to fit in memory."""
    config = job.config.model_copy(deep=True)
    config.data.ray_data = "stream"  # the task's keys may name other data now, and the run is not to change
    config.eval.batch_size = config.eval_batch_size
    share = math.ceil(config.train.batch_size / config.workers.fewest)
    config.train.micro_batch_size = min(share, config.train.micro_batch_size or share)
    return replace(job, config=config)


@contextmanager
def _loaded(saved: SavedModel, what: str) -> Iterator[_Loaded]:
    """Ray starts only if a dataset needs it, and what it prints is dropped."""
    job = saved.job
    device = torch.device(
        "cuda" if job.config.workers.gpu is not False and torch.cuda.is_available() else "cpu"
    )
    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals())
        display = stack.enter_context(Display(stack.enter_context(output_to(Path(os.devnull)))))
        stack.enter_context(Cluster(0))
        stack.callback(signals.hold)
        context = Context(saved.checkpoint.step, device=device, restoring=True)
        with task_errors(f"during {what}"), worker_task(job, context) as task:
            yield _Loaded(saved, task, display)
    for text, warning in context._take_notes():
        print(redact(f"{'Warning: ' * warning}{text}"), file=sys.stderr)


def with_new_statistics(saved: SavedModel, state: dict[str, Any], bn_batches: int) -> dict[str, Any]:
    with _loaded(saved, "the BatchNorm pass") as loaded:
        return loaded.load(state, bn_batches)


def evaluate(
    saved: SavedModel, split: str, choices: Mapping[WeightsSpec, StoragePath | None], bn_batches: int | None
) -> dict[str, float]:
    """Each choice comes with the file for its predictions, if any."""
    scores: dict[str, float] = {}
    with _loaded(saved, "evaluation") as loaded:
        if not loaded.splits.size(split):
            raise InputError(f"--split: the task has no samples in a split named {split}.")
        evaluator = Evaluator(loaded.job, loaded.task, loaded.splits, loaded.ranks)
        evaluator.emit = lambda event: loaded.display.counted(*event)
        for choice, output in choices.items():
            loaded.load(saved.state(choice), bn_batches)
            scores |= evaluator.score(loaded.model, split, choice.name, split == "test", output)
    return scores


def best_choice(
    config: Config, split: str, choices: Sequence[WeightsSpec], scores: Mapping[str, float]
) -> tuple[WeightsSpec, str]:
    """By the metric that ranks checkpoints, or else by the loss. Returns that metric's name too."""
    metric = config.monitor.split("/", 2)[2] if config.monitor else "loss"
    sign = -1 if config.monitor and config.mode == "max" else 1

    def rank(choice: WeightsSpec) -> tuple[float, ...]:
        values = sign * scores[f"{split}/{choice.name}/{metric}"], scores[f"{split}/{choice.name}/loss"]
        return tuple(math.inf if math.isnan(value) else value for value in values)

    return min(choices, key=rank), metric


def predict(saved: SavedModel, source: str, output: str, choice: WeightsSpec) -> StoragePath:
    job, path = saved.job, Path(os.path.abspath(source))
    require_hook(job, "predict")
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    target = _output_file(output, [str(path)])
    with _loaded(saved, "prediction") as loaded:
        task, model = loaded.task, loaded.model
        loaded.load(saved.state(choice))
        task.context.weights = choice.name
        job.seed(SeedDomain.EVAL, task.context)
        with torch.no_grad(), evaluating(model), autocast(job.config.train.precision, task.context.device):
            store_written(target, "predict", partial(task.predict, model, path))
    return target


def picture_features(folder: str, output: str, backbone: str, grid: int) -> StoragePath:
    from raywake.recipes.retrieval.pictures import write_features

    target, source = _output_file(output, []), Path(os.path.abspath(folder))
    with StopSignals(), output_to(Path(os.devnull)) as terminal, Display(terminal) as display:
        progress = partial(display.counted, "Making features")
        with task_errors("while making features"):
            store_written(
                target, "features", lambda path: write_features(source, path, backbone, grid, progress)
            )
    return target


def predictions_file(saved: SavedModel, output: str) -> StoragePath:
    """For `evaluate`."""
    require_hook(saved.job, "write_predictions", "-o: ")
    with task_errors("while starting"):
        return _output_file(output, list(vars(saved.job.new_task().config).values()))


def _output_file(output: str, inputs: Sequence[object]) -> StoragePath:
    target = StoragePath.at(output)
    if str(target) in inputs or (target.is_local and os.path.isdir(target.path)):
        raise InputError(f"-o: {target} is the input or a folder. Name a file for the predictions.")
    return target
