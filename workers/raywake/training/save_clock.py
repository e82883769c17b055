"""When the clock calls for a checkpoint, by `checkpoint.every_seconds`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from raywake.config.schema import Config

SECONDS_BETWEEN_FAILURES = 4 * 3600  # what `auto` assumes, as on spot machines
SHORTEST_SECONDS, LONGEST_SECONDS = 60, 1800


def best_interval(stall: float) -> float:
    """The one that wastes least, in stalls and in lost steps together (Young, 1974)."""
    return min(max(math.sqrt(2 * stall * SECONDS_BETWEEN_FAILURES), SHORTEST_SECONDS), LONGEST_SECONDS)


class SaveClock:
    def __init__(self, config: Config) -> None:
        self._config, self._is_auto = config, False
        self._seconds: float | None = None
        self._saved_at = time.monotonic()

    def start(self, has_scores: bool) -> None:
        """`auto` is off where its checkpoints would pile up, or push out those that the user asks for."""
        settings = self._config.checkpoint
        if settings.every_seconds != "auto":
            self._seconds = settings.every_seconds
        elif settings.keep is not None and settings.every is not None:
            self._is_auto = settings.every == "auto" or (has_scores and self._config.monitor is not None)
            self._seconds = SHORTEST_SECONDS if self._is_auto else None

    def is_due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around the part of a save for which training waits."""
        started = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        if self._is_auto:
            self._seconds = best_interval(self._saved_at - started)
