"""Writes rank 0's metrics to the run's history and for TensorBoard."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter
from torch import Tensor

from raywake.errors import InputError
from raywake.history import HistoryWriter
from raywake.layout import TENSORBOARD
from raywake.storage import Folder


class Pace:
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


class Recorder:
    def __init__(self, run: Folder, resumed_from: int, tensorboard: bool) -> None:
        self._history = HistoryWriter(run, resumed_from)
        self._folder = run / TENSORBOARD
        self._staging = None if run.is_local else tempfile.TemporaryDirectory(prefix="raywake-")
        self._board = None
        if tensorboard:
            directory = self._staging.name if self._staging else self._folder.path
            # The purge hides what an earlier attempt logged after the checkpoint that this one starts from.
            self._board = SummaryWriter(
                directory, purge_step=resumed_from + 1, flush_secs=5, filename_suffix=f".{time.time_ns()}"
            )

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._history.add({"step": step, **metrics})
        self.plot(step, metrics)

    def plot(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)

    def add_images(self, step: int, images: Mapping[str, Any]) -> None:
        if self._board:
            for name, image in images.items():
                self._board.add_image(name, _pixels(name, image), step)

    def flush(self) -> None:
        self._history.flush()
        if self._staging:
            self._folder.upload_tree(Path(self._staging.name))

    def close(self) -> None:
        if self._board:
            self._board.close()
        self.flush()


def _pixels(name: str, image: Any) -> np.ndarray:
    """[3, H, W] as uint8."""
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).cpu().numpy()
    pixels = np.asarray(image)
    if pixels.ndim != 2 and (pixels.ndim != 3 or len(pixels) not in (1, 3)):
        raise InputError(
            f"log_image({name!r}) got shape {pixels.shape}; it takes [H, W], [1, H, W] or [3, H, W]."
        )
    if pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
    return np.broadcast_to(pixels, (3, *pixels.shape[-2:]))
