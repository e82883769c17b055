"""A run's metric history, stored as small JSON Lines files since object stores cannot append.

Each start of the workers is an attempt, with files of its own. The first line of a file gives the step
that the attempt resumed from; what earlier attempts logged after that step was lost with them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import index
from typing import Any, NamedTuple

from raywake.errors import DamageError, InputError
from raywake.storage.path import StoragePath, finite_json
from raywake.storage.run_layout import METRICS

FORMAT, VERSION = "raywake.metrics", 1
SEGMENT_ROWS = 500
_SEGMENT = re.compile(r"(\d{6})-\d{6}\.jsonl")

MetricsRow = dict[str, Any]


class Segment(NamedTuple):
    name: str
    attempt: int
    stamp: tuple[int, int | None]  # changes when the file does


def segments(run: StoragePath) -> list[Segment]:
    """The files of the history, in the order in which they were written."""
    return [
        Segment(name, int(found[1]), (info.size, info.mtime_ns))
        for name, info in (run / METRICS).entries().items()
        if (found := _SEGMENT.fullmatch(name))
    ]


@contextmanager
def opened(run: StoragePath, segment: Segment) -> Iterator[tuple[int, bytes]]:
    """Yield the step that the segment's attempt resumed from, and the segment's rows.

    An error from parsing the rows in the block is raised as `DamageError`.
    """
    path = run / METRICS / segment.name
    try:
        first, _, rows = path.parent.read(path.name).partition(b"\n")
        header = json.loads(first)
        if header["version"] > VERSION:
            raise InputError(f"{path} has format version {header['version']}. Upgrade Raywake to read it.")
        yield index(header["resumed_from"]), rows
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DamageError(f"{path} is damaged. Remove it to see the rest of the history.") from None


class HistoryWriter:
    """Writes one attempt's rows. `add` touches no storage, and may run while a thread is in `flush`."""

    def __init__(self, run: StoragePath, resumed_from: int) -> None:
        self._folder = run / METRICS
        self._attempt = max((segment.attempt for segment in segments(run)), default=0) + 1
        self._header = json.dumps({"format": FORMAT, "version": VERSION, "resumed_from": resumed_from})
        self._segment = 0
        self._lines: list[str] = []  # from the start of the present segment
        self._stored = -1  # how many of `_lines` are stored; -1 until the header is
        self.flush()

    def add(self, row: MetricsRow) -> None:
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
                self._segment += 1
                self._stored = 0
                count -= SEGMENT_ROWS


def read_history(run: StoragePath, only: Sequence[Segment] | None = None) -> list[MetricsRow]:
    """One row for each step that has metrics, in order; from all of the files, or `only` from some."""
    rows: dict[int, MetricsRow] = {}
    attempt = None
    for segment in segments(run) if only is None else only:
        with opened(run, segment) as (resumed_from, lines):
            if segment.attempt != attempt:
                attempt = segment.attempt
                rows = {step: row for step, row in rows.items() if step <= resumed_from}
            for row in map(json.loads, lines.splitlines()):
                rows.setdefault(index(row["step"]), {}).update(row)
    return [rows[step] for step in sorted(rows)]


def last_step(run: StoragePath) -> int:
    """The last step that the history has reached, or 0. Only the last file is read."""
    found = segments(run)
    if not found:
        return 0
    with opened(run, found[-1]) as (resumed_from, lines):
        return max([resumed_from, *(index(json.loads(line)["step"]) for line in lines.splitlines())])
