"""A task's torchmetrics objects through an evaluation: reset, updated by batch, merged and computed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from raywake.config.schema import Config
from raywake.data.pytree import map_leaves
from raywake.errors import InputError, suggest
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_all
from raywake.task import Task
from raywake.training.metrics.metric_names import built_metrics, built_mode, may_give, scores_in


class _Available(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(f"The task's build_metrics() gives no metric {name!r}. {suggest(str(name), self)}")


class _Unavailable(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"context.metrics[{name!r}] is there only in evaluation. Update it in evaluate(), or in loss() "
            "under `if self.context.split:`. For a number from training, use context.log()."
        )


class TaskMetrics:
    """Nothing here is a collective."""

    def __init__(self, task: Task, config: Config) -> None:
        self._task, self._config, self._context = task, config, task.context
        with host_generators_kept():
            self._seed()
            self._objects = built_metrics(task)
        self._states = {}
        for name, metric in self._objects.items():
            from raywake.training.metrics.metric_states import MetricStates  # late: it imports torchmetrics

            self._states[name] = MetricStates(metric.to(self._context.device).eval())
        self._context.metrics = _Unavailable()
        if self._objects and config.monitor and not self._context.restoring:
            self._check_monitor()

    def _seed(self) -> None:
        seed_all(derive(self._config.run.seed, SeedDomain.TASK), self._context.device)

    def _check_monitor(self) -> None:
        """The driver has checked this, unless `build_metrics` needs what only a worker has."""
        config, name = self._config, self._config.monitored_name
        if name not in ("loss", *self._task.metric_names) and not may_give(self._objects, name):
            hint = suggest(name, ["loss", *self._task.metric_names, *self._objects])
            raise InputError(f"checkpoint.monitor: this run has no metric {config.monitor}. {hint}")
        mode = built_mode(self._task, self._objects, name)
        if config.checkpoint.mode is None and mode not in (None, config.mode):
            raise InputError(
                f"checkpoint.monitor: the direction of {name} is needed before the workers start, where the "
                f"task's build_metrics() fails. Set checkpoint.mode={mode}, or the task's metric_modes."
            )

    def begin(self) -> None:
        """Before one split is scored with one set of weights."""
        self._reset()  # the task may have kept an object, and used it in training
        self._context.metrics = _Available(self._objects)

    def end(self) -> None:
        self._context.metrics = _Unavailable()
        self._reset()

    def _reset(self) -> None:
        for states in self._states.values():
            states.reset()

    @contextmanager
    def batch(self, number: int, samples: int) -> Iterator[None]:
        """Around the task's hooks. What a padding batch adds is undone."""
        before = {} if samples else {name: states.snapshot() for name, states in self._states.items()}
        self._counts = self._update_counts()
        yield
        for name, states in self._states.items():
            if samples:
                states.end_batch(number, samples)
            else:
                states.restore(before[name])

    @contextmanager
    def second_pass(self) -> Iterator[None]:
        """Around the call of `loss` on a batch that `evaluate` has had."""
        between = self._update_counts()
        yield
        for name, after in self._update_counts().items():
            if any(a < b < c for a, b, c in zip(self._counts[name], between[name], after, strict=True)):
                raise InputError(
                    f"The task's evaluate() and loss() both update the metric {name!r}, which would count "
                    'each sample twice. Update it in one of them, or return a "loss" from evaluate().'
                )

    def _update_counts(self) -> dict[str, list[int]]:
        return {name: states.update_counts() for name, states in self._states.items()}

    def on_host(self) -> dict[str, Any]:
        """This worker's part, for `compute`."""
        return {name: states.on_host() for name, states in self._states.items()}

    def compute(self, workers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Each object's result over all workers' parts, with floats and numpy arrays for its tensors."""
        results = {}
        for name, states in self._states.items():
            shares = [worker[name] for worker in workers]
            if not any(share.updates for own in shares for share in own):
                text = f"The metric {name} has no score on {self._context.split}, where nothing updated it."
                self._context.note(text, warning=True)
                continue
            states.merge(shares)
            self._seed()  # some metrics draw subsets
            results[name] = map_leaves(self._objects[name].compute(), _plain)
        return results

    def check_monitored(self, scores: Mapping[str, float]) -> None:
        """Only now are the keys of the results known."""
        config, context = self._config, self._context
        is_monitored = config.monitor == f"{context.split}/{context.weights}/{config.monitored_name}"
        if self._objects and is_monitored and not context.restoring and config.monitored_name not in scores:
            raise InputError(
                f"checkpoint.monitor: the evaluation gave no {config.monitor}. A metric has a score once "
                f"evaluate() updates it. {suggest(config.monitored_name, scores)}"
            )


def named_scores(results: Mapping[str, Any], statistics: Mapping[str, Any]) -> dict[str, float]:
    """The scores in what `TaskMetrics.compute` gave. `statistics` are the merged ones from `evaluate`."""
    scores: dict[str, float] = {}
    for name, result in results.items():
        own = dict(scores_in(name, result))
        if taken := sorted({name, *own} & statistics.keys() | own.keys() & scores.keys()):
            raise InputError(
                f"The task's metric {name!r} gives {taken[0]!r}, and so does evaluate(), context.log() or "
                "another metric. Rename one of them."
            )
        scores |= own
    return scores


def _plain(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    array = (item.double() if item.is_floating_point() else item).cpu().numpy()
    return array if array.ndim else float(array)
