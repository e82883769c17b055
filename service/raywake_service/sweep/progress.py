"""Keeps a sweep's record as its trials go on, and decides which to start and which to prune."""

import sys
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from raywake.events import Emit, Message
from raywake.storage.path import StoragePath
from raywake_service.runs.sweep_record import SweepRecord, Trial, TrialStatus, Validation
from raywake_service.sweep.plan import SweepPlan
from raywake_service.sweep.search import next_settings

# Trials are compared after a ninth of their steps, and after a third. Each time the best third go on.
REDUCTION, PARTS = 3, 9
WORST = sys.float_info.max / 4  # for a score that is not finite; ASHA takes differences of scores


class SweepProgress:
    """Each change is stored at once, and a resume needs only the record. Tune's own files are pickles."""

    def __init__(self, plan: SweepPlan, record: SweepRecord, folder: StoragePath, emit: Emit) -> None:
        self._plan, self.record, self._folder, self._emit = plan, record, folder, emit
        self._waiting = [trial for trial in record.trials if not trial.has_ended]
        self.to_run = len(self._waiting) + max(0, plan.trials - len(record.trials))
        self._warnings: set[str] = set()
        self._asha = ASHAScheduler(
            "time", "score", record.mode, PARTS, reduction_factor=REDUCTION, stop_last_trials=False
        )
        for trial in record.trials:
            self._asha.on_trial_add(None, _stand_in(trial))
            for validation in trial.validations:
                self._is_weak(trial, validation)

    def start_trial(self) -> Trial:
        """One that has not ended, or else a new one."""
        if self._waiting:
            trial = self._waiting.pop(0)
            trial.status, trial.error = "running", None
        else:
            settings = next_settings(self._plan.space, self.record, self._plan.config.run.seed)
            trial = Trial(len(self.record.trials), {key: settings[key] for key in self._plan.space})
            self.record.trials.append(trial)
            self._asha.on_trial_add(None, _stand_in(trial))
        self.record.write(self._folder)
        self._emit(Message(f"{trial.name} starts, with {' '.join(trial.overrides)}"))
        return trial

    def validated(self, trial: Trial, validation: Validation) -> bool:
        """Returns whether the trial goes on."""
        if trial.validations and validation.step <= trial.validations[-1].step:
            return True  # it has resumed from before a validation that was judged already
        trial.validations.append(validation)
        scores = [item.score for item in trial.validations if item.score is not None]
        trial.score = min(scores, key=lambda score: self.record.sign * score, default=None)
        if self._is_weak(trial, validation) and self._plan.asha:
            self._end(trial, "pruned", f"is pruned at step {validation.step:,} of {validation.steps:,}")
            return False
        self.record.write(self._folder)
        return True

    def warned(self, trial: Trial, text: str) -> None:
        """A warning that several trials give is shown once."""
        if text not in self._warnings:
            self._warnings.add(text)
            self._emit(Message(f"{trial.name}: {text}", warning=True))

    def finished(self, trial: Trial, score: float | None) -> None:
        trial.score = score
        self._end(trial, "finished", "has finished")

    def failed(self, trial: Trial, error: str) -> None:
        trial.error, trial.status = error, "failed"
        self.record.write(self._folder)
        self._emit(Message(f"{trial.name} has failed, and the sweep goes on. {error}", warning=True))

    def stop(self) -> None:
        for trial in self.record.trials:
            if trial.status == "running":
                trial.status = "stopped"
        self.record.write(self._folder)

    def _end(self, trial: Trial, status: TrialStatus, text: str) -> None:
        trial.status = status
        self.record.write(self._folder)
        score = "no finite score" if trial.score is None else f"{self.record.monitor} {trial.score:.4f}"
        self._emit(Message(f"{trial.name} {text}, with {score}."))

    def _is_weak(self, trial: Trial, validation: Validation) -> bool:
        """Time is the share of the run, so trials of different lengths can be compared."""
        if validation.step >= validation.steps:
            return False
        score = self.record.sign * WORST if validation.score is None else validation.score
        result = {"time": PARTS * validation.step / validation.steps, "score": score}
        return self._asha.on_trial_result(None, _stand_in(trial), result) == TrialScheduler.STOP


def _stand_in(trial: Trial) -> Any:
    """For ASHA, by the trial's number. Tune gives it a new id each time that the sweep is started."""
    return SimpleNamespace(trial_id=trial.number)
