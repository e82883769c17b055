"""The training loop: step, log, validate, save. Every rank runs it, and takes each branch together."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.checkpoint import save_load
from raywake.checkpoint.huggingface import weight_names
from raywake.checkpoint.manifest import Checkpoint
from raywake.devices import backend_settings, peak_memory
from raywake.distributed import Ranks
from raywake.events import Note, Outcome, Progress
from raywake.job import Job
from raywake.seeds import Stream
from raywake.storage.run_layout import PREDICTIONS
from raywake.task import Context, Task
from raywake.training.attribute_digests import write_attributes
from raywake.training.cadence import Timeline
from raywake.training.checkpointer import Keeper
from raywake.training.diagnostics import AveragesWatch, lane_notes, opening_notes, ranking_notes
from raywake.training.evaluation import Evaluator, Stopped
from raywake.training.metrics.accumulator import Statistics, merge
from raywake.training.metrics.logger import Pace, Recorder
from raywake.training.metrics.profiler import StepProfiler
from raywake.training.posthoc import Snapshotter
from raywake.training.runtime import Host
from raywake.training.splits import Splits, check_sizes, split_names
from raywake.training.train_state import Learner
from raywake.training.warm_start import begin_from, check_start

CHECK_FINITE_EVERY = 100  # steps, on a GPU, however seldom the run logs


@contextmanager
def worker_task(job: Job, context: Context) -> Iterator[Task]:
    """The task as a worker has it: in the user's directory, with its assets loaded, and set up."""
    train = job.config.train
    tf32 = True if train.tf32 == "auto" else train.tf32
    settings = backend_settings(context.device, tf32, train.cudnn_benchmark, train.deterministic)
    with settings, TemporaryDirectory(prefix="raywake-") as assets:
        task = job.open_task(Path(assets), context)
        with job.surroundings():
            job.seed(Stream.TASK, context)
            task.setup()
            yield task


def train(job: Job, host: Host) -> Outcome:
    ranks = Ranks(host.device, timeout=job.config.workers.backstop_seconds)
    job.run.patience.warn = lambda text: host.tell(Note(text, warning=True))
    context = Context(rank=ranks.rank, world_size=ranks.size, device=ranks.device)
    with worker_task(job, context) as task, ExitStack() as cleanup:
        return Loop(job, task, ranks, host, cleanup).run()


class Loop:
    def __init__(self, job: Job, task: Task, ranks: Ranks, host: Host, cleanup: ExitStack) -> None:
        self.job, self.config, self.context = job, job.config, task.context
        self.task, self.ranks, self.host = task, ranks, host
        self.splits = Splits(job, task, ranks, host.streams)
        check_sizes(self.config, {split: self.splits.size(split) for split in split_names(self.config)})
        self.order = self.splits.train_order()
        self.timeline = Timeline(self.config, self.order.batches)
        self.learner = cleanup.enter_context(closing(Learner(job, task, ranks, self.timeline.schedule())))
        strategy = self.learner.strategy
        self.evaluator = Evaluator(
            job,
            task,
            self.splits,
            ranks,
            host.stop_requested,
            strategy.call,
            strategy.scores_in_step,
            host.tell,
        )
        self.snapshotter = Snapshotter(job.run, self.learner, ranks)
        self.keeper = Keeper(job, self.learner, self.order, ranks, host)
        self.found = self.keeper.resume()
        if not self.found and job.origin:
            for note in begin_from(job.origin, self.learner, self.config, self.order):
                host.tell(note)
        self.first_step = self.learner.step
        self.is_validating = False
        self.owes_save = self.owes_scores = False  # of a step that was not finite
        self.averages_watch = AveragesWatch(self.config, self.learner.averages)
        self.recorder = None
        if ranks.rank == 0:
            recorder = Recorder(job.run, self.keeper.step or 0, self.config.log.tensorboard)
            self.recorder = cleanup.enter_context(closing(recorder))
        traced_step = self.config.log.profile_step if ranks.rank == 0 else None
        self.profiler = cleanup.enter_context(closing(StepProfiler(job.run, traced_step, host.tell)))
        cleanup.callback(self.keeper.close)

    def run(self) -> Outcome:
        learner, timeline, keeper, pace = self.learner, self.timeline, self.keeper, Pace()
        try:
            self.begin()
            batches = self.splits.train_batches(learner.step, learner.strategy.trains_in_step)
            while learner.step < timeline.steps:
                self.before_step()
                started = time.perf_counter()
                pieces = next(batches)
                got_data = time.perf_counter()
                samples = self.order.size_of(learner.step % self.order.batches)
                flags = self.host.stop_requested(), *keeper.status()
                stop, save_has_ended, save_is_overdue = learner.train_step(pieces, flags)
                step = learner.step
                if self.checks_finite(step):
                    self.check_finite()
                pace.add(samples, started, got_data)

                if save_has_ended:
                    keeper.register()
                if timeline.logs(step):
                    self.log(pace)
                if timeline.snapshots(step):
                    self.snapshotter.save()
                if step == self.first_step + 1:
                    self.check_structure()
                    keeper.reserve()
                if stop and self.check_finite():  # or at the next finite step, which can be saved
                    raise Stopped
                self.validate_and_save(save_is_overdue)
                if self.job.rehearsal and step >= self.first_step + self.job.rehearsal.steps:
                    raise Stopped
            return Outcome(True, self.test(keeper.finish()))
        except Stopped:
            if self.has_unsaved_steps() and self.check_finite():
                if not self.is_validating:
                    learner.workers.gather(before_validation=timeline.validates(learner.step))
                keeper.save({}, self.flush)
            keeper.settle()
            return Outcome(False)

    def begin(self) -> None:
        step, steps, model = self.learner.step, self.timeline.steps, self.learner.model
        if not self.found:
            check_start(step, steps)
        notes = opening_notes(self.learner, self.timeline, self.ranks, resumed=bool(self.found))
        ranking = ranking_notes(self.timeline, has_scores=any(map(self.splits.size, self.scored_splits())))
        for note in (*notes, *ranking, *lane_notes(self.order, len(self.ranks.nodes()))):
            self.host.tell(note)
        self.keeper.check_storable()
        self.ranks.from_first(lambda: weight_names.store_config(self.job.run, model))
        if self.config.ema and self.config.ema.posthoc:
            self.snapshotter.begin(self.keeper.step)
        self.host.tell(Progress(step, steps, {}))
        # A stop can cut short the validation of the step that it saves.
        is_unscored = self.found and (not self.found[-1].metrics or self.learner.workers.lack_validation)
        if is_unscored and self.timeline.validates(step):
            scores = self.validate()
            self.flush()
            self.found[-1] = self.keeper.rescore(self.found[-1], scores)
        self.host.register(self.found)
        if not self.found and step >= steps:  # a run that only evaluates
            self.save(self.validate() if self.timeline.validates(step) else {})

    def before_step(self) -> None:
        learner = self.learner
        self.profiler.before_step(learner.step + 1)
        if self.job.rehearsal:
            folder = Path(self.job.rehearsal.folder)
            write_attributes(folder, learner.step, self.task, learner.model, learner.optimizer)

    def scored_splits(self) -> list[str]:
        return self.config.eval.splits if self.config.eval.every else []

    def has_unsaved_steps(self) -> bool:
        return self.learner.step not in (self.first_step, self.keeper.step)

    def checks_finite(self, step: int) -> bool:
        """Whether to look at this step's result, which on a GPU is a host sync."""
        return self.ranks.device.type == "cpu" or self.timeline.logs(step) or step % CHECK_FINITE_EVERY == 0

    def check_finite(self) -> bool:
        """Whether the last step was finite. Raises if too many in a row were not."""
        bad, step = int(self.learner.bad_steps), self.learner.step
        limit = self.config.train.max_nonfinite_steps
        if bad >= (min(limit, 2, step or 1) if step >= self.timeline.steps else limit):
            self.keeper.register()
            last = int(self.learner.last_counted_step)
            raise self.keeper.diverged(
                f"The loss or its gradient was non-finite (NaN or inf) in steps {last - bad + 1} to {last}"
            )
        return bad == 0

    def log(self, pace: Pace) -> None:
        learner = self.learner
        logged, learner.logged = learner.logged, Statistics()
        values = merge(self.ranks.gather(logged.on_host())) | learner.metrics() | pace.read()
        values |= self.splits.train_metrics()
        if self.ranks.device.type == "cuda":
            values["peak_memory_gb"] = max(self.ranks.gather(peak_memory(self.ranks.device)), default=0) / 1e9
        values["epoch"] = learner.step / self.order.batches
        self.record({f"train/{name}": value for name, value in values.items()})

    def record(self, metrics: dict[str, float]) -> None:
        self.pass_on_notes()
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
                with self.learner.scoring(weights):
                    scores |= self.score_split(split, weights)
        return scores

    def score_split(self, split: str, weights: str, whole: bool = False) -> dict[str, float]:
        output = None
        if suffix := self.config.eval.predictions:
            name = f"step-{self.context.step:08d}-{split}-{weights}.{suffix.lstrip('.')}"
            output = self.job.run / PREDICTIONS / name
        scores = self.evaluator.score(self.learner.model, split, weights, whole, output)
        self.pass_on_notes()
        return scores

    def pass_on_notes(self) -> None:
        for note in self.context._take_notes():
            self.host.tell(Note(*note))

    def validate_and_save(self, is_overdue: bool) -> None:
        step, timeline = self.learner.step, self.timeline
        owed = self.owes_save and self.check_finite()
        scores = self.validate() if timeline.validates(step) or (owed and self.owes_scores) else {}
        is_good = self.config.checkpoint.every == "auto" and self.keeper.would_keep(scores)
        if not (timeline.saves(step) or is_overdue or is_good or owed):
            return
        if self.check_finite() or step >= timeline.steps:
            self.owes_save = self.owes_scores = False
            self.save(scores)
            return
        if not self.owes_save:
            self.host.tell(
                Note(f"Step {step} was not finite, so the next finite one is saved.", warning=True)
            )
        self.owes_save, self.owes_scores = True, self.owes_scores or bool(scores)

    def validate(self) -> dict[str, float]:
        # A save that cuts this short needs the workers' state from before it, since a resume validates again.
        self.learner.workers.gather(before_validation=True)
        self.is_validating = True
        try:
            scores = self.score()
        except Stopped:
            raise
        except Exception:
            if self.has_unsaved_steps() and not self.learner.bad_steps:
                self.keeper.rescue(self.flush)
            raise
        self.is_validating = False
        if scores:
            self.record(scores)
        for note in self.averages_watch.notes(scores):
            self.host.tell(note)
        return scores

    def save(self, scores: dict[str, float]) -> None:
        self.check_structure()
        self.learner.workers.gather()
        self.keeper.save(scores, self.flush)  # the history is never behind a checkpoint

    def check_structure(self) -> None:
        for note in self.learner.structure.check_parameters():
            self.host.tell(note)

    def test(self, best: Checkpoint) -> dict[str, float] | None:
        """Score the best checkpoint on the whole test split. This replaces the model's weights."""
        if not self.splits.size("test"):
            return None
        self.context.step = best.step
        states = save_load.load_component(best, save_load.WORKER_STATES) or []
        scores: dict[str, float] = {}
        for weights in filter(best.weights.__contains__, self.config.scored_weights):
            self.learner.put_weights(save_load.load_weights(best, weights, lazy=True), best.path)
            self.learner.workers.load_state_dict(states)
            with self.learner.strategy.scoring():
                scores |= self.score_split("test", weights, whole=True)
        if self.recorder:
            self.recorder.add_images(best.step, self.context._take_images())
            if "test" not in self.config.eval.splits:
                self.recorder.plot(best.step, scores)
        return {"step": best.step, **scores}
