"""Writes rank 0's metrics and images to the run, and for TensorBoard."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raywake.errors import RaywakeError
from raywake.storage.metrics_log import HistoryWriter
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import TENSORBOARD
from raywake.training.metrics.images import ImageWriter, image_of, pixels_of
from raywake.training.metrics.tensorboard import TensorBoardSink

FLUSH_SECONDS = 2.0


class Throughput:
    """Speed since it was last read. Only time spent on training steps counts."""

    def __init__(self) -> None:
        self._steps = self._samples = 0
        self._seconds = self._waited = 0.0

    def add(self, samples: int, started: float, got_data: float) -> None:
        self._steps += 1
        self._samples += samples
        self._seconds += time.perf_counter() - started
        self._waited += got_data - started

    def read(self) -> dict[str, float]:
        amounts = {"steps_per_s": self._steps, "samples_per_s": self._samples, "data_wait": self._waited}
        rates = {name: amount / self._seconds for name, amount in amounts.items()}
        self.__init__()  # type: ignore[misc]
        return rates


class MetricsLogger:
    """A thread of its own does the writing, so that a slow or failing store does not hold up training."""

    def __init__(self, run: StoragePath, resumed_from: int, tensorboard: bool) -> None:
        self._history = HistoryWriter(run, resumed_from)
        self._images = ImageWriter(run, resumed_from)
        self._tensorboard = TensorBoardSink(run / TENSORBOARD, resumed_from) if tensorboard else None
        self._flushing, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, daemon=True)
        self._thread.start()

    def add(self, step: int, metrics: Mapping[str, float], plots: bool = True) -> None:
        self._history.add({"step": step, **metrics})
        if plots:
            self.plot(step, metrics)

    def plot(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._tensorboard:
            self._tensorboard.log_metrics(step, metrics)

    def add_images(self, step: int, images: Mapping[str, Any]) -> None:
        for name, image in images.items():
            pixels = pixels_of(name, image)
            self._images.add(name, pixels, step)
            if self._tensorboard:
                self._tensorboard.log_image(step, name, image_of(pixels))

    def flush(self) -> None:
        """Returns once the history and the images so far are stored. Any thread may call it."""
        with self._flushing:
            self._history.flush()
            self._images.flush()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._thread.join()
        self._try_flushing()
        if self._tensorboard:
            with suppress(OSError):
                self._tensorboard.close()

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            self._try_flushing()

    def _try_flushing(self) -> None:
        with suppress(RaywakeError, OSError):  # each save flushes too, and fails the run if that fails
            self.flush()
            if self._tensorboard:
                self._tensorboard.flush()
