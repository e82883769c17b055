"""A run's metric history, stored as small JSON Lines files since object stores cannot append.

Each start of the workers is an attempt, with files of its own. The first line of a file gives the step
that the attempt resumed from; what earlier attempts logged after that step was lost with them.
"""

import json
import re
from typing import Any

from raywake.errors import InputError
from raywake.layout import METRICS
from raywake.storage import Folder, finite_json

FORMAT, VERSION = "raywake.metrics", 1
SEGMENT_ROWS = 500
_SEGMENT = re.compile(r"(\d{6})-\d{6}\.jsonl")

Row = dict[str, Any]


def _segments(run: Folder) -> list[re.Match[str]]:
    return [found for name in (run / METRICS).entries() if (found := _SEGMENT.fullmatch(name))]


class HistoryWriter:
    """`add` touches no storage, and may run while another thread is in `flush`."""

    def __init__(self, run: Folder, resumed_from: int) -> None:
        self._folder = run / METRICS
        self._attempt = max((int(found[1]) for found in _segments(run)), default=0) + 1
        self._header = json.dumps({"format": FORMAT, "version": VERSION, "resumed_from": resumed_from})
        self._segment = 0
        self._lines: list[str] = []  # from the start of the present segment
        self._stored = -1  # how many of them. At first not even the header is.
        self.flush()

    def add(self, row: Row) -> None:
        self._lines.append(json.dumps(finite_json(row)))

    def flush(self) -> None:
        count = len(self._lines)
        while count > self._stored:
            lines = self._lines[: min(count, SEGMENT_ROWS)]
            text = "\n".join([self._header, *lines, ""])
            self._folder.write(f"{self._attempt:06d}-{self._segment:06d}.jsonl", text.encode())
            self._stored = len(lines)
            if len(lines) == SEGMENT_ROWS:
                del self._lines[:SEGMENT_ROWS]
                self._segment, self._stored, count = self._segment + 1, 0, count - SEGMENT_ROWS


def read_history(run: Folder) -> list[Row]:
    """One row for each step that has metrics, in order."""
    rows: dict[int, Row] = {}
    attempt = None
    for found in _segments(run):
        path = run / METRICS / found[0]
        try:
            header, *lines = [json.loads(line) for line in (run / METRICS).read(found[0]).splitlines()]
            if header["version"] > VERSION:
                raise InputError(
                    f"{path} has format version {header['version']}. Upgrade Raywake to read it."
                )
            if found[1] != attempt:
                attempt = found[1]
                rows = {step: row for step, row in rows.items() if step <= header["resumed_from"]}
            for row in lines:
                rows.setdefault(row["step"], {}).update(row)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Remove it to see the rest of the history.") from None
    return [rows[step] for step in sorted(rows)]
