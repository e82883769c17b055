"""Event files for TensorBoard. tensorboardX's own writer is not used, since a full disk hangs it."""

import math
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from raywake.errors import RaywakeError
from raywake.sink import Sink
from raywake.storage.path import StoragePath

# An object store cannot append, so each upload sends the present part again.
PART_BYTES = 2**18
UPLOAD_SECONDS = 30.0


class TensorBoardSink(Sink):
    """The one sink that rank 0 feeds itself, since its files are in the run and can hide lost steps.

    Logging touches no storage, and may run while another thread is in `flush`.
    """

    def __init__(self, folder: StoragePath, resumed_from: int) -> None:
        self._folder = folder
        self._staging = None if folder.is_local else tempfile.TemporaryDirectory(prefix="raywake-")
        self._directory = Path(self._staging.name if self._staging else folder.path)
        self._writer: EventsWriter | None = None
        self._unsent, self._sent_at = False, -math.inf
        self._events: deque[Event] = deque()
        # This hides what an earlier attempt logged after the checkpoint that this one starts from.
        self._add(resumed_from + 1, session_log=SessionLog(status=SessionLog.START))

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            scalar = summary.scalar(name, 0)  # given a NaN, it would print a warning that names no metric
            scalar.value[0].simple_value = value
            self._add(step, summary=scalar)

    def log_image(self, step: int, name: str, image: Image) -> None:
        self._add(step, summary=summary.image(name, np.asarray(image), dataformats="HWC"))

    def flush(self) -> None:
        if self._events:
            if self._writer is None:
                self._directory.mkdir(exist_ok=True)
                self._writer = EventsWriter(str(self._directory / "events"), f".{time.time_ns()}")
            for _ in range(len(self._events)):
                self._writer.write_event(self._events.popleft())
            self._writer.flush()
            self._unsent = self._staging is not None
        if time.monotonic() - self._sent_at >= UPLOAD_SECONDS:
            self._upload()

    def close(self) -> None:
        self._end_part()
        with suppress(RaywakeError):  # the history has the same metrics
            self._upload()

    def _upload(self) -> None:
        if not self._unsent:
            return
        for path in self._directory.iterdir():
            self._folder.upload(path, path.name)
            if path.stat().st_size > PART_BYTES:
                self._end_part()
                path.unlink()
        self._unsent, self._sent_at = False, time.monotonic()

    def _end_part(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._events.append(Event(wall_time=time.time(), step=step, **content))
