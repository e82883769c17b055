"""Ctrl-C, SIGTERM and SIGHUP: ask for a checkpoint first, and end at once when asked again."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class StopSignals:
    """Inside the `with` block, a signal raises `Interrupted`. While `patient`, the first is only noted."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        self._raised = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # `nohup` has it ignored
                numbers.append(signal.SIGHUP)
            self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        """From here on only note signals, so that none cuts the clean-up short."""
        self._raised = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP and self.received:
            return  # a terminal that closes sends it twice, and nobody is waiting there
        first, self.received = self.received is None, self.received or number
        if not (self._raised or (first and self.patient)):
            self._raised = True
            raise Interrupted(self.received)
