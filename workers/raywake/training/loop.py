"""The training loop: step, log, validate, save. Every rank runs it, and takes each branch together."""

import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from raywake.checkpoint import save_load
from raywake.checkpoint.huggingface import weight_names
from raywake.checkpoint.manifest import Checkpoint
from raywake.data.sampling.partition import MicroBatch
from raywake.devices import peak_memory
from raywake.distributed import Ranks
from raywake.events import Message, Outcome, Progress
from raywake.job import Job, overrides
from raywake.storage.run_layout import PREDICTIONS
from raywake.task import Context, Task, recorded
from raywake.training.cadence import Cadence
from raywake.training.checkpointer import Checkpointer
from raywake.training.diagnostics import (
    AverageQualityCheck,
    check_scores_are_there,
    lane_notes,
    ranking_notes,
    startup_report,
)
from raywake.training.evaluation import Evaluator, Stopped
from raywake.training.hooks import Hooks
from raywake.training.metrics.logger import MetricsLogger, Throughput
from raywake.training.metrics.profiler import StepProfiler
from raywake.training.micro_batch_size import MicroBatchSize, is_out_of_memory
from raywake.training.optimization.optimizer_classes import optimizer_classes
from raywake.training.posthoc import SnapshotWriter
from raywake.training.recovery.replica import Replica
from raywake.training.recovery.rescuer import Rescuer
from raywake.training.rehearsal import write_attributes
from raywake.training.runtime import Runtime
from raywake.training.splits import Splits, check_sizes, ray_shards_folder, split_names
from raywake.training.task_checks import untrained_parameter_notes, unused_hook_notes
from raywake.training.train_state import TrainState
from raywake.training.warm_start import check_start, warm_start

CHECK_FINITE_EVERY = 100  # steps, however seldom the run logs


def train(job: Job, runtime: Runtime) -> Outcome:
    job = replace(job, config=job.config.model_copy(deep=True))  # `MicroBatchSize` writes into it
    ranks = Ranks(runtime.device, timeout=job.config.workers.backstop_seconds)
    job.run.retry.warn = lambda text: runtime.emit(Message(text, warning=True))
    context = Context(rank=ranks.rank, world_size=ranks.size, device=ranks.device)
    if job.config.train.epochs is None:
        context.total_steps = job.config.train.total_steps(0)
    with job.running_task(context) as task, ExitStack() as cleanup:
        return Loop(job, task, ranks, runtime, cleanup).run()


class Loop:
    def __init__(self, job: Job, task: Task, ranks: Ranks, runtime: Runtime, cleanup: ExitStack) -> None:
        self.job, self.config, self.context = job, job.config, task.context
        self.task, self.ranks, self.runtime = task, ranks, runtime
        self.micro_batch_size = MicroBatchSize(job.config, job.run, ranks)
        self.splits = Splits(job.config, task, ranks, runtime.streams, ray_shards_folder(job.config, job.run))
        check_sizes(self.config, {split: self.splits.size(split) for split in split_names(self.config)})
        self.order = self.splits.train_order()
        self.cadence = Cadence(self.config, self.order.batches)
        self.context.total_steps = self.cadence.steps
        self.train_state = cleanup.enter_context(
            closing(TrainState(self.cadence, task, ranks, optimizer_classes(job)))
        )
        strategy = self.train_state.strategy
        self.evaluator = Evaluator(
            job.config,
            task,
            self.splits,
            ranks,
            runtime.stop_requested,
            self.train_state.call,
            strategy.scoring_needs_lockstep,
            runtime.emit,
            end_round=self.train_state.teachers.serve_others,
            guard=self.train_state.guard,
        )
        self.hooks = Hooks(job.config, task, self.train_state, ranks)
        self.snapshot_writer = SnapshotWriter(job.run, self.train_state, ranks)
        self.checkpointer = Checkpointer(
            job.run, job.config, self.train_state, self.order, self.splits.bad_samples, ranks, runtime
        )
        self.found = self.checkpointer.resume()
        if not self.found and job.init_source:
            for note in warm_start(job.init_source, self.train_state, self.config, self.order):
                runtime.emit(note)
        self.first_step = self.train_state.step
        self.micro_batch_size.set_for(self.first_step)
        self.replica = Replica(job.config, task, self.train_state, ranks, self.checkpointer.contents)
        self.rescuer = Rescuer(job, self.train_state, self.replica, self.checkpointer, runtime)
        self.batches: Generator[list[MicroBatch], None, None] | None = None
        cleanup.callback(self.close_batches)
        self.is_validating = False
        self.owes_save = self.owes_scores = False  # of a step that was not finite
        self.average_check = AverageQualityCheck(self.cadence, self.train_state.averages)
        self.logger = None
        if ranks.rank == 0:
            logger = MetricsLogger(job.run, self.checkpointer.step or 0, self.config.log.tensorboard)
            self.logger = cleanup.enter_context(closing(logger))
        traced_step = self.config.log.profile_step if ranks.rank == 0 else None
        self.profiler = cleanup.enter_context(closing(StepProfiler(job.run, traced_step, runtime.emit)))
        cleanup.callback(self.checkpointer.close)

    def run(self) -> Outcome:
        try:
            return self.run_until_stopped()
        except Exception as error:
            if is_out_of_memory(error):
                advice = self.after_out_of_memory()
                if isinstance(advice, Exception):
                    self.rescuer.rescue(advice, self.logger)
                    raise advice from None
                error.add_note(advice)
            self.rescuer.rescue(error, self.logger)
            raise

    def run_until_stopped(self) -> Outcome:
        train_state, cadence, checkpointer = self.train_state, self.cadence, self.checkpointer
        throughput, timer = Throughput(), train_state.timer
        try:
            self.begin()
            while not cadence.is_last(train_state.step):
                self.before_step()
                started = time.perf_counter()
                micro_batches = self.next_batch()
                got_data = time.perf_counter()
                timer.end("data")
                samples = self.order.size_of(self.order.place_of(train_state.step)[1])
                flags = self.runtime.stop_requested(), *checkpointer.status()
                stop, save_has_ended, save_is_overdue, task_stops = train_state.train_step(
                    micro_batches, flags, self.splits.bad_samples
                )
                self.hooks.after_step(task_stops)
                self.end_here_if_told()
                step = train_state.step
                throughput.add(samples, started, got_data)
                row = self.training_row(throughput) if cadence.logs(step) else None
                self.replica.step_is_whole()  # from here on, a failure does not cost this step

                self.pass_on_notes()
                self.replica.share()
                if self.checks_finite(step):
                    self.check_finite()
                if save_has_ended:
                    with timer.measuring("saving"):
                        checkpointer.commit_pending()
                if row is not None:
                    self.log(row)
                if cadence.snapshots(step):
                    with timer.measuring("saving"):
                        self.snapshot_writer.save()
                if step == self.first_step + 1:
                    self.check_structure()
                    for note in untrained_parameter_notes(self.task, train_state.model):
                        self.runtime.emit(note)
                    checkpointer.preallocate()
                if stop and self.check_finite():  # or at the next finite step, which can be saved
                    raise Stopped
                self.validate_and_save(save_is_overdue)
                if self.job.rehearsal and step >= self.first_step + self.job.rehearsal.steps:
                    raise Stopped
            best = checkpointer.finish()
            self.replica.end()
            return Outcome(True, self.test(best), self.stop_reason())
        except Stopped:
            if self.has_unsaved_steps() and self.check_finite():
                if not self.is_validating:
                    train_state.workers.gather()
                checkpointer.save({}, self.flush)
            checkpointer.wait()
            return Outcome(False)

    def next_batch(self) -> list[MicroBatch]:
        step = self.train_state.step
        if self.batches is None or self.micro_batch_size.changes_at(step):
            self.close_batches()
            self.micro_batch_size.set_for(step)
            self.batches = self.splits.train_batches(step, self.train_state.strategy.training_needs_lockstep)
        return next(self.batches)

    def close_batches(self) -> None:
        """End the loader's processes and threads, since this process may go on to run the loop again."""
        if self.batches is not None:
            self.batches.close()

    def after_out_of_memory(self) -> Exception | str:
        """The error with which to take the step again, or else advice for the user."""
        if self.train_state.is_in_forward:
            return self.micro_batch_size.after_out_of_memory(self.train_state.step)
        if self.is_validating:
            return f"Evaluation takes {self.config.eval_batch_size} samples at a time. Lower eval.batch_size."
        return "A smaller train.micro_batch_size, or workers.strategy=zero, leaves more memory free."

    def begin(self) -> None:
        step, steps, model = self.train_state.step, self.cadence.steps, self.train_state.model
        if not self.found:
            check_start(step, steps)
        notes = startup_report(self.train_state, self.cadence, self.ranks, resumed=bool(self.found))
        has_scores = any(map(self.splits.size, self.config.scored_splits))
        check_scores_are_there(self.config, self.train_state, has_scores)
        ranking = ranking_notes(self.cadence, has_scores)
        lanes = lane_notes(self.order, len(self.ranks.nodes()))
        for note in (*notes, *ranking, *lanes, *unused_hook_notes(type(self.task))):
            self.runtime.emit(note)
        self.checkpointer.clock.start(has_scores)
        self.checkpointer.check_storable()
        self.checkpointer.store_frozen(self.found[-1] if self.found else None)
        self.ranks.broadcast_from_rank0(lambda: weight_names.store_config(self.job.run, model))
        if self.config.ema and self.config.ema.posthoc:
            self.snapshot_writer.begin(self.checkpointer.step)
            if self.found and self.cadence.snapshots(step):
                self.snapshot_writer.save_if_missing()
        self.runtime.emit(Progress(step, steps, {}))
        self.end_here_if_told()
        if self.found:
            self.catch_up_after_resume()
        if not self.found and step >= steps:  # a run that only evaluates
            self.save(self.validate() if self.cadence.validates(step) else {})

    def catch_up_after_resume(self) -> None:
        """Do what was still due in a step that a stop or a failure has saved. Register the checkpoints."""
        step, cadence, (*earlier, resumed) = self.train_state.step, self.cadence, self.found
        skipped_saves = list(
            filter(cadence.saves, range(step - int(self.train_state.bad_steps) + 1, step + 1))
        )
        self.owes_save, self.owes_scores = bool(skipped_saves), any(map(cadence.validates, skipped_saves))
        if self.lacks_validation(resumed) and cadence.validates(step):
            scores = self.scores_to_store(self.validate())
            self.flush()
            if overrides(type(self.task), "after_validation"):  # it may have changed the weights
                self.runtime.register(earlier)
                self.save(scores)
                self.checkpointer.supersede(resumed)
                return
            if scores:
                resumed = self.checkpointer.rescore(resumed, scores)
        self.runtime.register([*earlier, resumed])

    def scores_to_store(self, scores: dict[str, float]) -> dict[str, float]:
        """For a checkpoint that only a stop or a failure has caused. It must not change which is the best."""
        step = self.train_state.step
        is_finite = self.cadence.is_last(step) or not self.train_state.bad_steps
        return scores if is_finite and (self.owes_scores or self.cadence.ranks_by_scores(step)) else {}

    def lacks_validation(self, resumed: Checkpoint) -> bool:
        """A stop or an error can cut short the validation of the step that it saves."""
        validated = self.train_state.early_stopping.validated_step
        return not resumed.metrics if validated is None else validated != resumed.step

    def end_here_if_told(self) -> None:
        """Patience or the task makes this step the last, which is validated and saved as any last one is."""
        if self.train_state.early_stopping.reason is not None:
            self.cadence.stopped_at = self.train_state.step

    def stop_reason(self) -> str | None:
        stopping = self.train_state.early_stopping
        return stopping.reason if self.train_state.step < self.cadence.steps else stopping.task_reason

    def before_step(self) -> None:
        train_state = self.train_state
        self.profiler.before_step(train_state.step + 1)
        if self.job.rehearsal:
            folder = Path(self.job.rehearsal.folder)
            optimizers = [part.inner for it in train_state.updates for part in it.optimizer.torch_parts]
            write_attributes(folder, train_state.step, self.task, train_state.model, optimizers)
        train_state.timer.start_step()

    def has_unsaved_steps(self) -> bool:
        return self.train_state.step not in (self.first_step, self.checkpointer.step)

    def checks_finite(self, step: int) -> bool:
        """Whether to look at this step's result, which on a GPU is a host sync."""
        return self.cadence.logs(step) or step % CHECK_FINITE_EVERY == 0

    def check_finite(self) -> bool:
        """Whether the last step was finite. Raises if too many in a row were not."""
        bad, step = int(self.train_state.bad_steps), self.train_state.step
        limit = self.config.train.max_nonfinite_steps
        if bad >= (min(limit, 2, step or 1) if self.cadence.is_last(step) else limit):
            self.checkpointer.commit_pending()
            raise self.checkpointer.diverged(self.train_state.describe_bad_steps())
        return bad == 0

    def training_row(self, throughput: Throughput) -> dict[str, float]:
        """The part of this step's metrics that needs no collective."""
        train_state = self.train_state
        values = train_state.logged.read() | train_state.metrics() | throughput.read()
        values |= train_state.timer.read() | self.splits.train_metrics()
        if "tokens_per_sample" in values:
            values["tokens_per_s"] = values["tokens_per_sample"] * values["samples_per_s"]
        values["epoch"] = train_state.step / self.order.batches
        row = {f"train/{name}": value for name, value in values.items()}
        self.rescuer.note_row(row)
        return row

    def log(self, row: dict[str, float]) -> None:
        if self.ranks.device.type == "cuda":
            peaks = self.ranks.gather(peak_memory(self.ranks.device))
            row["train/peak_memory_gb"] = max(peaks or [peak_memory(self.ranks.device)]) / 1e9
        self.record(row)

    def record(self, metrics: dict[str, float]) -> None:
        self.pass_on_notes()
        if self.logger:
            self.logger.add_images(self.train_state.step, recorded(self.context).take_images())
        if self.logger and metrics:
            self.logger.add(self.train_state.step, metrics)
            self.runtime.emit(Progress(self.train_state.step, self.cadence.steps, metrics))

    def flush(self) -> None:
        if self.logger:
            self.logger.flush()

    def score(self) -> dict[str, float]:
        scores: dict[str, float] = {}
        self.context.step = self.train_state.step
        self.train_state.teachers.catch_up()
        for split in filter(self.splits.size, self.config.eval.splits):
            for weights in self.config.scored_weights:
                with self.train_state.scoring(weights):
                    scores |= self.score_split(split, weights)
        return scores

    def score_split(self, split: str, weights: str, whole: bool = False) -> dict[str, float]:
        output = None
        if suffix := self.config.eval.predictions:
            name = f"step-{self.context.step:08d}-{split}-{weights}.{suffix.lstrip('.')}"
            output = self.job.run / PREDICTIONS / name
        scores = self.evaluator.score(self.train_state.model, split, weights, whole, output)
        self.pass_on_notes()
        return scores

    def pass_on_notes(self) -> None:
        for message in recorded(self.context).take_messages():
            self.runtime.emit(message)

    def validate_and_save(self, is_overdue: bool) -> None:
        step, cadence = self.train_state.step, self.cadence
        owed = self.owes_save and self.check_finite()
        scores = self.validate() if cadence.validates(step) or (owed and self.owes_scores) else {}
        is_good = self.config.checkpoint.every == "auto" and self.checkpointer.would_keep(scores)
        if not (cadence.saves(step) or is_overdue or is_good or owed):
            return
        if self.check_finite() or cadence.is_last(step):
            self.owes_save = self.owes_scores = False
            self.save(scores if owed or cadence.ranks_by_scores(step) else {})
            return
        if not self.owes_save:
            self.runtime.emit(
                Message(f"Step {step} was not finite, so the next finite one is saved.", warning=True)
            )
        self.owes_save, self.owes_scores = True, self.owes_scores or bool(scores)

    def validate(self) -> dict[str, float]:
        # A save that cuts this short needs the workers' state from before it, since a resume validates again.
        self.train_state.workers.gather()
        self.replica.before_validation()
        self.is_validating = True
        scores = self.score()
        self.replica.before_validation_hook()
        row = scores | self.hooks.after_validation(scores)
        self.is_validating = False
        self.hooks.agree_on_stop()
        if self.logger and (images := recorded(self.context).take_images()):
            self.logger.add_images(self.train_state.step, images)
            self.logger.flush()  # no other rank has them

        def finish() -> None:
            self.train_state.after_validation(scores)
            self.rescuer.note_row(row)
            self.rescuer.note_scores(self.scores_to_store(scores))

        self.replica.after_validation(finish)
        self.end_here_if_told()
        self.record(row)
        for note in self.average_check.notes(self.train_state.step, scores):
            self.runtime.emit(note)
        return scores

    def save(self, scores: dict[str, float]) -> None:
        self.check_structure()
        with self.train_state.timer.measuring("saving"):
            self.train_state.workers.gather()
            self.checkpointer.save(scores, self.flush)  # the history is never behind a checkpoint
            self.rescuer.note_save(scores)

    def check_structure(self) -> None:
        for note in self.train_state.structure.check_parameters():
            self.runtime.emit(note)

    def test(self, best: Checkpoint) -> dict[str, float] | None:
        """Score the best checkpoint on the whole test split. This replaces the model's weights."""
        if not self.splits.size("test"):
            return None
        self.context.step = best.step
        states = save_load.load_component(best, save_load.WORKER_STATES) or []
        scores: dict[str, float] = {}
        teachers = self.train_state.teachers
        teachers.use(partial(self.train_state.load_average, best))
        for weights in filter(best.weights.__contains__, self.config.scored_weights):
            self.train_state.put_weights(save_load.load_weights(best, weights, lazy=True), best.path)
            self.train_state.workers.load_state_dict(states)
            teachers.weights_changed()
            teachers.catch_up()
            with self.train_state.strategy.scoring():
                scores |= self.score_split("test", weights, whole=True)
        if self.logger:
            self.logger.add_images(best.step, recorded(self.context).take_images())
            if "test" not in self.config.eval.splits:
                self.logger.plot(best.step, scores)
        return {"step": best.step, **scores}
