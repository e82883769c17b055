"""Keeps what is needed to save the last finished step on this rank alone, whichever other rank is lost.

Under `ddp` each rank has the weights, the optimizer and the averages, and one update changes them with no
collective in it. So for most tasks the live state will do, and a step costs nothing more. Two things need
more:

- A rank's own state (`LocalState`) dies with it. After each step that changes it, it goes to two buddies.
- Phases and `after_step` change the shared state in several parts, between which a rank may die. Such runs
  keep a copy of the state after each step. So do those that exchange their own states, since a rank may die
  after the update and before the exchange.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raywake.checkpoint.save_load import WORKER_STATES, CheckpointState
from raywake.checkpoint.state_tree import host_copy
from raywake.config.schema import Config
from raywake.distributed import Ranks
from raywake.job import overrides
from raywake.modules import plain_state
from raywake.task import Task
from raywake.training.local_state import digest
from raywake.training.recovery.offers import Offer, Point, Rescue
from raywake.training.recovery.state_copy import StateCopy
from raywake.training.train_state import TrainState

NO_ROOM = (
    "There is too little free memory for a copy of the training state, so a failure may cost the steps since "
    "the last checkpoint."
)


def buddies_of(nodes: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """For each rank, the two others that keep its state. `nodes` has the ranks on each node.

    They are on the next two nodes if there are so many, and else the next ranks.
    """
    size, found = sum(map(len, nodes)), {}
    for number, node in enumerate(nodes):
        other_nodes = [*nodes[number + 1 : number + 3], *nodes[: min(number, 2)]]
        for place, rank in enumerate(node):
            wanted = [other[place % len(other)] for other in other_nodes]
            wanted += [(rank + 1) % size, (rank + 2) % size]
            found[rank] = [other for other in dict.fromkeys(wanted) if other != rank][:2]
    return found


class Replica:
    """All ranks call each method up to `offer` together. It does nothing unless `train_state.is_recoverable`.

    Args:
        contents: gives the live state as a checkpoint has it.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        train_state: TrainState,
        ranks: Ranks,
        contents: Callable[[], CheckpointState],
    ) -> None:
        self._train_state, self._ranks, self._contents = train_state, ranks, contents
        self._context = task.context
        self._buddies = buddies_of(ranks.nodes())
        kind = type(task)
        self._step_has_parts = bool(config.optim.phases) or overrides(kind, "after_step")
        self._validation_may_write = overrides(kind, "after_validation")
        self._always_shares = self._step_has_parts or overrides(kind, "state_dict")
        self._is_changing = True  # whether the last step has changed some rank's model or own state
        needs_digest = train_state.is_recoverable and not self._always_shares
        self._digest = digest(self._own_state()) if needs_digest else ""
        self._version, self._shared_at = 0, train_state.step
        self._own_states: dict[tuple[int, int], bytes] = {}
        self._live: Point | None = None
        self._backup = StateCopy(may_use_gpu=True)
        self._backed_up: Point | None = None
        self._saving, self._has_save = StateCopy(may_use_gpu=False), False
        self._saving_states: list[bytes] = []
        self._has_warned = False
        train_state.side_effects.reset()

    def step_is_whole(self) -> None:
        """The update and the hooks have run. This is no collective, so `share` may follow after some."""
        train_state = self._train_state
        is_due = self._always_shares or self._is_changing or train_state.has_side_effects
        if train_state.is_recoverable:
            self._live = Point(train_state.step, False, self._version + is_due)
        train_state.is_torn = False

    def share(self) -> None:
        """Exchange the ranks' own states if the step has changed them, and then copy the shared state."""
        if self._live is not None and self._live.version > self._version:
            self._is_changing = self._exchange() or self._train_state.has_side_effects
            self._prepare_next_step()

    def before_validation(self) -> None:
        if self._live is None:
            return
        if self._shared_at != self._live.step:  # so that what evaluation changes needs no explanation
            self._is_changing |= self._exchange()
            self._live = self._live._replace(version=self._version)
        if self._validation_may_write and self._backed_up != self._live:
            self._back_up()

    def before_validation_hook(self) -> None:
        if self._validation_may_write:
            self._train_state.is_torn = True

    def after_validation(self, finish: Callable[[], None]) -> None:
        """`finish` makes the changes to the shared state that follow from the scores, with no collective."""
        if self._live is not None:
            self._is_changing |= self._exchange()
        self._train_state.is_torn = True
        finish()
        self._train_state.is_torn = False
        if self._live is not None:
            self._live = Point(self._live.step, True, self._version)
            self._prepare_next_step()

    def copy_save(self) -> None:
        """While rank 0 writes a checkpoint, its buddies keep a copy. It may turn out to be the best one."""
        if not self._train_state.is_recoverable or self._ranks.size == 1:
            return
        own = pickle.dumps(self._own_state())
        self._has_save = False
        for buddy in self._buddies[0]:
            if states := self._ranks.gather(own, to=buddy):
                self._saving_states, self._has_save = states, self._saving.take(self._contents())

    def end(self) -> None:
        """All is saved, and the model's weights are about to be replaced."""
        self._live = self._backed_up = None
        self._has_save = False

    def offer(self) -> Offer:
        """After a failure: what this rank can save. It undoes what the step in progress has done."""
        points = [] if self._backed_up is None else [self._backed_up]
        if self._live is not None and self._live != self._backed_up and self._live_state_is_whole():
            points.append(self._live)
        return Offer(points, self._own_states, self._has_save)

    def state_for(self, rescue: Rescue) -> CheckpointState:
        """The contents of the checkpoint that rank 0 would have written."""
        if rescue.point is None:
            return _as_on_rank0(self._saving.read(), self._saving_states)
        contents = self._backup.read() if rescue.point == self._backed_up else self._contents()
        return _as_on_rank0(contents, rescue.own_states)

    def _prepare_next_step(self) -> None:
        """Keep a copy of the shared state if the next step is likely to need one. If not, free it."""
        exchanges = self._ranks.size > 1 and self._always_shares
        if (
            exchanges
            or self._is_changing
            or self._step_has_parts
            or self._train_state.side_effects.writes_weights
        ):
            self._back_up()
        else:
            self._backup, self._backed_up = StateCopy(may_use_gpu=True), None

    def _live_state_is_whole(self) -> bool:
        assert self._live is not None
        train_state = self._train_state
        if train_state.is_torn or not train_state.undo_forward():
            return False
        if self._live.version > self._version or self._shared_at == self._live.step:
            return True
        # No rank has seen a change since the last exchange. If this one has missed one, so may a lost rank.
        return train_state.side_effects.has_changed_marks() or digest(self._own_state()) == self._digest

    def _own_state(self) -> dict[str, Any]:
        """A rank's `LocalState`. Rank 0 adds those of its entries in the weights that the others lack."""
        train_state = self._train_state
        state: dict[str, Any] = {"local": train_state.local_state.state_dict()}
        if self._ranks.rank == 0 and (keys := train_state.keys_of_own_entries()):
            weights = {"base": plain_state(train_state.model)} | {
                name: average.state_dict()["weights"] for name, average in train_state.averages.items()
            }
            entries = {name: {key: own[key] for key in keys if key in own} for name, own in weights.items()}
            state["entries"] = host_copy(entries, "")
        return state

    def _exchange(self) -> bool:
        """Returns whether some rank's own state has changed since the last call."""
        ranks, state, version = self._ranks, self._own_state(), self._version + 1
        pickled = pickle.dumps(state)
        self._own_states = {key: item for key, item in self._own_states.items() if key[0] == self._version}
        self._own_states[version, ranks.rank] = pickled
        senders = [rank for rank, buddies in self._buddies.items() if ranks.rank in buddies]
        received = ranks.exchange_bytes(pickled, self._buddies[ranks.rank], senders)
        self._own_states |= {(version, rank): item for rank, item in zip(senders, received, strict=True)}
        before, self._digest = self._digest, "" if self._always_shares else digest(state)
        has_own_entries = "entries" in state or not {"buffers", "extra_state"}.isdisjoint(state["local"])
        # This is also a barrier: no rank drops its copy of the last point until all states have arrived.
        has_changed, has_own_entries = ranks.start_any(before != self._digest, has_own_entries)()
        self._always_shares |= has_own_entries  # nothing tells when those change
        self._version, self._shared_at = version, self._train_state.step
        self._train_state.side_effects.reset()
        return has_changed

    def _back_up(self) -> None:
        self._backed_up = None
        if self._backup.take(self._contents()):
            self._backed_up = self._live
        elif not self._has_warned:
            self._has_warned = True
            self._context.note(NO_ROOM, warning=True)


def _as_on_rank0(contents: CheckpointState, pickled: Sequence[bytes]) -> CheckpointState:
    states: list[Mapping[str, Any]] = [pickle.loads(item) for item in pickled]  # from this run's workers
    entries, local = states[0].get("entries", {}), [state["local"] for state in states]
    weights = {name: own | entries.get(name, {}) for name, own in contents.weights.items()}
    return CheckpointState(weights, contents.components | {WORKER_STATES: local if any(local) else []})
