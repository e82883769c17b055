"""Sinks for the tests of trackers. A sink's process imports this module, so it has no torch."""

import json
import os
import signal
import threading
from pathlib import Path

import raywake


def calls(folder, method=None):
    path = Path(folder, "calls.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [call[1:] if method else call for call in map(json.loads, lines) if method in (None, call[0])]


class Journal(raywake.Sink):
    """Writes its calls to a file in $JOURNAL, at each flush."""

    def __init__(self):
        self.folder, self.waiting = Path(os.environ["JOURNAL"]), []

    def open(self, run_id, name, config):
        self.run_id = run_id
        self.waiting.append(["open", run_id, name, config])
        Journal.flush(self)

    def log_metrics(self, step, metrics):
        self.waiting += [["metric", self.run_id, name, step, value] for name, value in metrics.items()]

    def log_image(self, step, name, image):
        self.waiting.append(["image", self.run_id, name, step, image.getpixel((0, 0))])

    def flush(self):
        with (self.folder / "calls.jsonl").open("ab", buffering=0) as file:  # two sinks may share it
            file.write("".join(json.dumps(call) + "\n" for call in self.waiting).encode())
        self.waiting = []

    def finish(self, status, summary):
        self.waiting.append(["finish", self.run_id, status, summary])
        Journal.flush(self)


class Crashes(Journal):
    """Its first process dies with metrics that it has not flushed."""

    def flush(self):
        if not (marker := self.folder / "crashed").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        super().flush()


class Refuses(Journal):
    def flush(self):
        if (self.folder / "down").exists():
            raise ConnectionError(f"refused for {os.environ['BOARD_API_KEY']}")
        super().flush()


class Hangs(raywake.Sink):
    def open(self, run_id, name, config):
        Path(os.environ["JOURNAL"], f"{os.getpid()}.pid").touch()
        threading.Event().wait()


class NeedsArguments(raywake.Sink):
    def __init__(self, address):
        pass
