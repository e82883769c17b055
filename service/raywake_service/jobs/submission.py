"""What the user asks to run on a cluster: checked here, then made into arguments for Ray's `submit_job`."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.files import read_text
from raywake.job import Job, MissingPackage
from raywake.storage.path import StoragePath
from raywake.tracebacks import task_errors
from raywake.training import preflight
from raywake_service.cluster import job_payload
from raywake_service.config.redaction import LISTED, is_secret_variable, redact, register_secret
from raywake_service.jobs import bundle, probe
from raywake_service.jobs.cluster_env import ClusterEnv
from raywake_service.trackers.sinks import check_classes

STOP_SECONDS = 900  # between Ray's SIGTERM and its SIGKILL, for the last checkpoint; by default there are 3
INSTALL_SECONDS = 1800


@dataclass(frozen=True)
class Submission:
    config: Config | None
    pip: list[str]
    variables: dict[str, str]
    secrets: dict[str, str]
    files: bundle.Files
    sweep: Mapping[str, Any] | None = None  # a sweep's plan, which the job gets in place of the config

    @classmethod
    def of(
        cls, config: Config | None, pip: Sequence[str], env: Mapping[str, str], secrets: Mapping[str, str]
    ) -> "Submission":
        """Raises for all that can be told without the cluster."""
        hidden = {
            name: value for name, value in env.items() if is_secret_variable(name) or redact(value) != value
        }
        hidden |= secrets
        register_secret(list(hidden.values()))
        for name in (*env, *secrets):
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise InputError(f"{name!r} is not the name of an environment variable.")
        packages = [
            requirement
            for item in ([pip] if isinstance(pip, str) else pip)
            for requirement in _packages(item)
        ]
        if config is not None:
            _check(config, may_lack_packages=bool(packages))
        plain = {name: value for name, value in env.items() if name not in hidden}
        files = bundle.users_files(Path.cwd(), config) if config else {}
        return cls(config, packages, plain, hidden, files)

    def arguments(
        self, command: str, cluster_env: ClusterEnv, upload: Callable[[bundle.Files], str]
    ) -> dict[str, Any]:
        keys = self.sweep or (self.config.model_dump(mode="json") if self.config else None)
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **self.variables}
        variables |= {LISTED: ",".join(self.secrets)} if self.secrets else {}
        own = (
            [] if cluster_env.has_this_raywake else [bundle.own_files(cluster_env.machine == probe.machine())]
        )
        users = self.files | {job_payload.NAME: job_payload.encode(keys, self.secrets)}
        environment: dict[str, Any] = {
            # Not as `working_dir`, which nodes on one machine would delete from under each other.
            "py_modules": [upload(files) for files in (*own, users)],
            "worker_process_setup_hook": job_payload.HOOK,
            "env_vars": variables,
        }
        if packages := cluster_env.for_pip(self.pip):
            environment |= {"pip": packages, "config": {"setup_timeout_seconds": INSTALL_SECONDS}}
        # With packages, Ray makes a new environment and puts its Python on the PATH.
        python = "python" if packages else shlex.quote(cluster_env.executable)
        return {
            "entrypoint": f"exec {python} -P -m raywake_service.cli.job_entry {command}",
            "runtime_env": environment,
        }


def _check(config: Config, may_lack_packages: bool) -> None:
    config.workers.refuse_in_process()
    if "://" not in config.run.dir and not os.path.isabs(config.run.dir):
        raise InputError(
            f"run.dir: on a cluster, {config.run.dir} would be inside a temporary copy of this directory. "
            "Give storage that the nodes share, as in run.dir=s3://BUCKET/RUN or an absolute path."
        )
    # The run's storage is not opened: only the cluster need be able to reach it.
    job = Job(config, PathContext(os.getcwd(), elsewhere=True), StoragePath.at(os.getcwd()))
    with task_errors("while starting"):
        try:
            preflight.check_job(job)
            check_classes(config.log.sinks, job.paths.directory)
        except MissingPackage as error:
            if not may_lack_packages:  # otherwise the cluster checks, once it has installed them
                raise InputError(f"{error}\nIf only the cluster is to have it, name it with --pip.") from None


def _packages(item: str) -> list[str]:
    """A requirement, or the lines of a requirements file."""
    is_file = item.endswith(".txt")
    lines = read_text(item, errors="replace").splitlines() if is_file else [item]
    found = []
    for number, line in enumerate(lines, 1):
        where = f"--pip: {item}, line {number}" if is_file else "--pip"
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if not line:
            continue
        if redact(line) != line:
            fix = "Put it in the nodes' own pip configuration."
            raise InputError(f"{where}: {redact(line)} comes with a secret, which Ray would log. {fix}")
        try:
            if not line.startswith(("--index-url", "--extra-index-url", "--find-links", "--no-index")):
                Requirement(line)
        except InvalidRequirement:
            raise InputError(
                f"{where}: {line} is not a requirement such as einops or 'einops>=0.8'."
            ) from None
        found.append(line)
    return found
