"""`checkpoint.frozen: once`: stores a model's frozen weights one time, and leaves them out of its saves."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from raywake.checkpoint import atomic, save_load
from raywake.checkpoint.checksum import checksum
from raywake.checkpoint.manifest import FROZEN_DIGITS, Checkpoint
from raywake.checkpoint.save_load import CheckpointState, SavePlan
from raywake.checkpoint.sharded import LocalShard
from raywake.checkpoint.shared_work import find_damage, share
from raywake.checkpoint.staging import identity
from raywake.distributed import Ranks
from raywake.errors import DamageError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FROZEN


class FrozenWeights:
    """A task may write to a frozen weight, as to a teacher of its own. A save then holds that weight too.

    Until `begin` has returned, a save holds all the weights.
    """

    def __init__(self, run: StoragePath, ranks: Ranks, writers: Ranks, is_sliced: bool) -> None:
        """`writers` are the ranks that write a checkpoint together, for use on another thread."""
        self._parent, self._ranks, self._writers = run / FROZEN, ranks, writers
        self._is_sliced = is_sliced
        self._stored: Checkpoint | None = None
        self._keys: dict[str, str] = {}  # the model's, each with its key in the stored weights
        self._checksums: dict[str, bytes] = {}  # of this rank's part, by stored key

    def begin(self, weights: Mapping[str, Any], keys: Mapping[str, str], resumed: Checkpoint | None) -> None:
        """Store the frozen weights, unless the run has them. All ranks call this.

        Args:
            weights: the base weights, as a checkpoint has them.
            keys: those of the frozen weights, each with the first key of the same parameter.
            resumed: the checkpoint that the weights have just been restored from, if any.
        """
        stored = resumed.frozen_weights() if resumed else None
        if resumed and stored:
            unchanged = save_load.frozen_keys(resumed, "base")
            keys = {key: first for key, first in unchanged.items() if key in keys}
        self._keys = {key: first for key, first in keys.items() if save_load.is_plain(weights.get(key))}
        distinct = {first: weights[key] for key, first in self._keys.items()}
        self._checksums = {key: checksum(_local(item)) for key, item in distinct.items()}
        if distinct:
            self._stored = stored or self._store(distinct)

    def _store(self, weights: dict[str, Any]) -> Checkpoint:
        """The folder is named by the values, so a run that starts again does not store them twice."""
        ranks, name = self._ranks, self._name()
        found = ranks.broadcast_from_rank0(lambda: _read_if_whole(self._parent / name))
        if found and not find_damage(ranks, found):
            return found

        def write() -> Checkpoint | None:
            if ranks.rank and not self._is_sliced:
                return None
            plan = SavePlan.of(CheckpointState({"base": weights}, {}))
            return plan.write_together(self._writers, self._parent, lambda: name, 0, {})

        written = share(ranks, [write] * ranks.size)[0]
        assert written is not None
        return written

    def _name(self) -> str:
        own = hashlib.sha256(repr(sorted(self._checksums.items())).encode()).digest()
        by_rank = self._ranks.all_gather_object(lambda: own)
        return hashlib.sha256(b"".join(by_rank if self._is_sliced else by_rank[:1])).hexdigest()[
            :FROZEN_DIGITS
        ]

    def left_out_of(self, contents: CheckpointState) -> CheckpointState:
        """`contents` without the weights that are as they were stored. A collective if they are sliced."""
        if self._stored is None:
            return contents
        changed = self._changed(contents)
        if self._is_sliced:
            changed = changed.union(*self._ranks.all_gather_object(lambda: changed))
        kept, left_out = {}, {}
        for name, state in contents.weights.items():
            left_out[name] = {key: first for key, first in self._keys.items() if (name, key) not in changed}
            kept[name] = {key: item for key, item in state.items() if key not in left_out[name]}
        return replace(contents, weights=kept, frozen=save_load.LeftOut(self._stored.reference, left_out))

    def _changed(self, contents: CheckpointState) -> set[tuple[str, str]]:
        """By the name of the weights and the key. An average shares a frozen weight's memory."""
        changed, found = set(), {}
        for name, state in contents.weights.items():
            for key, first in self._keys.items():
                if not save_load.is_plain(state.get(key)):
                    changed.add((name, key))
                    continue
                tensor = _local(state[key])
                if identity(tensor) not in found:
                    found[identity(tensor)] = checksum(tensor)
                if found[identity(tensor)] != self._checksums[first]:
                    changed.add((name, key))
        return changed


def _local(item: Tensor | LocalShard) -> Tensor:
    return item.local if isinstance(item, LocalShard) else item


def _read_if_whole(folder: StoragePath) -> Checkpoint | None:
    atomic.clear_leftovers(folder)
    with suppress(FileNotFoundError, DamageError):
        return Checkpoint.read(folder)
    return None
