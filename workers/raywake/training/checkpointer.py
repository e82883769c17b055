"""A run's checkpoints as the loop sees them: the one to resume from, saves, and the final model."""

import bisect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from raywake.checkpoint import atomic, retention, save_load
from raywake.checkpoint.async_saver import AsyncSaver
from raywake.checkpoint.final import write_final
from raywake.checkpoint.manifest import Checkpoint, list_checkpoints, weights_file
from raywake.checkpoint.save_load import CheckpointState, SavePlan
from raywake.checkpoint.scan import CheckpointScan, clear_leftovers, require_averages
from raywake.checkpoint.shared_work import find_damage
from raywake.config import name_template
from raywake.config.schema import Config
from raywake.data.sampling.order import SampleOrder
from raywake.distributed import Ranks
from raywake.errors import DamageError, InputError, RaywakeError, StorageError
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import CHECKPOINTS, FINAL
from raywake.training.bad_samples import BadSamples
from raywake.training.frozen_weights import FrozenWeights
from raywake.training.runtime import Runtime
from raywake.training.save_clock import SaveClock
from raywake.training.train_state import TrainState


class Diverged(RaywakeError):
    """The loss or the weights are not finite, so the present state is not worth saving."""


class SaveFailed(StorageError):
    """A checkpoint could not be written, so there is no use in trying another."""


class Checkpointer:
    """Rank 0 writes, or every rank its slices. All ranks call each method, unless it says otherwise.

    Attributes:
        step: that of the newest checkpoint, which may still be in flight.
        stored_step: that of the newest one that is known to be stored.
    """

    def __init__(
        self,
        run: StoragePath,
        config: Config,
        train_state: TrainState,
        order: SampleOrder,
        bad_samples: BadSamples,
        ranks: Ranks,
        runtime: Runtime,
    ) -> None:
        self._run, self._config, self._train_state = run, config, train_state
        self._order, self._ranks, self._runtime = order, ranks, runtime
        self._bad_samples = bad_samples
        self._saver = AsyncSaver()
        sliced = train_state.strategy.model_state.is_sliced
        self._writers = ranks.for_another_thread() if sliced else Ranks(ranks.device, alone=True)
        self._writes = sliced or ranks.rank == 0
        self._frozen = FrozenWeights(run, ranks, self._writers, sliced)
        self.clock = SaveClock(config)
        self._top_scores: list[float] = []  # of the saved checkpoints, signed so that the best is least
        self.stored_step: int | None = None
        self.step: int | None = None

    @property
    def _in_flight(self) -> bool:
        return self.step != self.stored_step

    def resume(self) -> list[Checkpoint]:
        """Restore the newest valid checkpoint, if there is one. Returns the valid ones, oldest first."""
        run, config = self._run, self._config
        scan = self._ranks.broadcast_from_rank0(lambda: CheckpointScan(run, config))
        while latest := scan.latest:
            damage = self._restore(latest)
            if not damage:
                break
            scan.mark_corrupt(latest, damage)
        self.step = self.stored_step = latest.step if latest else None

        def tidy() -> list[Checkpoint]:
            clear_leftovers(run, config)
            scan.to_prune()  # Ray is about to prune
            scan.quarantine(self._runtime.emit)
            for copy in scan.copies:
                self._runtime.emit(
                    Message(f"{copy} is a renamed checkpoint, so it is neither used nor pruned.")
                )
            return scan.valid

        found = self._ranks.broadcast_from_rank0(tidy)
        for checkpoint in found:
            self._note_score(checkpoint.metrics)
        return found

    def _restore(self, checkpoint: Checkpoint) -> str | None:
        """Returns the damage that any rank has found."""
        require_averages(checkpoint, list(self._config.tracked), self._config)
        damage = None
        try:
            contents = self._train_state.select(save_load.load(checkpoint, lazy=True), checkpoint.path)
        except DamageError as error:
            damage = str(error)
        seen = self._ranks.gather(damage)
        if damage := self._ranks.broadcast_from_rank0(lambda: next(filter(None, seen), None)):
            return damage
        self._check_data(contents.components["data"], checkpoint)
        self._bad_samples.load_state_dict(contents.components["data"])
        for note in self._train_state.restore(checkpoint.step, contents, checkpoint.path):
            self._runtime.emit(note)
        return None

    def _check_data(self, stored: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        if changes := self._order.changes(stored):
            name, (before, now) = next(iter(changes.items()))
            what = f"{name} was {before} and is {now}"
            if "shards" in changes:
                what = "the train split's files have other contents, or its held-out samples are others"
            raise InputError(
                f"The training data has changed since {checkpoint.path} was saved: {what}. "
                "Bring that data back, or start a new run with another run.dir."
            )
        if stored.get("stamps") != self._order.stamps:
            problem = f"The train split's Parquet files have been copied or rewritten since {checkpoint.path}"
            advice = "Their layout is the same, so the run goes on. If their rows differ, start a new run."
            self._runtime.emit(Message(f"{problem} was saved. {advice}", warning=True))

    def status(self) -> tuple[bool, bool]:
        """Whether a save has ended, and whether the clock calls for one. Only rank 0's answer counts."""
        return self._saver.has_ended, not self._in_flight and self.clock.is_due()

    def would_keep(self, scores: Mapping[str, float]) -> bool:
        """Whether a checkpoint with these scores would be among the best. If all are kept: the very best."""
        score, keep = retention.signed_score(scores, self._config), self._config.checkpoint.keep or 1
        return score is not None and (len(self._top_scores) < keep or score < self._top_scores[keep - 1])

    def _note_score(self, scores: Mapping[str, float | None]) -> None:
        score = retention.signed_score(scores, self._config)
        if score is not None:
            bisect.insort(self._top_scores, score)

    def check_storable(self) -> None:
        """Raises now, and not at the first save, if some state cannot be saved."""
        self._train_state.workers.gather()
        if self._writes:
            plan = SavePlan.of(self.contents())
            if self._config.checkpoint.final:
                for file in map(weights_file, plan.weights):
                    (self._run / FINAL / file).check_size(plan.whole_size(file))

    def store_frozen(self, resumed: Checkpoint | None) -> None:
        """Before the first step: store the frozen weights, if saves are to leave them out."""
        if self._config.checkpoint.frozen == "once":
            state = self._train_state
            self._frozen.begin(state.base_weights(), state.structure.frozen_keys(), resumed)

    def preallocate(self) -> None:
        """Allocate the staging memory once the optimizer has its state, so that the first save is quick."""
        if self._writes:
            self._saver.preallocate(self._save_plan())

    def save(self, scores: Mapping[str, float], flush_metrics: Callable[[], None]) -> None:
        """Returns once the state is copied. `flush_metrics` runs in the background, before the write."""
        self.commit_pending()
        with self.clock.saving():
            if self._writes:
                self._start(self._save_plan(), self._train_state.step, scores, flush_metrics)
        self._note_score(scores)
        self.step = self._train_state.step

    def let_save_end(self) -> None:
        """After a failure, on any rank: wait for the save in flight, whether it succeeds or not."""
        with suppress(RuntimeError):  # the error that led here says more
            self._saver.collect()

    def save_alone(self, contents: CheckpointState, step: int, scores: Mapping[str, float]) -> None:
        """After a failure, on any one rank: store this step, unless it is stored."""
        if all(checkpoint.step != step for checkpoint in list_checkpoints(self._run)):
            atomic.clear_leftovers(self._run / CHECKPOINTS / self._name(step, scores))  # of a lost rank 0
            self._start(SavePlan.of(self._frozen.left_out_of(contents)), step, scores, lambda: None)
            self._saver.collect()

    def commit_pending(self) -> None:
        """Wait for the save in flight and hand it to the store. If it has failed, so does the run."""
        if self._in_flight:
            own = self._saver.collect()
            saved = self._ranks.broadcast_from_rank0(lambda: own)
            assert saved is not None
            self.stored_step = saved.step
            self._runtime.register([saved])

    def wait(self) -> None:
        """Wait until all is saved and pruned."""
        self.commit_pending()
        self._runtime.wait_for_pruning()

    def rescore(self, checkpoint: Checkpoint, scores: Mapping[str, float]) -> Checkpoint:
        """Give a checkpoint that the store has not seen yet its scores."""
        self._ranks.broadcast_from_rank0(
            lambda: replace(Checkpoint.read(checkpoint.folder), metrics=scores).commit()
        )
        self._note_score(scores)
        return replace(checkpoint, metrics=scores)

    def supersede(self, old: Checkpoint) -> None:
        """Remove a checkpoint that the store has not seen, once the save in flight has taken its place."""
        saved = self._saver.collect()
        saved = self._ranks.broadcast_from_rank0(lambda: saved)
        assert saved is not None
        self._ranks.broadcast_from_rank0(lambda: atomic.remove(old))
        self._runtime.register([saved])

    def diverged(self, what: str) -> Diverged:
        """The error for a run that has diverged. This is no collective."""
        return Diverged(
            f"{what}. {self._kept()} Check the data, or lower optim.lr and run the command again."
        )

    def finish(self) -> Checkpoint:
        """Write the final model. Returns the best checkpoint."""
        self.wait()
        config, ranks, emit = self._config, self._ranks, self._runtime.emit
        scan = ranks.broadcast_from_rank0(lambda: CheckpointScan(self._run, config))
        while True:
            if (last := scan.latest) is None:
                raise RaywakeError(f"The checkpoints of {self._run} have gone. Run the command again.")
            best = retention.ranked(scan.valid, config)[0]
            if not (damage := find_damage(ranks, best)):
                break
            scan.mark_corrupt(best, damage)
        ranks.broadcast_from_rank0(lambda: scan.quarantine(emit))
        if config.checkpoint.final:
            source = best if config.checkpoint.final == "best" else last
            if source is not best and (damage := find_damage(ranks, source)):
                raise DamageError(damage)
            write_final(self._run, source, config, ranks, emit)
        return best

    def close(self) -> None:
        self._saver.close()

    def _kept(self) -> str:
        if self.stored_step is None:
            return "No checkpoint was saved before that."
        return f"The last good checkpoint, of step {self.stored_step}, is kept."

    def contents(self) -> CheckpointState:
        """The live state, as a checkpoint has it. This is no collective."""
        contents = self._train_state.contents()
        stamps = {"stamps": self._order.stamps} if self._order.stamps else {}
        contents.components["data"] = self._order.settings() | stamps | self._bad_samples.state_dict()
        return contents

    def _save_plan(self) -> SavePlan:
        return SavePlan.of(self._frozen.left_out_of(self.contents()))

    def _name(self, step: int, scores: Mapping[str, float]) -> str:
        template = self._config.checkpoint.name
        named = {
            name: scores.get(self._config.full_name(name)) for name in name_template.metrics_in(template)
        }
        return name_template.render(template, step, step / self._order.batches, named)

    def _start(
        self, plan: SavePlan, step: int, scores: Mapping[str, float], flush_metrics: Callable[[], None]
    ) -> None:
        name, trained = self._name(step, scores), self._train_state.structure.trained

        def write(plan: SavePlan) -> Checkpoint:
            base = plan.tensors[weights_file("base")]
            parent = self._run / CHECKPOINTS
            if not all(
                self._writers.all_gather_object(
                    lambda: all(_is_finite(base[key]) for key in trained & base.keys())
                )
            ):
                raise self.diverged(f"The weights are non-finite (NaN or inf) at step {step}")
            try:
                self._writers.all_gather_object(flush_metrics)
                return plan.write_together(
                    self._writers, parent, lambda: atomic.unused(parent, name).name, step, scores
                )
            except (RaywakeError, OSError) as error:
                raise SaveFailed(
                    f"Step {step} could not be saved. {str(error).rstrip('.')}. {self._kept()} "
                    "When the storage works, the same command resumes."
                ) from None

        self._saver.start(plan, write)


def _is_finite(tensor: torch.Tensor) -> bool:
    """Checks without the temporary tensor that `isfinite` would make."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return not tensor.numel() or all(limit.isfinite() for limit in tensor.aminmax())
