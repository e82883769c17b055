"""The sweep that a run is a trial of, as the API and the pages give it."""

from pydantic import BaseModel, Field

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake_service.config.redaction import redact
from raywake_service.runs.lock import has_driver
from raywake_service.runs.sweep_record import SWEEP, SweepRecord, TrialStatus


class TrialSummary(BaseModel):
    name: str = Field(description="Its run's folder, beside those of the others.")
    status: TrialStatus
    step: int = Field(description="That of its latest validation.")
    score: float | None
    best: bool
    settings: dict[str, str]
    error: str | None
    has_run: bool = Field(description="False if it has stored nothing, or its run was deleted.")


class Trials(BaseModel):
    monitor: str
    search: str
    space: dict[str, str]
    trials: list[TrialSummary] = Field(description="The finished ones and then the others, each by score.")


def trials_beside(run: StoragePath) -> tuple[Trials | None, list[str]]:
    """With a warning if the sweep's record cannot be read."""
    folder = run.parent
    if not (run.name.startswith("trial-") and folder.has(SWEEP)):
        return None, []
    is_live = has_driver(folder)  # first, since a sweep that ends writes its record and then lets go
    try:
        record = SweepRecord.read(folder)
    except InputError as error:
        return None, [str(error)]
    best, present = record.best, {item.name for item in folder.folders()}
    trials = [
        TrialSummary(
            name=trial.name,
            status="stopped" if trial.status == "running" and not is_live else trial.status,
            step=trial.validations[-1].step if trial.validations else 0,
            score=trial.score,
            best=trial is best,
            settings={key: redact(value) for key, value in trial.settings.items()},
            error=trial.error,
            has_run=trial.name in present,
        )
        for trial in record.ranked()
    ]
    return Trials(monitor=record.monitor, search=record.search, space=record.space, trials=trials), []
