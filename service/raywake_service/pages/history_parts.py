"""One file of a metric history, reduced to a few points of each metric."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from operator import index
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from raywake.errors import DamageError
from raywake.storage import metrics_log
from raywake.storage.metrics_log import Segment
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import METRICS

Curve = np.ndarray  # [2, points]: steps in order, and their values
Curves = dict[str, Curve]  # by metric


class Part(NamedTuple):
    resumed_from: int | None  # None if the file's first line is lost
    first_step: float  # infinite if it has no rows
    last_step: float
    peaks: Curves
    means: Curves
    not_finite: Curves  # each step at which a metric was NaN or infinite, with the value 0
    damage: str | None


def thinned(curve: Curve, points: int) -> Curve:
    """Downsample to the two ends and the lowest and highest point of each stretch, so no spike is lost."""
    count = curve.shape[1]
    if count <= points:
        return curve
    length = math.ceil(count / ((points - 2) // 2))
    starts = np.arange(0, count, length)
    stretches = curve[1].take(np.arange(len(starts) * length), mode="clip").reshape(-1, length)
    return curve[:, np.unique([0, *starts + stretches.argmin(1), *starts + stretches.argmax(1), count - 1])]


def averaged(curve: Curve, points: int) -> Curve:
    """Downsample to the mean of each stretch. Smoothing needs these, since peaks have another mean."""
    count = curve.shape[1]
    if count <= points:
        return curve
    edges = np.arange(points + 1) * count // points
    return np.add.reduceat(curve, edges[:-1], axis=1) / np.diff(edges)


def read_part(run: StoragePath, points: int, segment: Segment) -> Part:
    """Of a damaged file, this gives the rows that are whole."""
    resumed_from, curves, is_whole = _parse_file(run, segment)
    damage = None
    if not is_whole:
        damage = f"{run / METRICS / segment.name} is damaged, so some steps are missing from the history."

    peaks, means, not_finite = {}, {}, {}
    for name, curve in curves.items():
        is_finite = np.isfinite(curve[1])
        finite = curve[:, is_finite]
        peaks[name], means[name] = thinned(finite, points), averaged(finite, points)
        if not is_finite.all():
            not_finite[name] = np.nan_to_num(curve[:, ~is_finite], posinf=0, neginf=0)
    first = min((curve[0, 0] for curve in curves.values()), default=math.inf)
    last = max((curve[0, -1] for curve in curves.values()), default=0)
    return Part(resumed_from, first, last, peaks, means, not_finite, damage)


def _parse_file(run: StoragePath, segment: Segment) -> tuple[int | None, Curves, bool]:
    """The step that its attempt resumed from, its curves, and whether all of it could be read."""
    with suppress(DamageError), metrics_log.opened(run, segment) as (resumed_from, rows):
        if b"null" not in rows:  # Arrow cannot tell a null from a metric that a row lacks
            with suppress(ValueError, LookupError, TypeError):
                return resumed_from, _parse_at_once(rows), True
        return resumed_from, *_parse_by_line(rows)
    return None, {}, False


def _parse_at_once(rows: bytes) -> Curves:
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(rows) + 1)
    table = arrow_json.read_json(pa.BufferReader(rows), options)
    if table["step"].type != pa.int64() or table["step"].null_count:
        raise ValueError("a row has no step")
    columns = {name: np.asarray(table[name], np.float64) for name in table.column_names}
    steps = columns.pop("step")
    curves = {name: np.array([steps, values])[:, ~np.isnan(values)] for name, values in columns.items()}
    return {name: _in_order(curve) for name, curve in curves.items() if curve.size}


def _parse_by_line(rows: bytes) -> tuple[Curves, bool]:
    """The curves, with NaN for null, and whether every line was sound."""
    points, is_whole = defaultdict(list), True
    for line in rows.splitlines():
        try:
            row = json.loads(line)
            step = np.int64(index(row.pop("step")))
            values = {name: math.nan if value is None else float(value) for name, value in row.items()}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            is_whole = False
            continue
        for name, value in values.items():
            points[name].append((step, value))
    return {name: _in_order(np.array(found).T) for name, found in points.items()}, is_whole


def _in_order(curve: Curve) -> Curve:
    return curve[:, curve[0].argsort(stable=True)]
