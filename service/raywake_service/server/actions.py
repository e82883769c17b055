"""Whether the service can stop or resume a run, and if not, why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from raywake.errors import RaywakeError
from raywake_service.config.redaction import redact
from raywake_service.jobs.info import JobInfo
from raywake_service.runs.lock import has_driver
from raywake_service.runs.sweep_record import SWEEP
from raywake_service.server.admission import Admission
from raywake_service.server.errors import Conflict
from raywake_service.server.job_queue import JobQueue, run_name
from raywake_service.server.run_store import RunStore

_STOP_IT_THERE = "If it is being trained, stop it where it was started: with Ctrl-C or SIGTERM."


class Action(BaseModel):
    possible: bool
    reason: str | None = Field(default=None, description="Why it is not.")


class Actions(BaseModel):
    stop: Action | None = Field(default=None, description="For a run that is pending or running.")
    resume: Action | None = Field(default=None, description="For one that is stopped or has failed.")


@dataclass
class RunActions:
    admission: Admission
    queue: JobQueue
    store: RunStore

    def offered(self, name: str) -> Actions:
        status = self.store.summary(name).status
        if status in ("pending", "running"):
            return Actions(stop=_tried(lambda: self.job_to_stop(name)))
        if status in ("stopped", "failed"):
            return Actions(resume=_tried(lambda: self._check_resume(name)))
        return Actions()

    def job_to_stop(self, name: str) -> JobInfo:
        """The run's latest job. Raises if stopping that would not stop the run."""
        folder = self.store.folder(name)
        jobs = [job for job in self.queue.jobs() if run_name(job) == name]
        if not jobs:
            raise Conflict(
                f"The cluster has no job of the run {name}, so there is none to stop. {_STOP_IT_THERE}"
            )
        if jobs[-1].exit_status is not None and has_driver(folder):
            raise Conflict(
                f"The job {jobs[-1].id} has ended, and another process has the run {name}. {_STOP_IT_THERE}"
            )
        return jobs[-1]

    def stored_config(self, name: str) -> dict[str, Any]:
        """What a resume starts from."""
        run = self.store.run(name)
        if "/" in name and run.folder.parent.has(SWEEP):
            raise Conflict(f"{name} is a sweep's trial. `raywake tune` resumes those that it has not pruned.")
        if "/" in name:
            raise Conflict(
                f"The service trains only runs at the top of its store, and {name} is in a folder. "
                "Resume it with the command that started it."
            )
        return run.record.config

    def _check_resume(self, name: str) -> None:
        self.admission.check_resume(name, self.stored_config(name))
        self.queue.jobs()  # raises if there is no cluster


def _tried(check: Callable[[], object]) -> Action:
    try:
        check()
    except RaywakeError as error:
        return Action(possible=False, reason=redact(str(error)))
    return Action(possible=True)
