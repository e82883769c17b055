"""The runs in the operator's store, with what the cluster knows of their jobs."""

import re
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pyarrow import fs
from pydantic import BaseModel, Field

from raywake.errors import InputError, RaywakeError
from raywake.storage.path import REQUESTS_AT_ONCE, StoragePath
from raywake.storage.run_layout import RECORD
from raywake_service.jobs.info import JobInfo
from raywake_service.pages import views
from raywake_service.pages.views import Details, Log, Summary
from raywake_service.runs.run import StoredRun
from raywake_service.server.errors import Conflict, Unknown
from raywake_service.server.job_queue import JobQueue, run_name

View = TypeVar("View", bound=Summary)
_ONE_FOLDER = re.compile(r"[^./\0][^/\0]*")


class Page(BaseModel):
    runs: list[Summary]
    total: int = Field(description="How many folders of the store have a name that matches.")
    next: str | None = Field(description="The `after` that gives the next page.")


@dataclass
class RunStore:
    root: StoragePath
    queue: JobQueue

    def page(self, after: str, contains: str, limit: int) -> Page:
        """By name, which takes one listing of the store however many runs it has."""
        jobs = self._jobs()
        folders = {name for name, info in self.root.entries().items() if info.type == fs.FileType.Directory}
        names = sorted(
            name for name in {*folders, *jobs} if contains.lower() in name.lower() and name[0] != "."
        )
        rest = names[bisect_right(names, after) :]

        def summary(name: str) -> Summary | None:
            return self._view(name, jobs.get(name), Summary, Summary.of)

        with ThreadPoolExecutor(1 if self.root.is_local else REQUESTS_AT_ONCE) as pool:
            runs = list(filter(None, pool.map(summary, rest[:limit])))
        return Page(runs=runs, total=len(names), next=rest[limit - 1] if len(rest) > limit else None)

    def details(self, name: str) -> Details:
        self.folder(name)
        if found := self._view(name, self._jobs().get(name), Details, views.details):
            return found
        raise _no_run(name)

    def folder(self, name: str) -> StoragePath:
        """Of a run that is there, or that a job is about to make."""
        is_name = _ONE_FOLDER.fullmatch(name) and len(name.encode(errors="replace")) < 256
        if is_name and ((self.root / name).has(RECORD) or name in self._jobs()):
            return self.root / name
        raise _no_run(name)

    def run(self, name: str) -> StoredRun:
        if not (folder := self.folder(name)).has(RECORD):
            raise Conflict(f"The run {name} never started, so its config is not stored. Submit it again.")
        return StoredRun(folder)

    def logs(self, name: str) -> list[Log]:
        logs = views.stored_logs(self.folder(name))
        with suppress(RaywakeError):  # the stored ones need no cluster
            if job := self._jobs().get(name):
                logs.insert(0, views.end_of_log(f"job {job.id}", self.queue.logs(job.id)))
        return logs

    def _jobs(self) -> dict[str, JobInfo]:
        """The latest of each run."""
        return {run_name(job): job for job in self.queue.known()}

    def _view(
        self, name: str, job: JobInfo | None, kind: type[View], of: Callable[[str, StoredRun], View]
    ) -> View | None:
        folder = self.root / name
        if not (record := (folder / RECORD).info()).is_file:
            if job is None:
                return None
            status = "pending" if job.exit_status is None else job.status
            return kind(name=name, path=folder.address, status=status, error=job.message, job=job)
        try:
            view = of(name, StoredRun(folder))
        except (InputError, ValueError, OSError) as error:
            return kind(name=name, path=folder.address, status="unreadable", error=str(error), job=job)
        view.job = job
        if job and job.exit_status is None and view.status != "running":  # its driver is starting, or ending
            is_earlier = job.started is None or record.mtime < job.started
            view.status, view.error = "pending" if is_earlier else "running", None
        return view


def _no_run(name: str) -> Unknown:
    return Unknown(f"There is no run {name!r:.120}.")
