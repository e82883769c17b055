"""Raywake's jobs on a cluster's own Jobs API."""

import json
import math
import re
import secrets as random
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raywake.errors import InputError, RaywakeError
from raywake_service.config.redaction import redact
from raywake_service.doctor.result import CheckResult
from raywake_service.jobs import probe
from raywake_service.jobs.api import JobsApi, NotFound
from raywake_service.jobs.cluster_env import ClusterEnv, check_ray
from raywake_service.jobs.info import NAME, JobInfo
from raywake_service.ray_internals.versions import untested_warning

if TYPE_CHECKING:
    from raywake_service.jobs.submission import Submission

POLL_SECONDS = 0.25
PROBE_SECONDS = 120
_RUN = "raywake.run"  # in a job's metadata
_RAYS_LINES = re.compile(r"(?m)^(Running entrypoint for job .*|.*\tINFO job_manager\.py:.*)\n")


def _info(details: Any) -> JobInfo:
    status: Any = details.status.value.lower().replace("succeeded", "finished")
    code, message = details.driver_exit_code, None
    if status == "failed" and code not in (1, 2, 143):
        lines = (details.message or "").partition(", last available logs")[0].strip().splitlines() or [""]
        from_pip = [line.strip() for line in lines if line.lstrip().startswith("ERROR: ")]
        message = redact(f"pip failed on the cluster: {from_pip[-1][7:]}" if from_pip else lines[-1])
    started, ended = (
        datetime.fromtimestamp(ms / 1000, UTC) if ms else None
        for ms in (details.start_time, details.end_time)
    )
    exit_status = {"finished": 0, "stopped": 143, "failed": code if message is None else 1}.get(status)
    run = (details.metadata or {}).get(_RUN)
    return JobInfo(details.submission_id, status, run, started, ended, exit_status, message)


class RayJobs:
    def __init__(self, address: str | None, token: str | None) -> None:
        self._api = JobsApi(address, token)
        self.address: str = self._api.address

    def jobs(self) -> list[JobInfo]:
        return [info for info, _ in self.with_metadata()]

    def with_metadata(self) -> list[tuple[JobInfo, dict[str, str]]]:
        ours = [
            item for item in self._api.list_jobs() if item.submission_id and _RUN in (item.metadata or {})
        ]
        return [(_info(item), item.metadata) for item in sorted(ours, key=lambda item: item.start_time or 0)]

    def job(self, job: str) -> JobInfo:
        return _info(self._api.get_job_info(job))

    def logs(self, job: str) -> str:
        return redact(_RAYS_LINES.sub("", self._api.get_job_logs(job)))

    def stop(self, job: str) -> None:
        self._api.stop_job(job)

    def start(self, submission: "Submission", name: str | None, **metadata: str) -> JobInfo:
        assert submission.config is not None
        run = redact(submission.config.run.dir)
        stem = re.sub(r"[^A-Za-z0-9]+", "-", run.partition("?")[0].rstrip("/").rpartition("/")[2])[:40].strip(
            "-"
        )
        name = f"{stem or 'job'}-{random.token_hex(3)}" if name is None else name
        if not NAME.fullmatch(name):
            raise InputError(
                f"--name: {name!r} cannot name a job. Use up to 100 of A-Z, a-z, 0-9, _, . and -."
            )
        with suppress(NotFound):
            self._api.get_job_info(name)
            raise InputError(f"--name: the cluster has a job {name} already. Choose another name.")
        cluster_env = self._installed(submission)
        if not cluster_env.has_this_raywake:
            print(
                f"Sending Raywake, since the cluster has {'another' if cluster_env.digest else 'none'}.",
                file=sys.stderr,
            )
        if packages := [*cluster_env.lacking(), *submission.pip]:
            print(f"The cluster will install: {', '.join(packages)}", file=sys.stderr)
        arguments = submission.arguments(
            "tune" if submission.sweep else "train", cluster_env, self._api.upload
        )
        return self.job(
            self._api.submit_job(submission_id=name, metadata=metadata | {_RUN: run}, **arguments)
        )

    def _installed(self, submission: "Submission") -> ClusterEnv:
        check_ray(self._api.ray_version)
        if warning := untested_warning(self._api.ray_version):
            print(f"Warning: {warning}", file=sys.stderr)
        environment = {"working_dir": self._api.upload({"probe.py": Path(probe.__file__)})}
        arguments = {"entrypoint": "python3 probe.py || python probe.py", "runtime_env": environment}
        cluster_env = ClusterEnv(**self._report(arguments, PROBE_SECONDS))
        cluster_env.check_python()
        cluster_env.check_torch(submission.pip)
        return cluster_env

    def examine(self, submission: "Submission") -> Iterator[CheckResult]:
        """For `raywake doctor`."""
        cluster_env = self._installed(submission)
        what = "is the same as here" if cluster_env.has_this_raywake else "will be sent with each job"
        lacking = (
            f", and pip will install {', '.join(cluster_env.lacking())}" if cluster_env.lacking() else ""
        )
        yield CheckResult("raywake", True, f"{what}{lacking}")
        print("Checking the nodes, which first install any packages that they lack.", file=sys.stderr)
        arguments = submission.arguments("doctor", cluster_env, self._api.upload)
        yield from (CheckResult(*item) for item in self._report(arguments, math.inf))

    def _report(self, arguments: Mapping[str, Any], timeout: float) -> Any:
        """Run a short job of our own for the JSON that it prints, and leave no trace of it."""
        job = self._api.submit_job(submission_id=f"raywake-check-{random.token_hex(6)}", **arguments)
        give_up = time.monotonic() + timeout
        try:
            while (info := self.job(job)).exit_status is None:
                if time.monotonic() > give_up:
                    raise RaywakeError(
                        f"The cluster at {self.address} starts no job. See `ray status` there."
                    )
                time.sleep(POLL_SECONDS)
            lines = self._api.get_job_logs(job).splitlines()
        finally:
            with suppress(RaywakeError):
                self._api.stop_job(job)
                self._api.delete_job(job)
        for line in lines:
            if line.startswith(probe.PREFIX):
                return json.loads(line.removeprefix(probe.PREFIX))
        raise RaywakeError(f"A check on the cluster failed: {info.message or ''.join(lines[-1:])}")
