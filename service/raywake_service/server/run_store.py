"""The runs in the operator's store, with what the cluster knows of their jobs."""

import re
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, Field

from raywake.errors import InputError, RaywakeError
from raywake.storage.path import REQUESTS_AT_ONCE, StoragePath
from raywake.storage.run_layout import RECORD
from raywake_service.jobs.info import JobInfo
from raywake_service.pages import views
from raywake_service.pages.ordering import Sort, names_in_order
from raywake_service.pages.views import Details, Log, Summary
from raywake_service.runs.run import StoredRun
from raywake_service.runs.sweep_record import SWEEP
from raywake_service.server.errors import Conflict, Unknown
from raywake_service.server.job_queue import JobQueue, run_name
from raywake_service.server.rolling_cache import RollingCache
from raywake_service.server.run_index import RunIndex

View = TypeVar("View", bound=Summary)
_ONE_FOLDER = re.compile(r"[^./\0][^/\0]*")
_FOLDER_BYTES, _PATH_BYTES = 255, 768  # what disks and object stores take, with room for the rest of a path


class Page(BaseModel):
    runs: list[Summary]
    total: int = Field(description="How many runs have a name that matches.")
    next: str | None = Field(description="The `after` that gives the next page.")
    complete: bool = Field(default=True, description="If false, the store is not all read yet: ask again.")


class ListQuery(BaseModel):
    after: str = Field("", description="The list starts after this name.")
    contains: str = ""
    limit: int = Field(50, ge=1, le=200)
    offset: int = Field(0, ge=0, description="How many runs to pass over.")
    sort: Sort = Field("name", description="A minus reverses the order. `best` starts with the best score.")
    nested: bool = Field(False, description="Also list the runs in folders, as FOLDER/NAME.")


class RunStore:
    def __init__(self, root: StoragePath, queue: JobQueue) -> None:
        self.root, self.queue = root, queue
        self._threads = 1 if root.is_local else REQUESTS_AT_ONCE
        self._latest_jobs: dict[str, JobInfo] = {}
        self._index = RunIndex(root, self._threads)
        self._for_sorting = RollingCache(self._summary, self._threads)

    def page(self, query: ListQuery) -> Page:
        """The runs on the page are read now. Which ones those are may follow from an earlier look."""
        stored, complete = self._index.at_any_depth() if query.nested else (self._index.at_the_top(), True)
        unstarted = (name for name in self._jobs().keys() - stored if not (self.root / name).has(SWEEP))
        every_name = {*stored, *unstarted}
        names = sorted(name for name in every_name if query.contains.lower() in name.lower())
        total = len(names)
        if query.sort == "-name":
            names.reverse()
        elif query.sort != "name":
            self._for_sorting.keep_only(every_name)
            read = self._for_sorting.get(names)
            unread = [name for name in names if name not in read]
            names = names_in_order(filter(None, read.values()), query.sort) + unread
            complete = complete and not unread
        rest = names[_start(names, query) + query.offset :]
        with ThreadPoolExecutor(self._threads) as pool:
            runs = list(filter(None, pool.map(self._summary, rest[: query.limit])))
        following = rest[query.limit - 1] if len(rest) > query.limit else None
        return Page(runs=runs, total=total, next=following, complete=complete)

    def summary(self, name: str) -> Summary:
        return self._existing(name, Summary, Summary.of)

    def details(self, name: str) -> Details:
        return self._existing(name, Details, views.details)

    def folder(self, name: str) -> StoragePath:
        """Of a run that is there, or that a job is about to make. The name is its path from the store."""
        if _is_path_inside(name) and ((self.root / name).has(RECORD) or name in self._jobs()):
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
        self._latest_jobs = {run_name(job): job for job in self.queue.known()}
        return self._latest_jobs

    def _summary(self, name: str) -> Summary | None:
        return self._view(name, self._latest_jobs.get(name), Summary, Summary.of)

    def _existing(self, name: str, kind: type[View], of: Callable[[str, StoredRun], View]) -> View:
        folder = self.folder(name)
        if found := self._view(name, self._jobs().get(name), kind, of):
            return found
        if folder.has(SWEEP):
            raise Unknown(f"{name} is a sweep. Its trials are in the list of runs, as {name}/trial-NNN.")
        raise _no_run(name)

    def _view(
        self, name: str, job: JobInfo | None, kind: type[View], of: Callable[[str, StoredRun], View]
    ) -> View | None:
        folder = self.root / name
        if not (record := (folder / RECORD).info()).is_file:
            if job is None or folder.has(SWEEP):
                return None
            status = "pending" if job.exit_status is None else job.status
            return kind(name=name, path=folder.address, status=status, error=job.message, job=job)
        try:
            view = of(name, StoredRun(folder))
        except (InputError, ValueError, OSError) as error:
            return kind(name=name, path=folder.address, status="unreadable", error=str(error), job=job)
        view.job = job
        if job is None:
            return view
        is_earlier = job.started is None or record.mtime < job.started  # the job has not written the record
        if job.exit_status is None and view.status != "running":  # its driver is starting, or ending
            view.status, view.error = "pending" if is_earlier else "running", None
        elif job.status == "failed" and is_earlier:
            view.warnings.append(f"Its latest job, {job.id}, has failed. {job.message or 'See its log.'}")
        return view


def _start(names: list[str], query: ListQuery) -> int:
    """The place in the list that follows `query.after`."""
    if query.sort == "name":
        return bisect_right(names, query.after)
    if query.after and query.after not in names:
        raise Unknown(f"The list no longer has {query.after!r:.120}. Start again, or use `offset`.")
    return names.index(query.after) + 1 if query.after else 0


def _is_path_inside(name: str) -> bool:
    def size(text: str) -> int:
        return len(text.encode(errors="replace"))

    return size(name) <= _PATH_BYTES and all(
        _ONE_FOLDER.fullmatch(part) and size(part) <= _FOLDER_BYTES for part in name.split("/")
    )


def _no_run(name: str) -> Unknown:
    return Unknown(f"There is no run {name!r:.120}.")
