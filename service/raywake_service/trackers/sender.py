"""Gives one sink what the run has stored and the tracker lacks."""

import io
import math
import re
import sys
from collections.abc import Iterator, Sequence

from PIL import Image

from raywake.sink import Sink
from raywake.storage.metrics_log import MetricsRow, Segment, read_history, segments
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FILE_PATTERNS, IMAGES
from raywake_service.trackers.messages import Ending, Order
from raywake_service.trackers.record import Kind, SinkRecord

ROWS_IN_FLUSH = 200


class Sender:
    """The position is a step for each name, since a step's scores are stored after its training metrics.

    Steps that a resume takes again are at or before that position, and so are not sent twice.
    """

    def __init__(self, order: Order, sink: Sink) -> None:
        self._order, self._sink, self._run = order, sink, StoragePath.at(order.run)
        self._record = SinkRecord.open(self._run, order.sink, order.rollback)
        self._last_steps: dict[tuple[Kind, str], int] = {}
        self._unflushed: dict[tuple[Kind, str], int] = {}
        self._read: set[Segment] = set()
        self._image_names: dict[str, str] = {}  # by what follows the step in a file's name
        sink.open(self._record.run_id, self._run.name, order.config)

    def follow(self) -> None:
        """Send what a run that is training has stored since the last call."""
        found = segments(self._run)
        if found and found[-1].attempt > self._order.old_attempt:
            self._catch_up(found)

    def finish(self, ending: Ending) -> None:
        self._catch_up(segments(self._run))
        self._send_rows([ending.test] if ending.test else [])
        self._sink.finish(ending.status, ending.summary)

    def _catch_up(self, found: Sequence[Segment]) -> None:
        self._send_rows(read_history(self._run, [item for item in found if item not in self._read]))
        self._read = set(found)
        for step, name, image in self._new_images():
            self._sink.log_image(step, name, image)
            self._advance("image", name, step)
            self._flush()

    def _send_rows(self, rows: Sequence[MetricsRow]) -> None:
        for number, row in enumerate(rows, 1):
            step = row["step"]
            metrics = {
                name: math.nan if value is None else float(value)
                for name, value in row.items()
                if name != "step" and self._is_new("metric", name, step)
            }
            if metrics:
                self._sink.log_metrics(step, metrics)
            for name in metrics:
                self._advance("metric", name, step)
            if number % ROWS_IN_FLUSH == 0:
                self._flush()
        self._flush()

    def _new_images(self) -> Iterator[tuple[int, str, Image.Image]]:
        """Only a file says what the image's name is, so one of each series is always read."""
        for file in (self._run / IMAGES).entries():
            if not (found := re.fullmatch(FILE_PATTERNS[IMAGES], file)):
                continue
            step, series = int(found["step"]), file[found.end("step") + 1 : -len(".png")]
            if series in self._image_names and not self._is_new("image", self._image_names[series], step):
                continue
            if image := self._read_image(file):
                name = self._image_names[series] = str(image.info.get("Title", series))
                if self._is_new("image", name, step):
                    yield step, name, image

    def _read_image(self, file: str) -> Image.Image | None:
        try:
            data = (self._run / IMAGES).read(file)
        except FileNotFoundError:  # its step was lost, and a resume has just deleted it
            return None
        try:
            return Image.open(io.BytesIO(data)).convert("RGB")
        except (OSError, SyntaxError, ValueError):
            print(f"{self._run / IMAGES / file} is damaged, and is left out.", file=sys.stderr)
            return None

    def _is_new(self, kind: Kind, name: str, step: int) -> bool:
        if (kind, name) not in self._last_steps:
            known = self._sink.last_step(kind, name)
            recorded = self._record.sent.get(kind, {}).get(name, -1)
            self._last_steps[kind, name] = recorded if known is None else known
        return step > self._last_steps[kind, name]

    def _advance(self, kind: Kind, name: str, step: int) -> None:
        self._last_steps[kind, name] = self._unflushed[kind, name] = step

    def _flush(self) -> None:
        if not self._unflushed:
            return
        self._sink.flush()
        for (kind, name), step in self._unflushed.items():
            self._record.sent.setdefault(kind, {})[name] = step
        self._unflushed.clear()
        self._record.write(self._run, self._order.sink)
