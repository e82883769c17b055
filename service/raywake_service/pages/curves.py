"""A metric history of any length as curves of a few points each."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
from pydantic import BaseModel, Field

from raywake.storage import metrics_log
from raywake.storage.metrics_log import Segment
from raywake.storage.path import REQUESTS_AT_ONCE, StoragePath
from raywake_service.pages.history_parts import Curve, Curves, Part, averaged, read_part, thinned

POINTS = 1000
CACHED_RUNS = 32
Span = tuple[float, float]  # the first step and the last
ALL_STEPS: Span = -math.inf, math.inf


class Series(BaseModel):
    steps: list[int]
    values: list[float]


class Metrics(BaseModel):
    series: dict[str, Series]
    restarts: list[int] = Field(description="For each start of the workers but the first, its step.")
    complete: bool = Field(description="If false, parts of a long history are not read yet: ask again.")
    means: dict[str, Series] = Field({}, description="For each downsampled series, the means of stretches.")
    not_finite: dict[str, list[int]] = Field({}, description="Steps at which a metric was NaN or infinite.")
    warnings: list[str] = Field([], description="The files of the history that are damaged.")


def read_metrics(
    run: StoragePath, points: int = POINTS, seconds: float = math.inf, span: Span = ALL_STEPS
) -> Metrics:
    """A run's metrics in a span of steps, as curves of at most `points` points.

    After `seconds`, this returns what it has read so far, which is spread evenly over the history.
    """
    deadline = time.monotonic() + seconds
    segments = metrics_log.segments(run)
    parts = _read_parts(run, segments, points, ALL_STEPS, deadline)
    complete = len(parts) == len(segments)
    in_span = [
        item for item, part in parts.items() if part.first_step <= span[1] and part.last_step >= span[0]
    ]
    if span != ALL_STEPS and len(in_span) < len(segments):  # fewer files share the points
        finer = _read_parts(run, in_span, points, span, deadline)
        parts |= finer
        complete = complete and len(finer) == len(in_span)

    starts = {
        item.attempt: part.resumed_from for item, part in parts.items() if part.resumed_from is not None
    }
    peaks = _joined(((item, part.peaks) for item, part in parts.items()), starts, span)
    means = _joined(((item, part.means) for item, part in parts.items()), starts, span)
    not_finite = _joined(((item, part.not_finite) for item, part in parts.items()), starts, span)
    series = {name: _series(thinned(curve, points)) for name, curve in peaks.items()}
    mean_series = {name: _series(averaged(curve, points)) for name, curve in means.items()}
    return Metrics(
        series=series,
        restarts=list(starts.values())[1:],
        complete=complete,
        means={name: item for name, item in mean_series.items() if item != series.get(name)},
        not_finite={name: _marks(curve, series.get(name), points) for name, curve in not_finite.items()},
        warnings=[part.damage for part in parts.values() if part.damage],
    )


def _read_parts(
    run: StoragePath, segments: list[Segment], points: int, span: Span, deadline: float
) -> dict[Segment, Part]:
    """Those that were read before or can be by the deadline, in the order of `segments`."""
    # The points for each segment: a power of two, so that the cache stays valid while a run grows.
    each = max(4, 2 ** math.ceil(math.log2(2 * points / max(1, len(segments)))))
    known = _cached_parts(str(run), each, span)
    parts = {segment: part for segment in segments if (part := known.get(segment))}
    firsts = {segment.attempt: segment for segment in reversed(segments)}
    needed = {*firsts.values(), *segments[-1:]}
    # The needed segments first, then the middle one, the quarters and so on: by the index's lowest set bit.
    by_halving = sorted(enumerate(segments), key=lambda item: (item[1] not in needed, -(item[0] & -item[0])))
    unread = [segment for _, segment in by_halving if segment not in parts]
    with ThreadPoolExecutor(1 if run.is_local else REQUESTS_AT_ONCE) as pool:
        while unread and (unread[0] in needed or time.monotonic() < deadline):
            some, unread = unread[:REQUESTS_AT_ONCE], unread[REQUESTS_AT_ONCE:]
            parts |= zip(some, pool.map(partial(read_part, run, each), some), strict=True)
    known.clear()
    known.update(parts)
    return {segment: parts[segment] for segment in segments if segment in parts}


@lru_cache(CACHED_RUNS)
def _cached_parts(run: str, points: int, span: Span) -> dict[Segment, Part]:
    """The segments of a run that have been read at this resolution. The caller updates the dict."""
    return {}


def _joined(parts: Iterable[tuple[Segment, Curves]], starts: dict[int, int], span: Span) -> Curves:
    """One curve for each metric, without what an attempt logged past where a later one resumed."""
    pieces = defaultdict[str, defaultdict[int, list[Curve]]](lambda: defaultdict(list))
    for segment, curves in parts:
        for name, curve in curves.items():
            pieces[name][segment.attempt].append(curve)
    joined = {}
    for name, attempts in pieces.items():
        curve = np.empty((2, 0))
        for attempt, start in starts.items():
            curve = np.concatenate([curve[:, curve[0] <= start], *attempts[attempt]], 1)
        last_of_step = np.unique(curve[0, ::-1], return_index=True)[1]
        if len(last_of_step):
            joined[name] = _within(curve[:, ::-1][:, last_of_step], span)
    return joined


def _within(curve: Curve, span: Span) -> Curve:
    """With one more point on each side, so that a line can be drawn to the edges."""
    start, end = curve[0].searchsorted(span[0]), curve[0].searchsorted(span[1], "right")
    return curve[:, max(0, start - 1) : end + 1]


def _marks(not_finite: Curve, finite: Series | None, points: int) -> list[int]:
    """Steps spread over those given. The one since which the metric has not recovered is among them."""
    steps = not_finite[0]
    since = steps[steps > finite.steps[-1]][:1] if finite else []
    return np.union1d(thinned(not_finite, points)[0], since).astype(int).tolist()


def _series(curve: Curve) -> Series:
    return Series(steps=curve[0].astype(int).tolist(), values=curve[1].tolist())
