"""Messages between the workers and the driver. It imports little, since a Ray actor holds the channel."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from raywake.errors import RaywakeError

POLL_SECONDS = 0.5  # how often rank 0 posts its events, and the driver collects them


class Progress(NamedTuple):
    step: int
    steps: int
    metrics: dict[str, float]


class EvalProgress(NamedTuple):
    """How far a long evaluation has come."""

    what: str
    samples: int
    share: float


class Message(NamedTuple):
    text: str
    warning: bool = False


class LogLine(NamedTuple):
    """Text for the run's log. The driver redacts secrets in it, which Ray would not do for a print."""

    text: str


# How far a worker has come. It is "building" from when it has reached the others until its loop begins.
Stage = Literal["starting", "connecting", "building", "training"]
FaultKind = Literal["setup", "peer", "gpu"]


class Fault(NamedTuple):
    """An error that is not the job's: of setting up NCCL or gloo, of a lost process, or of a GPU."""

    kind: FaultKind
    where: str  # the worker and its host
    text: str

    def __str__(self) -> str:
        return f"The error of {self.where}: {self.text}."


Event = Progress | EvalProgress | Message | LogLine | RaywakeError
Emit = Callable[[Event], None]


class Outcome(NamedTuple):
    """What rank 0 returns."""

    finished: bool
    test: dict[str, float] | None = None  # the best checkpoint's test scores, and its "step"
    stop_reason: str | None = None  # if patience or the task has ended the run


class PeerLost(Exception):
    """A worker cannot go on, because another process or its GPU has gone. A restart may mend that."""


class Heartbeat(NamedTuple):
    """A worker's sign of life, from a thread beside its loop."""

    rank: int
    node: str  # Ray's id
    host: str
    collectives: int  # how many it has begun
    where: str  # the line that its loop is on
    stage: Stage = "starting"


class WorkerStatus(NamedTuple):
    heartbeat: Heartbeat
    silent: float  # seconds since it came
    still: float  # seconds since its stage or its count of collectives changed


class EventChannel:
    """An actor beside the driver. Workers post their events and heartbeats, and the driver collects them."""

    def __init__(self) -> None:
        self._events: list[Event | Fault] = []
        self._stop = False
        self._heartbeats: dict[int, tuple[Heartbeat, float, float]] = {}

    def post(self, events: list[Event | Fault], heartbeat: Heartbeat) -> bool:
        """Returns whether the worker should stop."""
        self._events += events
        now = time.monotonic()
        before, _, moved = self._heartbeats.get(heartbeat.rank, (heartbeat, now, now))
        is_still = (before.stage, before.collectives) == (heartbeat.stage, heartbeat.collectives)
        self._heartbeats[heartbeat.rank] = heartbeat, now, moved if is_still else now
        return self._stop

    def collect(self, stop: bool) -> list[Event | Fault]:
        """Returns the new events, and passes on whether the workers should stop."""
        events, self._events, self._stop = self._events, [], stop
        return events

    def statuses(self) -> list[WorkerStatus]:
        now = time.monotonic()
        return [
            WorkerStatus(heartbeat, now - came, now - moved)
            for heartbeat, came, moved in sorted(self._heartbeats.values())
        ]
