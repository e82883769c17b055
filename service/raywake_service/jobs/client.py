"""Submits jobs to a Ray cluster, and follows and stops them."""

import json
import re
import secrets as random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from raywake.errors import InputError, RaywakeError, suggest
from raywake_service.concealment import conceal
from raywake_service.config import Source, load_config
from raywake_service.findings import Finding
from raywake_service.jobs import probe
from raywake_service.jobs.api import JobsApi, NotFound, Unreachable
from raywake_service.jobs.installed import Installed, check_ray

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 60  # for which following a job outlasts a lost connection
PROBE_SECONDS = 120
_RUN = "raywake.run"  # in a job's metadata
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_RAYS_LINES = re.compile(r"(?m)^(Running entrypoint for job .*|.*\tINFO job_manager\.py:.*)\n")

Status = Literal["pending", "running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class JobInfo:
    """A job as it stood when this was fetched.

    Attributes:
        run: its `run.dir`, which `Run` opens.
        exit_status: None until it has ended; then as for `raywake train`, and 143 if it was stopped.
        message: why it failed, if its log does not say.
    """

    id: str
    status: Status
    run: str | None
    started: datetime | None
    ended: datetime | None
    exit_status: int | None
    message: str | None


def _info(details: Any) -> JobInfo:
    status: Any = details.status.value.lower().replace("succeeded", "finished")
    code, message = details.driver_exit_code, None
    if status == "failed" and code not in (1, 2, 143):
        lines = (details.message or "").partition(", last available logs")[0].strip().splitlines() or [""]
        from_pip = [line.strip() for line in lines if line.lstrip().startswith("ERROR: ")]
        message = conceal(f"pip failed on the cluster: {from_pip[-1][7:]}" if from_pip else lines[-1])
    started, ended = (
        datetime.fromtimestamp(ms / 1000, UTC) if ms else None
        for ms in (details.start_time, details.end_time)
    )
    exit_status = {"finished": 0, "stopped": 143, "failed": code if message is None else 1}.get(status)
    run = (details.metadata or {}).get(_RUN)
    return JobInfo(details.submission_id, status, run, started, ended, exit_status, message)


class Client:
    """A cluster's Jobs API. Methods raise `raywake.InputError` or `raywake.RaywakeError`.

    Args:
        address: the dashboard's URL. By default RAY_API_SERVER_ADDRESS, RAY_ADDRESS or http://127.0.0.1:8265.
        token: by default from RAY_AUTH_TOKEN, the file RAY_AUTH_TOKEN_PATH, or ~/.ray/auth_token.
    """

    def __init__(self, address: str | None = None, *, token: str | None = None) -> None:
        self._api = JobsApi(address, token)
        self.address: str = self._api.address

    def submit(
        self,
        config: Source,
        overrides: Sequence[str] = (),
        *,
        pip: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> JobInfo:
        """Start a job with the code in the current directory, and return at once.

        Args:
            config: a YAML file, the name of a ready config, or the keys themselves.
            overrides: `key=value` strings.
            pip: requirements, or requirements files, to install for the job.
            env: environment variables for all its processes.
            secrets: the same, but kept out of Ray's records and logs.
            name: the job's id, in place of a generated one.
        """
        from raywake_service.jobs.submission import Submission  # late: it imports torch

        keys = load_config(config, overrides)
        return self._start(Submission.of(keys, pip, env or {}, secrets or {}), name)

    def jobs(self) -> list[JobInfo]:
        """Those that Raywake has submitted, oldest first."""
        ours = [
            item for item in self._api.list_jobs() if item.submission_id and _RUN in (item.metadata or {})
        ]
        return [_info(item) for item in sorted(ours, key=lambda item: item.start_time or 0)]

    def job(self, job: str) -> JobInfo:
        with suppress(NotFound):
            if _NAME.fullmatch(job):
                return _info(self._api.get_job_info(job))
        recent = [item.id for item in self.jobs()[-10:]]
        raise InputError(f"The cluster at {self.address} has no job {job}. {suggest(job, recent)}")

    def logs(self, job: str) -> str:
        """What the job has printed so far."""
        return conceal(_RAYS_LINES.sub("", self._api.get_job_logs(self.job(job).id)))

    def follow(self, job: str) -> Iterator[str]:
        """The job's log from its start, in pieces, until the job ends."""
        given = 0
        for info in self._watch(job):
            with suppress(Unreachable, NotFound):  # the next round tries again
                text = self.logs(job) if info.status != "pending" else ""
                if info.exit_status is None:
                    text = text[: text.rfind("\n") + 1]  # half a line may hold half a secret
                if text[given:]:
                    yield text[given:]
                given = len(text)
                time.sleep(given / 2**20)  # Ray sends the whole log each time

    def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """Until the job ends. Raises `TimeoutError` after `timeout` seconds."""
        began = time.monotonic()
        for info in self._watch(job):
            if info.exit_status is None and timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{job} is still {info.status} after {timeout:g} s.")
        return info

    def stop(self, job: str) -> JobInfo:
        """Stop the job after its current step, and wait for its checkpoint. Submitting it again resumes."""
        self._api.stop_job(self.job(job).id)
        return self.wait(job)

    def _watch(self, job: str) -> Iterator[JobInfo]:
        heard = time.monotonic()
        while True:
            try:
                info = self.job(job)
            except Unreachable:
                if time.monotonic() - heard > OUTAGE_SECONDS:
                    fix = f"The job may still be running: `raywake logs {job} --follow` goes on from here."
                    raise RaywakeError(f"The connection to {self.address} is lost. {fix}") from None
            else:
                yield info
                if info.exit_status is not None:
                    return
                heard = time.monotonic()
            time.sleep(POLL_SECONDS)

    def _start(self, submission: Any, name: str | None) -> JobInfo:
        run = conceal(submission.config.run.dir)
        stem = re.sub(r"[^A-Za-z0-9]+", "-", run.partition("?")[0].rstrip("/").rpartition("/")[2])[:40].strip(
            "-"
        )
        name = f"{stem or 'job'}-{random.token_hex(3)}" if name is None else name
        if not _NAME.fullmatch(name):
            raise InputError(
                f"--name: {name!r} cannot name a job. Use up to 100 of A-Z, a-z, 0-9, _, . and -."
            )
        with suppress(NotFound):
            self._api.get_job_info(name)
            raise InputError(f"--name: the cluster has a job {name} already. Choose another name.")
        there = self._installed()
        if not there.has_this_raywake:
            print(
                f"Sending Raywake, since the cluster has {'another' if there.digest else 'none'}.",
                file=sys.stderr,
            )
        if packages := [*there.lacking(), *submission.pip]:
            print(f"The cluster will install: {', '.join(packages)}", file=sys.stderr)
        arguments = submission.arguments("train", there, self._api.upload)
        return self.job(self._api.submit_job(submission_id=name, metadata={_RUN: run}, **arguments))

    def _installed(self) -> Installed:
        check_ray(self._api.ray_version)
        environment = {"working_dir": self._api.upload({"probe.py": Path(probe.__file__)})}
        arguments = {"entrypoint": "python3 probe.py || python probe.py", "runtime_env": environment}
        there = Installed(**self._report(arguments, PROBE_SECONDS))
        there.check_python()
        return there

    def _examine(self, submission: Any) -> Iterator[Finding]:
        """For `raywake doctor`."""
        there = self._installed()
        what = "is the same as here" if there.has_this_raywake else "will be sent with each job"
        lacking = f", and pip will install {', '.join(there.lacking())}" * bool(there.lacking())
        yield Finding("raywake", True, f"{what}{lacking}")
        arguments = submission.arguments("doctor", there, self._api.upload)
        yield from (Finding(*item) for item in self._report(arguments, None))

    def _report(self, arguments: Mapping[str, Any], timeout: float | None) -> Any:
        """Run a short job of our own for the JSON that it prints, and leave no trace of it."""
        job = self._api.submit_job(submission_id=f"raywake-check-{random.token_hex(6)}", **arguments)
        try:
            info, lines = self.wait(job, timeout), self._api.get_job_logs(job).splitlines()
        except TimeoutError:
            raise RaywakeError(
                f"The cluster at {self.address} starts no job. See `ray status` there."
            ) from None
        finally:
            with suppress(RaywakeError):
                self._api.stop_job(job)
                self._api.delete_job(job)
        for line in lines:
            if line.startswith(probe.PREFIX):
                return json.loads(line.removeprefix(probe.PREFIX))
        raise RaywakeError(f"A check on the cluster failed: {info.message or ''.join(lines[-1:])}")
