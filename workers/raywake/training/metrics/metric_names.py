"""What `Task.build_metrics` declares: its objects, the names of their scores, and which way is better."""

import sys
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from torch import nn

from raywake.errors import InputError
from raywake.task import Task

LONGEST_VECTOR = 100  # a longer one gives no scores


def built_metrics(task: Task) -> dict[str, Any]:
    """The task's objects, checked."""
    try:
        metrics = task.build_metrics()
    except ModuleNotFoundError as error:
        if error.name != "torchmetrics":
            raise
        raise InputError("build_metrics() needs torchmetrics: pip install 'raywake[metrics]'.") from None
    if not isinstance(metrics, Mapping):
        raise InputError(
            "The task's build_metrics() must return a dict of torchmetrics objects by name; "
            f"got {type(metrics).__name__}."
        )
    owners: dict[int, str] = {}
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in ("", "loss"):
            raise InputError(f"The task's build_metrics() cannot name a metric {name!r}. Rename it.")
        if not _is(metric, "Metric", "MetricCollection"):
            raise InputError(
                f"The task's build_metrics() gave a {type(metric).__name__} as {name!r}. It must be a "
                "torchmetrics Metric or MetricCollection."
            )
        for part in metric.modules():
            if _is(part, "wrappers.Running"):
                raise InputError(
                    f"The task's metric {name!r} has a running window, so it would not count each sample. "
                    "Use the plain metric."
                )
            if _is(part, "Metric") and owners.setdefault(id(part), name) != name:
                raise InputError(
                    f"The task's metrics {owners[id(part)]!r} and {name!r} share a {type(part).__name__}, "
                    "which would count samples twice. Give each its own, with clone()."
                )
    return dict(metrics)


def scores_in(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """The numbers in a result that is on the host: NAME, NAME_KEY for a dict, NAME_INDEX for a vector."""
    if isinstance(result, Mapping):
        for key, item in result.items():
            yield from scores_in(f"{name}_{key}", item)
    elif isinstance(result, np.ndarray) and result.ndim == 1 and len(result) <= LONGEST_VECTOR:
        yield from scores_in(name, dict(enumerate(result.tolist())))
    elif isinstance(result, int | float):
        yield name, float(result)


def known_names(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The objects and their members, by name. The keys of a result show only once it is computed."""
    found: dict[str, Any] = {}
    for name, metric in metrics.items():
        if _is(metric, "MetricCollection", "wrappers.MultitaskWrapper"):
            found |= known_names({f"{name}_{key}": member for key, member in metric.items()})
        else:
            found[name] = metric
    return found


def may_give(metrics: Mapping[str, Any], score: str) -> bool:
    return score in known_names(metrics) or score.startswith(tuple(f"{name}_" for name in metrics))


def built_mode(task: Task, metrics: Mapping[str, Any], score: str) -> Literal["min", "max"] | None:
    """The direction of the object that gives this score, if it has one."""
    named = {**metrics, **known_names(metrics)}
    if score not in named and score in task.metric_names:  # it is the task's own, whatever it starts with
        return None
    sources = [name for name in named if f"{score}_".startswith(f"{name}_")]
    higher = _higher_is_better(named[max(sources, key=len)]) if sources else None
    return None if higher is None else "max" if higher else "min"


def _higher_is_better(metric: nn.Module) -> bool | None:
    """A wrapper or a collection has the direction on which its members agree."""
    own = getattr(metric, "higher_is_better", None)
    if own is not None or (_is(metric, "Metric") and not _is(metric, "wrappers.abstract.WrapperMetric")):
        return own
    found = set(map(_higher_is_better, metric.children()))
    return found.pop() if len(found) == 1 else None


def _is(item: Any, *kinds: str) -> bool:
    """`isinstance` for classes of torchmetrics. Whoever made such an object has imported it."""
    library = sys.modules.get("torchmetrics")
    return library is not None and any(isinstance(item, attrgetter(kind)(library)) for kind in kinds)
