"""All of a run's sinks together, from their start to the run's ending."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from raywake.events import Emit
from raywake.storage.metrics_log import segments
from raywake.storage.path import StoragePath
from raywake_service.runs.run import Rollback, StoredRun
from raywake_service.trackers.feed import POLL_SECONDS, Feed
from raywake_service.trackers.messages import Ending, Order
from raywake_service.trackers.sinks import BUILT_IN


class Feeds:
    """The caller holds the run's lock. No sink's process outlives the `with` block."""

    def __init__(
        self,
        run: StoragePath,
        sinks: Sequence[str],
        config: dict[str, Any],
        rollbacks: Sequence[Rollback],
        emit: Emit,
    ) -> None:
        self._run = run
        shared: dict[str, Any] = {
            "run": run.uri,
            "config": config,
            "rollback": f"{rollbacks[-1].folder} at step {rollbacks[-1].step}" if rollbacks else None,
            "old_attempt": max((segment.attempt for segment in segments(run)), default=0),
            "driver": os.getpid(),
            "import_path": list(map(os.path.abspath, sys.path)),
        }
        self._feeds = [Feed(Order(name, BUILT_IN.get(name, name), **shared), emit) for name in sinks]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for feed in self._feeds:
            feed.close()

    def finish(self, may_wait: Callable[[], bool]) -> None:
        """Send the rest, and how the run's record says that it has ended."""
        ending = _ending(StoredRun(self._run))
        for feed in self._feeds:
            feed.end(ending)
        while any(feed.is_at_work() for feed in self._feeds) and may_wait():
            time.sleep(POLL_SECONDS)

    def problems(self) -> list[str]:
        """A message for each tracker that does not have the whole run."""
        return [
            f"{feed.sink} does not have all of the run: {feed.problem}. To send the rest, run: "
            f"raywake send {shlex.quote(self._run.address)} {feed.sink}"
            for feed in self._feeds
            if feed.problem
        ]


def _ending(run: StoredRun) -> Ending:
    record = run.record
    test = dict(record.test) if record.test else None
    scores = {name: score for name, score in (test or {}).items() if name != "step"}
    summary = {"best_step": run.best_step, "stop_reason": record.stop_reason, "error": record.error, **scores}
    # The lock is ours, so a record that says "running" is that of a driver which could not write its end.
    return Ending("failed" if run.status == "running" else run.status, summary, test)
