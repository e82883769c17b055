"""Submits jobs to a Ray cluster or to `raywake serve`, and follows and stops them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raywake.config.schema import Config
from raywake.errors import InputError, RaywakeError, suggest
from raywake_service.config.compose import ConfigSource, load_config, override
from raywake_service.jobs.api import IsService, NotFound, Unreachable
from raywake_service.jobs.info import NAME, JobInfo
from raywake_service.jobs.ray_jobs import RayJobs
from raywake_service.jobs.service_jobs import ServiceJobs

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 60  # for which following a job outlasts a lost connection


class Client:
    """A cluster's Jobs API, or a service. Methods raise `raywake.InputError` or `raywake.RaywakeError`.

    Args:
        address: its URL. By default RAY_API_SERVER_ADDRESS, RAY_ADDRESS or http://127.0.0.1:8265.
        token: by default, for a cluster, from RAY_AUTH_TOKEN, the file RAY_AUTH_TOKEN_PATH or
            ~/.ray/auth_token; for a service, from RAYWAKE_TOKEN.
    """

    def __init__(self, address: str | None = None, *, token: str | None = None) -> None:
        self._backend: RayJobs | ServiceJobs
        try:
            self._backend = RayJobs(address, token)
        except IsService as found:
            self._backend = ServiceJobs(found.url, token)
        self.address: str = self._backend.address

    def submit(
        self,
        config: ConfigSource | Config,
        overrides: Sequence[str] = (),
        *,
        pip: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> JobInfo:
        """Start a job, and return at once. A cluster gets the code in the current directory too.

        Args:
            config: a YAML file, the name of a ready config, or the keys themselves.
            overrides: `key=value` strings.
            pip: requirements, or requirements files, to install for the job.
            env: environment variables for all its processes.
            secrets: the same, but kept out of Ray's records and logs.
            name: the job's id, in place of a generated one.
        """
        keys = override(config, overrides) if isinstance(config, Config) else load_config(config, overrides)
        if isinstance(self._backend, RayJobs):
            from raywake_service.jobs.submission import Submission  # late: it imports torch

            return self._backend.start(Submission.of(keys, pip, env or {}, secrets or {}), name)
        if pip or env or secrets:
            fix = "Its operator chooses those. Leave out --pip, --env and --secret."
            raise InputError(f"The service at {self.address} takes no packages or variables. {fix}")
        return self._backend.start(keys, name)

    def jobs(self) -> list[JobInfo]:
        """Those that Raywake has submitted, oldest first."""
        return self._backend.jobs()

    def job(self, job: str) -> JobInfo:
        with suppress(NotFound):
            if NAME.fullmatch(job):
                return self._backend.job(job)
        recent = [item.id for item in self.jobs()[-10:]]
        raise InputError(f"The cluster at {self.address} has no job {job}. {suggest(job, recent)}")

    def logs(self, job: str) -> str:
        """What the job has printed so far."""
        return self._backend.logs(self.job(job).id)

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
        self._backend.stop(self.job(job).id)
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


def submit_sweep(
    client: Client,
    config: Config,
    plan: Mapping[str, Any],
    pip: Sequence[str],
    env: Mapping[str, str],
    secrets: Mapping[str, str],
) -> JobInfo:
    """`config` is that of one trial, with the sweep's folder as its `run.dir`."""
    from raywake_service.jobs.submission import Submission  # late: it imports torch

    if not isinstance(client._backend, RayJobs):
        raise InputError(
            f"--address: the service at {client.address} takes no sweeps. Give a cluster's dashboard."
        )
    if config.workers.in_process:  # for a trial, that is in its actor on the cluster
        config = override(config, ["workers.count=auto"])
    return client._backend.start(replace(Submission.of(config, pip, env, secrets), sweep=plan), None)
