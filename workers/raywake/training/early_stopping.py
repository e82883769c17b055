"""Whether a run ends before its last step: by `train.patience`, or because the task has said so."""

from collections.abc import Mapping
from typing import Any

from raywake.checkpoint.retention import signed_score
from raywake.config.schema import Config
from raywake.errors import counted

COMPONENT = "early_stopping"


class EarlyStopping:
    """Equal on all ranks. It counts without `train.patience` too, so that a resume may set that key.

    Attributes:
        task_reason: what the task gave `context.stop`.
        validated_step: the last step that has been validated; None if that is not known.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._best: float | None = None  # signed, so that less is better
        self._best_step = self._misses = 0
        self.task_reason: str | None = None
        self.validated_step: int | None = None

    @property
    def reason(self) -> str | None:
        """Why the run ends at this step, if it does."""
        patience = self._config.train.patience
        if self.task_reason is not None or patience is None or self._misses < patience:
            return self.task_reason
        since = "" if self._best is None else f" since step {self._best_step}"
        misses = counted(self._misses, "validation")
        return f"{self._config.monitor} has not improved in {misses}{since} (train.patience)"

    def count(self, step: int, scores: Mapping[str, float]) -> None:
        if self._config.monitor not in scores:
            return
        score = signed_score(scores, self._config)
        if score is not None and (self._best is None or score < self._best):
            self._best, self._best_step, self._misses = score, step, 0
        else:
            self._misses += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": [self._config.monitor, self._config.mode],
            "best": [self._best, self._best_step, self._misses],
            "task_reason": self.task_reason,
            "validated_step": -1 if self.validated_step is None else self.validated_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.task_reason, self.validated_step = state["task_reason"], state["validated_step"]
        if state["monitor"] == [self._config.monitor, self._config.mode]:
            self._best, self._best_step, self._misses = state["best"]
