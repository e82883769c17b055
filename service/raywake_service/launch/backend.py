"""Where the loop runs. The launcher does all else in the same way for each backend."""

import signal
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from raywake.events import Message, Outcome
from raywake.job import Job
from raywake_service.console.progress import Display
from raywake_service.console.signals import Interrupted, StopSignals
from raywake_service.runs.lock import RunLock


@dataclass
class Driver:
    """What the process that holds a run has, for as long as the run trains."""

    display: Display
    signals: StopSignals
    lock: RunLock
    nonce: str  # it is in the run's record, where a worker looks for it
    _has_announced_stop: bool = False

    def check(self) -> None:
        """Raise if the run is to end now. This is for times when there are no steps to lose."""
        self.lock.check()
        if self.signals.received:
            raise Interrupted(self.signals.received)

    def stop_requested(self) -> bool:
        """Whether a signal asks for a checkpoint and the end. The user is told so once."""
        if self.signals.received and not self._has_announced_stop:
            self._has_announced_stop = True
            again = " Ctrl-C again ends it at once." if self.signals.received == signal.SIGINT else ""
            self.display.show(Message(f"Stopping, with a checkpoint.{again}"))
        return self.signals.received is not None


class Backend(Protocol):
    """The launcher calls these methods in this order.

    Attributes:
        in_process: whether the task's code trains in this process. Its prints and errors are then left alone.
    """

    in_process: bool

    def scope(self) -> AbstractContextManager[object]:
        """Encloses all calls into the task's code, which may start Ray."""

    def check(self, job: Job) -> None:
        """Refuse what this backend cannot run. Nothing has been written yet."""

    def start(self, job: Job, display: Display) -> None:
        """Begin whatever can go on while the task prepares its data."""

    def fit(self, job: Job, driver: Driver) -> Outcome: ...

    def close(self) -> None:
        """End what was started. This is called while the run's log is still open."""
