"""A metric history of any length as curves of a few points each."""

import math
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pydantic import BaseModel, Field

from raywake.storage import metrics_log
from raywake.storage.metrics_log import Segment
from raywake.storage.path import REQUESTS_AT_ONCE, StoragePath

POINTS = 1000
CACHED_RUNS = 32
Curve = np.ndarray  # [2, points]: steps in order, and finite values


class Series(BaseModel):
    steps: list[int]
    values: list[float]


class Metrics(BaseModel):
    series: dict[str, Series]
    restarts: list[int] = Field(description="For each start of the workers but the first, its step.")
    complete: bool = Field(description="If false, parts of a long history are not read yet: ask again.")


class _Part(NamedTuple):
    resumed_from: int
    curves: dict[str, Curve]


def thinned(curve: Curve, points: int) -> Curve:
    """Downsample to the two ends and the lowest and highest point of each stretch, so no spike is lost."""
    count = curve.shape[1]
    if count <= points:
        return curve
    length = math.ceil(count / ((points - 2) // 2))
    starts = np.arange(0, count, length)
    stretches = curve[1].take(np.arange(len(starts) * length), mode="clip").reshape(-1, length)
    return curve[:, np.unique([0, *starts + stretches.argmin(1), *starts + stretches.argmax(1), count - 1])]


def read_metrics(run: StoragePath, points: int = POINTS, seconds: float = math.inf) -> Metrics:
    """A run's metrics as curves of at most `points` points.

    After `seconds`, this returns what it has read so far, which is spread evenly over the history.
    """
    deadline = time.monotonic() + seconds
    segments = metrics_log.segments(run)
    # The points for each segment: a power of two, so that the cache stays valid while a run grows.
    each = max(4, 2 ** math.ceil(math.log2(2 * points / max(1, len(segments)))))
    known = _cached_parts(str(run), each)
    parts = {segment: part for segment in segments if (part := known.get(segment))}
    firsts = {segment.attempt: segment for segment in reversed(segments)}
    needed = {*firsts.values(), *segments[-1:]}
    # The needed segments first, then the middle one, the quarters and so on: by the index's lowest set bit.
    by_halving = sorted(enumerate(segments), key=lambda item: (item[1] not in needed, -(item[0] & -item[0])))
    unread = [segment for _, segment in by_halving if segment not in parts]
    with ThreadPoolExecutor(1 if run.is_local else REQUESTS_AT_ONCE) as pool:
        while unread and (unread[0] in needed or time.monotonic() < deadline):
            some, unread = unread[:REQUESTS_AT_ONCE], unread[REQUESTS_AT_ONCE:]
            parts |= zip(some, pool.map(partial(_read, run, each), some), strict=True)
    known.clear()
    known.update(parts)

    starts = {attempt: parts[segment].resumed_from for attempt, segment in sorted(firsts.items())}
    series = _joined([(segment.attempt, parts[segment]) for segment in segments if segment in parts], starts)
    return Metrics(
        series={name: _series(thinned(curve, points)) for name, curve in series.items()},
        restarts=list(starts.values())[1:],
        complete=not unread,
    )


@lru_cache(CACHED_RUNS)
def _cached_parts(run: str, points: int) -> dict[Segment, _Part]:
    """The segments of a run that have been read at this resolution. The caller updates the dict."""
    return {}


def _read(run: StoragePath, points: int, segment: Segment) -> _Part:
    with metrics_log.opened(run, segment) as (resumed_from, rows):
        if not rows.strip():
            return _Part(resumed_from, {})
        options = arrow_json.ReadOptions(use_threads=False, block_size=len(rows) + 1)
        table = arrow_json.read_json(pa.BufferReader(rows), options)
        columns = {name: np.asarray(table[name], np.float64) for name in table.column_names}
        steps = columns.pop("step")
        order = steps.argsort(stable=True)
        curves = {name: np.array([steps[order], values[order]]) for name, values in columns.items()}
        return _Part(
            resumed_from,
            {name: thinned(item[:, np.isfinite(item).all(0)], points) for name, item in curves.items()},
        )


def _joined(parts: list[tuple[int, _Part]], starts: dict[int, int]) -> dict[str, Curve]:
    """One curve for each metric, without what an attempt logged past where a later one resumed."""
    pieces = defaultdict[str, defaultdict[int, list[Curve]]](lambda: defaultdict(list))
    for attempt, part in parts:
        for name, curve in part.curves.items():
            pieces[name][attempt].append(curve)
    joined = {}
    for name, attempts in pieces.items():
        curve = np.empty((2, 0))
        for attempt, start in starts.items():
            curve = np.concatenate([curve[:, curve[0] <= start], *attempts[attempt]], 1)
        last_of_step = np.unique(curve[0, ::-1], return_index=True)[1]
        if len(last_of_step):
            joined[name] = curve[:, ::-1][:, last_of_step]
    return joined


def _series(curve: Curve) -> Series:
    return Series(steps=curve[0].astype(int).tolist(), values=curve[1].tolist())
