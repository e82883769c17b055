"""The training loop: step, log, validate, save. Every rank runs it, and takes each branch together."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from raywake.checkpoint import files, snapshots
from raywake.checkpoint.manifest import Checkpoint, best_of, checkpoint_folder, list_checkpoints
from raywake.errors import InputError, RaywakeError
from raywake.job import Job
from raywake.mailbox import Note, Outcome, Progress
from raywake.seeds import Stream
from raywake.task import Context, Task
from raywake.training.advice import opening_notes
from raywake.training.evaluation import Evaluator, Stopped
from raywake.training.host import Host
from raywake.training.learner import Learner
from raywake.training.ranks import Ranks
from raywake.training.recorder import Pace, Recorder
from raywake.training.splits import Splits, check_sizes, split_names
from raywake.training.statistics import Statistics, merge
from raywake.training.timeline import Timeline


@contextmanager
def worker_task(job: Job, context: Context) -> Iterator[Task]:
    """The task as a worker has it: in the user's directory, with its assets loaded, and set up."""
    if job.config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    with TemporaryDirectory(prefix="raywake-") as assets:
        task = job.open_task(Path(assets), context)
        with job.in_directory():
            job.seed(Stream.TASK, context)
            task.setup()
            yield task


def train(job: Job, host: Host) -> Outcome:
    ranks = Ranks(host.device)
    context = Context(rank=ranks.rank, world_size=ranks.size, device=ranks.device)
    with worker_task(job, context) as task, ExitStack() as cleanup:
        return Loop(job, task, ranks, host, cleanup).run()


class Loop:
    def __init__(self, job: Job, task: Task, ranks: Ranks, host: Host, cleanup: ExitStack) -> None:
        self.job, self.config, self.context = job, job.config, task.context
        self.ranks, self.host = ranks, host
        self.splits = Splits(job, task, ranks, host.streams)
        check_sizes(self.config, {split: self.splits.size(split) for split in split_names(self.config)})
        self.order = self.splits.train_order()
        self.timeline = Timeline(self.config, self.order.batches)
        self.evaluator = Evaluator(job, task, self.splits, ranks, host.stop_requested)
        self.learner = cleanup.enter_context(closing(Learner(job, task, ranks, self.timeline.schedule())))
        self.found = ranks.from_first(lambda: list_checkpoints(job.run))
        self.saved_step = self.found[-1].step if self.found else None
        if self.found:
            self.restore(self.found[-1])
        self.recorder = None
        if ranks.rank == 0:
            recorder = Recorder(job.run, self.learner.step, self.config.log.tensorboard)
            self.recorder = cleanup.enter_context(closing(recorder))

    def run(self) -> Outcome:
        learner, timeline, pace = self.learner, self.timeline, Pace()
        try:
            self.begin()
            batches = self.splits.train_batches(learner.step)
            while learner.step < timeline.steps:
                started = time.perf_counter()
                pieces = next(batches)
                got_data = time.perf_counter()
                stop = self.ranks.start_flag(self.host.stop_requested())
                samples = self.order.size_of(learner.step % self.order.batches)
                learner.train_step(pieces)
                step = learner.step
                if timeline.logs(step) or self.ranks.device.type == "cpu":  # on a GPU this is a host sync
                    self.check_finite()
                pace.add(samples, started, got_data)

                if timeline.logs(step):
                    self.log(pace)
                if timeline.snapshots(step):
                    self.snapshot()
                if stop():
                    raise Stopped
                scores = self.validate() if timeline.validates(step) else {}
                if timeline.saves(step):
                    self.save(scores)
            return Outcome(True, self.test())
        except Stopped:
            if learner.step != (self.saved_step or 0):
                self.save({})
            self.host.settle()
            return Outcome(False)

    def begin(self) -> None:
        step, steps, ranks = self.learner.step, self.timeline.steps, self.ranks
        for note in opening_notes(self.learner, self.timeline, ranks):
            self.host.tell(note)
        if self.config.ema and self.config.ema.posthoc:
            buffers = self.config.ema.buffers == "average"
            ranks.from_first(lambda: snapshots.begin(self.job.run, self.learner.model, step, buffers))
        self.host.tell(Progress(step, steps, {}))
        # A stop can cut short the validation of the step that it saves.
        if self.found and not self.found[-1].metrics and self.timeline.validates(step):
            self.found[-1] = replace(self.found[-1], metrics=self.validate())
            self.flush()
            ranks.from_first(self.found[-1].commit)
        self.host.register(self.found)
        if steps == 0 and not self.found:
            self.save(self.validate() if self.timeline.validates(0) else {})

    def check_finite(self) -> bool:
        """Whether the last step was finite. Raises if too many in a row were not."""
        bad, step = int(self.learner.bad_steps), self.learner.step
        limit = self.config.train.max_nonfinite_steps
        if bad >= (min(limit, 2, step or 1) if step >= self.timeline.steps else limit):
            raise self.diverged(
                f"The loss or its gradient was non-finite (NaN or inf) in steps {step - bad + 1} to {step}"
            )
        return bad == 0

    def diverged(self, what: str) -> RaywakeError:
        kept = "No checkpoint was saved before that."
        if self.saved_step is not None:
            kept = f"The last good checkpoint, of step {self.saved_step}, is kept."
        return RaywakeError(f"{what}. {kept} Check the data, or lower optim.lr and run the command again.")

    def log(self, pace: Pace) -> None:
        learner = self.learner
        logged, learner.logged = learner.logged, Statistics()
        values = merge(self.ranks.gather(logged.on_host())) | learner.metrics() | pace.read()
        values["epoch"] = learner.step / self.order.batches
        self.record({f"train/{name}": value for name, value in values.items()})

    def record(self, metrics: dict[str, float]) -> None:
        if self.recorder:
            self.recorder.add(self.learner.step, metrics)
            self.recorder.add_images(self.learner.step, self.context._take_images())
            self.host.tell(Progress(self.learner.step, self.timeline.steps, metrics))

    def flush(self) -> None:
        if self.recorder:
            self.recorder.flush()

    def score(self) -> dict[str, float]:
        scores: dict[str, float] = {}
        self.context.step = self.learner.step
        for split in filter(self.splits.size, self.config.eval.splits):
            for weights in self.config.scored_weights:
                with self.learner.holding(weights):
                    scores |= self.evaluator.score(self.learner.model, split, weights)
        return scores

    def validate(self) -> dict[str, float]:
        try:
            scores = self.score()
        except Stopped:
            raise
        except Exception:
            # Keep the training that led here. The other ranks may be gone, so rank 0 acts alone.
            if (
                self.ranks.rank == 0
                and self.learner.step != (self.saved_step or 0)
                and self.learner.is_sound()
            ):
                self.write({})
            raise
        if scores:
            self.record(scores)
        return scores

    def save(self, scores: dict[str, float]) -> None:
        step = self.learner.step
        if not self.check_finite() and step < self.timeline.steps:
            self.host.tell(Note(f"Step {step} was not finite, so it is not saved.", warning=True))
            return
        if not self.learner.weights_are_finite():
            raise self.diverged(f"The weights are non-finite (NaN or inf) at step {step}")
        self.host.register([self.ranks.from_first(lambda: self.write(scores))])
        self.saved_step = step

    def write(self, scores: dict[str, float]) -> Checkpoint:
        self.flush()  # first, so that the history is never behind a checkpoint
        step, contents = self.learner.step, self.learner.contents()
        contents.components["data"] = self.order.settings()
        return files.save(checkpoint_folder(self.job.run, step), step, scores, contents)

    def snapshot(self) -> None:
        self.ranks.from_first(lambda: snapshots.save(self.job.run, self.learner.step, self.learner.averages))

    def restore(self, checkpoint: Checkpoint) -> None:
        contents = files.load(checkpoint)
        for name, value in self.order.settings().items():
            if (before := contents.components["data"][name]) != value:
                raise InputError(
                    f"The training data has changed since {checkpoint.path} was saved: {name} was {before} "
                    f"and is {value}. Bring that data back, or start a new run with another run.dir."
                )
        self.learner.restore(checkpoint.step, contents, checkpoint.path)

    def test(self) -> dict[str, float] | None:
        """Score the best checkpoint on the whole test split. This replaces the model's weights."""
        self.host.settle()
        if not self.splits.size("test"):
            return None
        monitor, mode = self.config.monitor, self.config.mode
        best = self.ranks.from_first(lambda: best_of(list_checkpoints(self.job.run), monitor, mode))
        assert best is not None
        self.context.step = best.step
        scores: dict[str, float] = {}
        for weights in filter(best.weights.__contains__, self.config.scored_weights):
            files.put_weights(self.learner.model, files.load_weights(best, weights), best.path)
            scores |= self.evaluator.score(self.learner.model, "test", weights, whole=True)
        if self.recorder:
            self.recorder.add_images(best.step, self.context._take_images())
            if "test" not in self.config.eval.splits:
                self.recorder.plot(best.step, scores)
        return {"step": best.step, **scores}
