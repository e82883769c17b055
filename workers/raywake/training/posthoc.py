"""Writes a run's snapshots for post-hoc averages. `checkpoint/snapshots.py` has their format."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from raywake.checkpoint import save_load, snapshots
from raywake.checkpoint.manifest import step_name
from raywake.checkpoint.save_load import Contents, Draft
from raywake.checkpoint.sharded import Slice
from raywake.config.schema import PROFILE
from raywake.distributed import Ranks
from raywake.storage.path import Folder
from raywake.storage.run_layout import SNAPSHOTS
from raywake.training.train_state import Learner


class Snapshotter:
    """All ranks call each method."""

    def __init__(self, run: Folder, learner: Learner, ranks: Ranks) -> None:
        self._run, self._learner, self._ranks, self._holding = run, learner, ranks, learner.strategy.holding
        self._writers = ranks if self._holding.is_sliced else Ranks(ranks.device, alone=True)
        self._writes = self._writers.rank == ranks.rank

    def begin(self, resumed_from: int | None) -> None:
        """Drop the snapshots of steps that an earlier attempt lost. A new run stores its weights."""
        self._ranks.from_first(lambda: snapshots.drop_after(self._run, resumed_from))
        if resumed_from is None and self._writes:
            profile = next(item for name, item in self._learner.averages.items() if name.startswith(PROFILE))
            state = self._learner.base_weights()
            keys = snapshots.moving_keys(self._learner.model, profile._moving())
            self._write(0, Contents({"base": {key: state[key] for key in keys.values()}}, {"keys": keys}))

    def save(self) -> None:
        if not self._writes:
            return
        start = snapshots.origin(self._run)
        origin = self._holding.select_weights(save_load.load_weights(start, "base", lazy=True), start.path)
        averages = self._learner.averages.items()
        states = {name: average.state_dict() for name, average in averages if name.startswith(PROFILE)}
        packed = {
            name: self._pack(self._holding.weights_to_save(state.pop("weights")), origin)
            for name, state in states.items()
        }
        self._write(self._learner.step, Contents(packed, {"averages": states}))

    def _pack(self, weights: dict[str, Any], origin: dict[str, Tensor]) -> dict[str, Any]:
        def delta(key: str) -> Tensor:
            item = weights[key]
            return snapshots.distance(item.local if isinstance(item, Slice) else item, origin[key])

        largest = self._writers.each(lambda: [snapshots.scale_of(delta(key)) for key in origin])
        packed: dict[str, Any] = {}
        for key, *scales in zip(origin, *largest, strict=True):
            small = (delta(key) / (scale := max(scales))).half()
            packed[f"delta/{key}"] = (
                replace(weights[key], local=small) if isinstance(weights[key], Slice) else small
            )
            packed[f"scale/{key}"] = scale
        return packed

    def _write(self, step: int, contents: Contents) -> None:
        Draft.of(contents).write_together(
            self._writers, self._run / SNAPSHOTS, lambda: step_name(step), step, {}
        )
