"""The driver's hold on a sink's process.

In the driver itself, a tracker's library could hang its exit or crash it. With `workers.count=0` it would
also share the loop's random generators, and so change the weights.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from textwrap import shorten
from typing import IO

from raywake.events import Emit, LogLine, Message
from raywake_service.config.redaction import redact
from raywake_service.trackers.messages import PROBLEM, Ending, Order

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 120.0  # seconds before a failed process is replaced
POLL_SECONDS = 0.1
OUTPUT_SECONDS = 5.0  # for an ended process's last lines; its children may keep the pipe open
PROBLEM_LENGTH = 400


class Feed:
    """Keeps a process going for one sink, until that has sent the ending.

    Attributes:
        problem: why the tracker does not have the whole run; None once it does.
    """

    def __init__(self, order: Order, emit: Emit) -> None:
        self.sink = order.sink
        self.problem: str | None = "it has not answered in time"
        self._order, self._emit = order, emit
        self._variables, self._directory = dict(os.environ), os.getcwd()  # before Ray or a task changes them
        self._ending: Ending | None = None
        self._is_ending, self._is_closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_going, daemon=True)
        self._thread.start()

    def end(self, ending: Ending) -> None:
        """If the present process fails after this, one more is tried."""
        self._ending = ending
        self._is_ending.set()

    def is_at_work(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._is_closed.set()
        self._is_ending.set()
        self._thread.join(2 * OUTPUT_SECONDS)

    def _keep_going(self) -> None:
        pause = FIRST_PAUSE
        while not self._is_closed.is_set():
            is_last, started = self._is_ending.is_set(), time.monotonic()
            try:
                problem = self._run_process()
            except OSError as error:
                problem = f"its process cannot start: {error}"
            if problem and self._is_closed.is_set():
                return
            self.problem = problem
            if problem is None or is_last:
                return
            if time.monotonic() - started > LONGEST_PAUSE:  # it had been working
                pause = FIRST_PAUSE
            if pause == FIRST_PAUSE and not self._is_ending.is_set():
                then = "Training goes on, and it catches up when it can."
                self._emit(Message(f"Cannot send to {self.sink}: {problem}. {then}", warning=True))
            self._is_ending.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _run_process(self) -> str | None:
        """Returns why it has failed."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "raywake_service.trackers.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            cwd=self._directory,
            start_new_session=True,  # Ctrl-C is for the driver, which then tells it how the run ended
        )
        assert process.stdin is not None
        problems: list[str] = []
        reader = threading.Thread(target=self._read, args=(process.stdout, problems), daemon=True)
        reader.start()
        _tell(process.stdin, self._order)
        is_told = False
        while process.poll() is None and not self._is_closed.wait(POLL_SECONDS):
            if self._ending and not is_told:
                _tell(process.stdin, self._ending)
                is_told = True
        process.kill()
        status = process.wait()
        with suppress(BrokenPipeError):
            process.stdin.close()
        reader.join(OUTPUT_SECONDS)
        if status == 0 and is_told:
            return None
        return problems[-1] if problems else f"its process ended with status {status}"

    def _read(self, output: IO[bytes], problems: list[str]) -> None:
        with output:
            for data in output:
                line = data.decode(errors="replace").rstrip()
                if line.startswith(PROBLEM):  # redacted first, since a secret that is cut is not recognised
                    text = redact(line.removeprefix(PROBLEM))
                    problems.append(shorten(text, PROBLEM_LENGTH).rstrip("."))
                elif line:
                    self._emit(LogLine(f"{self.sink}: {line}"))


def _tell(pipe: IO[bytes], message: Order | Ending) -> None:
    with suppress(BrokenPipeError):  # its exit status says more
        pipe.write(json.dumps(asdict(message)).encode() + b"\n")
        pipe.flush()
