"""Calls the task's `after_step` and `after_validation`, and hears whether it wants the run to end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

from raywake.config.schema import Config
from raywake.distributed import Ranks
from raywake.job import overrides
from raywake.modules import in_eval_mode
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Task, recorded
from raywake.training.losses import autocast
from raywake.training.metrics.accumulator import MetricAccumulator, merge
from raywake.training.train_state import TrainState


class Hooks:
    """All ranks call each method. They draw the same random numbers, so that their models stay equal."""

    def __init__(self, config: Config, task: Task, train_state: TrainState, ranks: Ranks) -> None:
        self._config, self._task, self._train_state, self._ranks = config, task, train_state, ranks
        self._recorded = recorded(task.context)
        self._has_after_step = overrides(type(task), "after_step")

    def after_step(self, wants_stop: bool) -> None:
        """`wants_stop` says that `context.stop` was called on some rank during the step."""
        train_state = self._train_state
        if self._has_after_step and not train_state.skipped:  # a host sync, hence only for this hook
            self._begin(SeedDomain.AFTER_STEP)
            with torch.no_grad(), self._guarded("after_step()"):
                self._task.after_step(train_state.model)
            train_state.hook_has_run()
            train_state.logged.add(self._recorded.take_values(), 1)
            flags = self._recorded.stop_reason is not None, train_state.logged.has_unshared
            wants_stop, has_logged = self._ranks.start_any(*flags)()
            if has_logged:
                train_state.logged.share_the_rest()
                train_state.logged.keep()
        if wants_stop:
            self.agree_on_stop()

    def after_validation(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Returns what the hook has logged."""
        if not overrides(type(self._task), "after_validation"):
            return {}
        train_state, logged = self._train_state, MetricAccumulator()
        model, precision, device = train_state.model, self._config.train.precision, self._ranks.device
        self._begin(SeedDomain.AFTER_VALIDATION)
        self._recorded.prefix = "val"
        with (
            train_state.scoring("base"),
            in_eval_mode(model),
            torch.no_grad(),
            autocast(precision, device),
            self._guarded("after_validation()"),
        ):
            train_state.call(partial(self._task.after_validation, model, dict(scores)))
        self._recorded.prefix = "train"
        train_state.hook_has_run()
        for name, value in self._recorded.take_values():
            logged.add(f"val/{name}", value, 1)
        return merge(self._ranks.all_gather_object(logged.on_host))

    def agree_on_stop(self) -> None:
        """Take the reason of the first rank that has called `context.stop`, if one has."""
        stopping = self._train_state.early_stopping
        reasons = [stopping.task_reason, *self._ranks.all_gather_object(lambda: self._recorded.stop_reason)]
        stopping.task_reason = next((reason for reason in reasons if reason is not None), None)

    @contextmanager
    def _guarded(self, hook: str) -> Iterator[None]:
        with self._train_state.guard.watching(hook):
            yield
            self._train_state.teachers.serve_others()  # one rank alone may have asked for an average

    def _begin(self, domain: SeedDomain) -> None:
        step = self._task.context.step = self._train_state.step
        self._train_state.teachers.catch_up()
        seed_all(derive(self._config.run.seed, domain, step), self._ranks.device)
