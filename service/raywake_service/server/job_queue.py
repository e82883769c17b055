"""The cluster's jobs whose runs are in the store."""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from raywake.config.schema import Config
from raywake.errors import InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.uri import without_options
from raywake_service.jobs.api import NotFound, RequestRefused, Unreachable
from raywake_service.jobs.info import NAME, JobInfo
from raywake_service.jobs.ray_jobs import RayJobs
from raywake_service.jobs.submission import Submission
from raywake_service.server.errors import Conflict, Unavailable, Unknown

FRESH_SECONDS = 1.0  # how long `known` reuses a list of jobs
REFRESH_WAIT_SECONDS = 0.25  # how long it waits for a new one
_KEY, _REQUEST = "raywake.key", "raywake.request"  # in a job's metadata


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def run_name(job: JobInfo) -> str:
    return _name_in(job.run or "")


def _name_in(location: str) -> str:
    return without_options(location).rpartition("/")[2]


@dataclass
class JobQueue:
    address: str | None
    store: StoragePath
    template: Submission  # the operator's code and variables
    _known: list[JobInfo] = field(default_factory=list)
    _asked: float = -FRESH_SECONDS
    _refresh: Future[object] | None = None
    _pool: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _listing: threading.Lock = field(default_factory=threading.Lock)
    _submitting: threading.Lock = field(default_factory=threading.Lock)

    def jobs(self) -> list[JobInfo]:
        """The jobs as the cluster lists them now, oldest first."""
        return [job for job, _ in self._list()]

    def known(self) -> list[JobInfo]:
        """The jobs as last listed, so that a slow or absent cluster does not hold up looking at runs."""
        if time.monotonic() - self._asked > FRESH_SECONDS and (not self._refresh or self._refresh.done()):
            self._asked = time.monotonic()
            self._refresh = self._pool.submit(self.jobs)
        if self._refresh:
            wait([self._refresh], self._asked + REFRESH_WAIT_SECONDS - time.monotonic())
        return self._known

    def job(self, name: str) -> JobInfo:
        with self._cluster() as cluster, suppress(NotFound):
            if NAME.fullmatch(name):
                job = cluster.job(name)
                if self._is_ours(job):
                    return job
        raise Unknown(f"There is no job {name!r:.120}.")

    def logs(self, name: str) -> str:
        with self._cluster() as cluster:
            job = self.job(name)
            return "" if job.status == "pending" else cluster.logs(job.id)

    def stop(self, name: str) -> JobInfo:
        with self._cluster() as cluster:
            cluster.stop(self.job(name).id)
        return self.job(name)

    def submit(
        self, checked: Callable[[], Config], name: str | None, key: str | None, request: object
    ) -> tuple[JobInfo, bool]:
        """Start a job, unless the idempotency key has been seen. Returns the job, and whether it is new.

        An unnamed job's id comes from the key, so that two services cannot both start it.
        """
        marks = {} if key is None else {_KEY: digest([str(self.store), key]), _REQUEST: digest(request)}
        if earlier := self._repeated(marks):
            return earlier, False
        config = checked()
        with self._submitting:
            if earlier := self._repeated(marks):
                return earlier, False
            for job in self.jobs():
                if job.id == name:
                    raise Conflict(f"There is a job {name} already. Choose another name.")
                if run_name(job) == _name_in(config.run.dir) and job.exit_status is None:
                    raise Conflict(
                        f"The job {job.id} is training {job.run}. Stop it, or choose another run.dir."
                    )
            if not name:
                name = f"job-{marks[_KEY][:12]}" if marks else None
            try:
                with self._cluster() as cluster:
                    job = cluster.start(replace(self.template, config=config), name, **marks)
            except RaywakeError:
                if earlier := self._repeated(marks):
                    return earlier, False
                raise
        self._list()
        return job, True

    def _repeated(self, marks: dict[str, str]) -> JobInfo | None:
        """The job that an earlier request with this idempotency key started, if any."""
        if not marks:
            return None
        for job, metadata in self._list():
            if metadata.get(_KEY) == marks[_KEY]:
                if metadata.get(_REQUEST) != marks[_REQUEST]:
                    raise InputError(
                        f"That Idempotency-Key came with another request, for {job.id}. Make a new key."
                    )
                return job
        return None

    def _list(self) -> list[tuple[JobInfo, dict[str, str]]]:
        with self._listing:
            found = []
            try:
                with self._cluster() as cluster:
                    found = [item for item in cluster.with_metadata() if self._is_ours(item[0])]
            finally:
                self._known = [job for job, _ in found]
            return found

    def _is_ours(self, job: JobInfo) -> bool:
        return without_options(job.run or "").rpartition("/")[0] == without_options(self.store.address)

    @contextmanager
    def _cluster(self) -> Iterator[RayJobs]:
        try:
            yield RayJobs(self.address, None)
        except (Unreachable, RequestRefused) as error:
            raise Unavailable(f"The service cannot use its cluster. For its operator: {error}") from None
