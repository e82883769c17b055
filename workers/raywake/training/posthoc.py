"""Writes a run's snapshots for post-hoc averages. `checkpoint/snapshots.py` has their format."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from raywake.checkpoint import save_load, snapshots
from raywake.checkpoint.manifest import list_checkpoints, step_name
from raywake.checkpoint.save_load import CheckpointState, SavePlan
from raywake.checkpoint.sharded import LocalShard
from raywake.config.averages import POSTHOC_PREFIX
from raywake.distributed import Ranks
from raywake.ema.average import moving_tensors
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import SNAPSHOTS
from raywake.training.train_state import TrainState


class SnapshotWriter:
    """All ranks call each method."""

    def __init__(self, run: StoragePath, train_state: TrainState, ranks: Ranks) -> None:
        self._run, self._train_state, self._ranks = run, train_state, ranks
        self._model_state = train_state.strategy.model_state
        self._writers = ranks if self._model_state.is_sliced else Ranks(ranks.device, alone=True)
        self._writes = self._writers.rank == ranks.rank

    def begin(self, resumed_from: int | None) -> None:
        """Drop the snapshots of steps that an earlier attempt lost. A new run stores its weights."""
        self._ranks.broadcast_from_rank0(lambda: snapshots.drop_after(self._run, resumed_from))
        if resumed_from is None and self._writes:
            profile = next(
                item for name, item in self._train_state.averages.items() if name.startswith(POSTHOC_PREFIX)
            )
            state = self._train_state.base_weights()
            keys = snapshots.moving_keys(self._train_state.model, moving_tensors(profile))
            self._write(
                0, CheckpointState({"base": {key: state[key] for key in keys.values()}}, {"keys": keys})
            )

    def save_if_missing(self) -> None:
        """Rank 0 may have been lost before it had written the snapshot of the step that another has saved."""
        step = self._train_state.step
        stored = self._ranks.broadcast_from_rank0(lambda: list_checkpoints(self._run, SNAPSHOTS))
        if all(snapshot.step != step for snapshot in stored):
            self.save()

    def save(self) -> None:
        if not self._writes:
            return
        start = snapshots.origin(self._run)
        origin = self._model_state.select_weights(
            save_load.load_weights(start, "base", lazy=True), start.path
        )
        averages = self._train_state.averages.items()
        states = {name: average.state_dict() for name, average in averages if name.startswith(POSTHOC_PREFIX)}
        packed = {
            name: self._pack(self._model_state.weights_to_save(state.pop("weights")), origin)
            for name, state in states.items()
        }
        self._write(self._train_state.step, CheckpointState(packed, {"averages": states}))

    def _pack(self, weights: dict[str, Any], origin: dict[str, Tensor]) -> dict[str, Any]:
        def delta(key: str) -> Tensor:
            item = weights[key]
            return snapshots.distance(item.local if isinstance(item, LocalShard) else item, origin[key])

        deltas = {key: delta(key) for key in origin}
        largest = self._writers.all_gather_object(lambda: list(map(snapshots.scale_of, deltas.values())))
        packed: dict[str, Any] = {}
        for key, *scales in zip(origin, *largest, strict=True):
            scale = max(scales)
            small = (deltas.pop(key) / scale).half()
            packed[f"delta/{key}"] = (
                replace(weights[key], local=small) if isinstance(weights[key], LocalShard) else small
            )
            packed[f"scale/{key}"] = scale
        return packed

    def _write(self, step: int, contents: CheckpointState) -> None:
        SavePlan.of(contents).write_together(
            self._writers, self._run / SNAPSHOTS, lambda: step_name(step), step, {}
        )
