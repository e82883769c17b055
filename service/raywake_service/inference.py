"""`raywake eval` and `raywake predict`: saved weights put to work in this process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from raywake.checkpoint import files
from raywake.checkpoint.manifest import MANIFEST, Checkpoint
from raywake.config import Config
from raywake.errors import InputError
from raywake.job import Job, overrides
from raywake.modules import evaluating
from raywake.paths import PathContext
from raywake.seeds import Stream
from raywake.storage import Folder
from raywake.task import Context, Task
from raywake.training.evaluation import Evaluator
from raywake.training.learner import build_model
from raywake.training.loop import worker_task
from raywake.training.losses import autocast
from raywake.training.ranks import Ranks
from raywake.training.splits import Splits
from raywake.validation import validate
from raywake_service import exports
from raywake_service.cluster import Cluster
from raywake_service.config import override
from raywake_service.logs import output_to
from raywake_service.preflight import task_errors
from raywake_service.runs import Run
from raywake_service.signals import StopSignals


@dataclass
class Saved:
    """A checkpoint of a run, or an exported folder."""

    job: Job
    checkpoint: Checkpoint
    names: dict[str, str]  # from what the user calls some weights to what the checkpoint does

    @classmethod
    def open(cls, location: str, which: str, changes: Sequence[str]) -> "Saved":
        folder, origin = Folder.at(location), None
        if folder.has(exports.EXPORT) and folder.has(MANIFEST):
            record = folder.read_record(exports.EXPORT, exports.FORMAT, exports.VERSION)
            config, directory, origin = validate(Config, record["config"]), record["directory"], record["run"]
            checkpoint, names = Checkpoint.read(folder), {record["weights"]: "base"}
            if which not in ("best", "last", str(checkpoint.step)):
                raise InputError(f"{folder} is an export of step {checkpoint.step}. Leave --checkpoint out.")
        else:
            run = Run(location)
            config, directory, checkpoint = run._config, run._record.directory, run.checkpoint(which)
            names = {name: name for name in checkpoint.weights}
        typed = frozenset(
            item.partition("=")[0].split(".")[1] for item in changes if item.startswith("task.")
        )
        paths = PathContext(directory, must_exist=False, typed_here=typed)
        return cls(Job(override(config, changes), paths, folder, origin), checkpoint, names)

    def choose(self, weights: str | None) -> str:
        if weights is None:
            return "ema" if "ema" in self.names else next(iter(self.names))
        if weights not in self.names:
            raise InputError(
                f"--weights: {self.job.run} has no {weights}. Choose from: {', '.join(self.names)}."
            )
        return weights

    def load(self, model: nn.Module, weights: str) -> None:
        files.put_weights(
            model, files.load_weights(self.checkpoint, self.names[weights]), self.checkpoint.path
        )

    @contextmanager
    def running(self, what: str) -> Iterator[tuple[Task, nn.Module]]:
        """The task and its model. Ray starts only if a dataset needs it."""
        job = self.job
        on_gpu = job.config.workers.gpu is not False and torch.cuda.is_available()
        context = Context(
            self.checkpoint.step, device=torch.device("cuda" if on_gpu else "cpu"), restoring=True
        )
        with ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            stack.enter_context(
                output_to(Path(stack.enter_context(TemporaryDirectory(prefix="raywake-")), "log"))
            )
            stack.enter_context(Cluster(0, job.paths.directory))
            stack.callback(signals.hold)
            with task_errors(f"during {what}"), worker_task(job, context) as task:
                yield task, build_model(job, task)


def evaluate(saved: Saved, split: str, weights: str | None) -> dict[str, float]:
    chosen = list(saved.names) if weights in (None, "both") else [saved.choose(weights)]
    scores: dict[str, float] = {}
    with saved.running("evaluation") as (task, model):
        ranks = Ranks(task.context.device, alone=True)
        splits = Splits(saved.job, task, ranks, {})
        if not splits.size(split):
            raise InputError(f"--split: the task has no samples in a split named {split}.")
        for name in chosen:
            saved.load(model, name)
            scores |= Evaluator(saved.job, task, splits, ranks).score(
                model, split, name, whole=split == "test"
            )
    return scores


def predict(saved: Saved, source: str, output: str, weights: str | None) -> Folder:
    job, name = saved.job, saved.choose(weights)
    path, target = Path(os.path.abspath(source)), Folder.at(output)
    if not overrides(job.task_class(), "predict"):
        raise InputError(f"The task {job.config.task.name} has no predict() method.")
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if str(path) == str(target) or (target.is_local and os.path.isdir(target.path)):
        raise InputError(f"-o: {target} is the input or a folder. Name a file for the predictions.")
    with TemporaryDirectory(prefix="raywake-") as staging:
        written = Path(staging, target.name)
        with saved.running("prediction") as (task, model):
            saved.load(model, name)
            job.seed(Stream.EVAL, task.context)
            with (
                torch.no_grad(),
                evaluating(model),
                autocast(job.config.train.precision, task.context.device),
            ):
                task.predict(model, path, written)
        if not written.is_file():
            raise InputError("The task's predict() wrote no file at the output path that it was given.")
        target.parent.upload(written, target.name)
    return target
