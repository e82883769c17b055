"""The actor between the workers and the driver. It outlives any worker, and imports little."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from raywake.events import Event, Fault, Heartbeat, WorkerStatus
from raywake.training.ray.roster import Breakdown, Roster


class Reply(NamedTuple):
    """To a heartbeat."""

    should_stop: bool
    group_is_broken: bool


class EventChannel(Roster):
    """Workers post their events and heartbeats, and the driver collects them."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._events: list[Event | Fault] = []
        self._stop = False
        self._heartbeats: dict[int, tuple[Heartbeat, float, float]] = {}
        self._notes: dict[str, Any] = {}

    def post(self, events: list[Event | Fault], heartbeat: Heartbeat) -> Reply:
        self._events += events
        now = time.monotonic()
        before, _, moved = self._heartbeats.get(heartbeat.rank, (heartbeat, now, now))
        is_still = (before.stage, before.collectives) == (heartbeat.stage, heartbeat.collectives)
        self._heartbeats[heartbeat.rank] = heartbeat, now, moved if is_still else now
        return Reply(self._stop, self.has_broken(heartbeat.generation))

    def collect(self, stop: bool) -> tuple[list[Event | Fault], Breakdown | None]:
        """Returns the new events and any failure, and passes on whether the workers should stop."""
        events, self._events, self._stop = self._events, [], stop
        return events, self.breakdown()

    def statuses(self) -> Sequence[WorkerStatus]:
        now = time.monotonic()
        return [
            WorkerStatus(heartbeat, now - came, now - moved)
            for heartbeat, came, moved in sorted(self._heartbeats.values())
        ]

    def note(self, key: str, value: Any = None) -> Any:
        """The first value that any worker has given under this key, such as an address at which to meet."""
        return self._notes.get(key) if value is None else self._notes.setdefault(key, value)
