"""After a failure, writes the checkpoint and the history that rank 0 would have written."""

from collections import deque
from collections.abc import Mapping
from contextlib import closing

from raywake.events import LogLine, Message
from raywake.job import Job
from raywake.storage.metrics_log import last_step
from raywake.training.checkpointer import Checkpointer, Diverged, SaveFailed
from raywake.training.metrics.logger import MetricsLogger
from raywake.training.recovery.offers import Offer, Rescue
from raywake.training.recovery.replica import Replica
from raywake.training.runtime import Runtime
from raywake.training.train_state import TrainState

Metrics = Mapping[str, float]


class Rescuer:
    """Every rank has one, and tells it what rank 0 writes in the background."""

    def __init__(
        self,
        job: Job,
        train_state: TrainState,
        replica: Replica,
        checkpointer: Checkpointer,
        runtime: Runtime,
    ) -> None:
        self._job, self._train_state, self._replica = job, train_state, replica
        self._checkpointer, self._runtime = checkpointer, runtime
        self._first_step = train_state.step
        self._rows: deque[tuple[int, Metrics]] = deque()
        self._scores: dict[int, Metrics] = {}
        self._saving: tuple[int, Metrics] = 0, {}

    def note_row(self, row: Metrics) -> None:
        """Rows are kept until a checkpoint is stored after them, since each save flushes the history."""
        while self._rows and self._rows[0][0] < (self._checkpointer.stored_step or 0):
            self._rows.popleft()
        self._rows.append((self._train_state.step, row))

    def note_scores(self, scores: Metrics) -> None:
        """Those that a checkpoint of this step is to have."""
        self._scores = {self._train_state.step: scores}

    def note_save(self, scores: Metrics) -> None:
        self._replica.copy_save()
        self._saving = self._train_state.step, scores

    def rescue(self, error: Exception, logger: MetricsLogger | None) -> None:
        """Leave the other ranks, and return when whichever of them was chosen has saved."""
        if self._train_state.strategy.model_state.is_sliced:  # a save in flight needs this rank
            self._checkpointer.let_save_end()
        self._runtime.leave(error)
        self._checkpointer.let_save_end()
        forbids_saving = isinstance(error, Diverged | SaveFailed)
        if logger:
            logger.close()
        offer = Offer(forbids_saving=forbids_saving)
        if not forbids_saving:
            try:
                offer = self._replica.offer()
            except Exception as problem:  # after an error of CUDA's, nothing on the GPU can be read
                self._runtime.emit(LogLine(f"The state cannot be read for a last save: {problem!r}"))
        if self._checkpointer.step == self._checkpointer.stored_step:
            offer = offer._replace(has_unfinished_save=False)
        self._runtime.rescue(offer, self._try_saving)

    def _try_saving(self, rescue: Rescue) -> int | Message | None:
        """Returns the step that is now stored, or why it is not."""
        step, scores = self._saving
        if rescue.point is not None:
            step = rescue.point.step
            scores = self._scores.get(step, {}) if rescue.point.is_validated else {}
        if step <= max(self._first_step, self._checkpointer.stored_step or 0):
            return None
        try:
            self._train_state.structure.check_parameters()
            self._write_history(step)
            self._checkpointer.save_alone(self._replica.state_for(rescue), step, scores)
        except Exception as error:  # the state may be broken in the very way that has ended the step
            return Message(f"Step {step} was not saved after the failure: {error}", warning=True)
        return step

    def _write_history(self, step: int) -> None:
        run = self._job.run
        stored = min(last_step(run), step)
        with closing(MetricsLogger(run, stored, self._job.config.log.tensorboard)) as logger:
            for row_step, row in self._rows:
                if stored <= row_step <= step:  # the last stored step may lack its validation
                    logger.add(row_step, row, plots=row_step > stored)
            logger.flush()
