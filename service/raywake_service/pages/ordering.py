"""The orders in which runs can be listed."""

from collections.abc import Iterable
from typing import Any, Literal

from raywake_service.pages.views import Summary

Sort = Literal["name", "-name", "status", "-status", "task", "-task", "step", "-step", "best", "-best"]


def names_in_order(runs: Iterable[Summary], sort: Sort) -> list[str]:
    """A minus reverses the order. Runs that lack the value come last either way, and equals by name."""
    values = {run.name: _value(run, sort.removeprefix("-")) for run in runs}
    names = sorted(values)
    valued = [name for name in names if values[name] is not None]
    valued.sort(key=values.__getitem__, reverse=sort.startswith("-"))
    return valued + [name for name in names if values[name] is None]


def _value(run: Summary, column: str) -> Any:
    if column != "best":
        return getattr(run, column)
    if run.best_score is None:
        return None
    # Only scores of one metric can be compared. Among those, the best comes first.
    return run.monitor, -run.best_score if run.mode == "max" else run.best_score
