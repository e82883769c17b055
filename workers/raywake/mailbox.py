"""Messages between the workers and the driver. It imports little, since a Ray actor holds the mailbox."""

from typing import NamedTuple

from raywake.errors import RaywakeError


class Progress(NamedTuple):
    step: int
    steps: int
    metrics: dict[str, float]


class Note(NamedTuple):
    text: str
    warning: bool = False


Event = Progress | Note | RaywakeError


class Outcome(NamedTuple):
    """What rank 0 returns."""

    finished: bool
    test: dict[str, float] | None = None  # the best checkpoint's test scores, and its "step"
    again: bool = False  # Ray's list of checkpoints has gone stale, and only a new `fit` gives it another


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._stop = False

    def post(self, events: list[Event]) -> bool:
        """From a worker. Returns whether it should stop."""
        self._events += events
        return self._stop

    def collect(self, stop: bool) -> list[Event]:
        """From the driver."""
        events, self._events, self._stop = self._events, [], stop
        return events
