"""Runs a sweep's trials on Ray Tune."""

import logging
import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raywake.environment import environment
from raywake.events import Message
from raywake_service.runs.sweep_record import Trial, Validation
from raywake_service.sweep.placement import Placement
from raywake_service.sweep.plan import SweepPlan
from raywake_service.sweep.progress import SweepProgress
from raywake_service.sweep.trainable import NEWS, Ending, TrialRun

RESTARTS = 2  # of a trial whose process has died. Its run resumes.
_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # `max_concurrent_trials` is the limit
}


class _Trials(Searcher):
    def __init__(self, progress: SweepProgress) -> None:
        super().__init__()
        self._progress = progress
        self.by_id: dict[str, Trial] = {}

    def suggest(self, trial_id: str) -> dict[str, Any]:
        trial = self.by_id[trial_id] = self._progress.start_trial()
        return {"number": trial.number, "settings": tuple(trial.settings.items())}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        trial, news = self.by_id[trial_id], (result or {}).get(NEWS)
        if error:
            self._progress.failed(trial, "Its process died, as when a machine runs out of memory.")
        elif isinstance(news, Ending) and news.error is not None:
            self._progress.failed(trial, news.error)
        elif isinstance(news, Ending):
            self._progress.finished(trial, news.score)

    def save(self, checkpoint_path: str) -> None:
        """The sweep's record has it all."""


class _Pruner(FIFOScheduler):
    def __init__(self, progress: SweepProgress, trials: _Trials) -> None:
        super().__init__()
        self._progress, self._trials = progress, trials

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        news, own = result.get(NEWS), self._trials.by_id[trial.trial_id]
        if isinstance(news, Message):
            self._progress.warned(own, news.text)
        is_pruned = isinstance(news, Validation) and not self._progress.validated(own, news)
        return self.STOP if is_pruned else self.CONTINUE


class _OnRequest(tune.Stopper):
    def __init__(self, is_requested: Callable[[], bool]) -> None:
        self._is_requested = is_requested

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._is_requested()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles it among its own files, which are never read."""
        return {}


def run_trials(
    plan: SweepPlan, progress: SweepProgress, placement: Placement, stop_requested: Callable[[], bool]
) -> None:
    # At its end Tune looks for the files of its own loggers, which are turned off, and would warn of each.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    trials = _Trials(progress)
    shared = {"plan": plan, "overrides": placement.overrides, "directory": os.getcwd()}
    trainable = tune.with_resources(
        tune.with_parameters(TrialRun, **shared), tune.PlacementGroupFactory([placement.bundle])
    )
    with TemporaryDirectory(prefix="raywake-") as scratch, environment(_VARIABLES):
        tune.run(
            trainable,
            search_alg=trials,
            scheduler=_Pruner(progress, trials),
            stop=_OnRequest(stop_requested),
            num_samples=progress.to_run,
            max_concurrent_trials=placement.concurrent,
            reuse_actors=True,
            max_failures=RESTARTS,
            raise_on_failed_trial=False,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
