"""The commands for clusters: `submit`, `jobs`, `logs`, `stop` and `doctor`. Each imports what it needs."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from raywake.errors import InputError, RaywakeError
from raywake_service.config.redaction import redact
from raywake_service.doctor.result import CheckResult

if TYPE_CHECKING:
    from raywake_service.jobs.client import Client

app = typer.Typer(rich_markup_mode=None)

_CONFIG = "A YAML file, or a ready config such as lm-tiny or digits."
Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A cluster's dashboard or a service; else RAY_API_SERVER_ADDRESS."),
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="An id from `submit` or `jobs`.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to change.")
]
Pip = Annotated[list[str] | None, typer.Option(metavar="PACKAGE", help="Install it, or a requirements.txt.")]
Env = Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Set a variable in the job.")]
Secret = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Pass a variable on, and never show it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _connect(address: str | None) -> "Client":
    from raywake_service.jobs.client import Client

    return Client(address)


def variables(option: str, items: Sequence[str] | None) -> dict[str, str]:
    found = {}
    for name, equals, value in (item.partition("=") for item in items or ()):
        if not equals and name not in os.environ:
            raise InputError(f"{option}: {name} is not set here. Export it first.")
        found[name] = value if equals else os.environ[name]
    return found


def _how_to_go_on(client: "Client", job: str) -> str:
    address = f"--address {shlex.quote(client.address)}"
    return f"Follow it: raywake logs {job} --follow {address}\nStop it:   raywake stop {job} {address}"


def _follow(client: "Client", job: str, stream: TextIO) -> None:
    """Exits with the job's status."""
    try:
        for text in client.follow(job):
            print(text, end="", file=stream, flush=True)
    except KeyboardInterrupt:
        print(f"\nThe job goes on.\n{_how_to_go_on(client, job)}", file=sys.stderr)
        raise
    if (info := client.job(job)).message is not None:
        raise RaywakeError(f"The job {job} has failed. {info.message}")
    raise typer.Exit(info.exit_status or 0)


@app.command()
def submit(
    config: Annotated[str, typer.Argument(help=_CONFIG)],
    overrides: Overrides = None,
    address: Address = None,
    pip: Pip = None,
    env: Env = None,
    secret: Secret = None,
    name: Annotated[str | None, typer.Option(metavar="JOB", help="The job's id.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is submitted.")] = False,
) -> None:
    """Train on a cluster, with the code in this directory. Prints the job's id, and follows its log."""
    from raywake_service.config.compose import load_config
    from raywake_service.jobs.api import Unreachable

    keys = load_config(config, overrides or [])
    plain, hidden = variables("--env", env), variables("--secret", secret)
    try:
        client = _connect(address)
    except Unreachable as error:
        from raywake_service.jobs.submission import Submission

        try:
            Submission.of(keys, pip or [], plain, hidden)  # it takes no cluster to find a fault in the job
        except InputError as fault:
            raise InputError(f"{fault}\n{error}") from None
        raise
    announce(client, client.submit(keys, pip=pip or [], env=plain, secrets=hidden, name=name).id, detach)


def announce(client: "Client", job: str, detach: bool) -> None:
    """Print the id of a job that has been submitted, and follow it unless `detach`."""
    print(job, flush=True)
    if detach:
        print(_how_to_go_on(client, job), file=sys.stderr)
    else:
        _follow(client, job, sys.stderr)


@app.command()
def jobs(address: Address = None, as_json: AsJson = False) -> None:
    """List the jobs that were submitted to a cluster, oldest first."""
    found = _connect(address).jobs()
    if as_json:
        print(json.dumps(list(map(asdict, found)), default=lambda time: time.isoformat()))
        return
    rows = [("JOB", "STATUS", "STARTED", "RUN")] + [
        (job.id, job.status, f"{job.started.astimezone():%F %T}" if job.started else "", job.run or "")
        for job in found
    ]
    width = max(len(row[0]) for row in rows)
    for job, status, started, run in rows:
        print(f"{job:{width}}  {status:8}  {started:19}  {run}")


@app.command()
def logs(
    job: JobId,
    address: Address = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Until it ends; exit with its status.")
    ] = False,
) -> None:
    """Print a job's log."""
    client = _connect(address)
    if follow:
        _follow(client, job, sys.stdout)
    print(client.logs(job), end="")
    if message := client.job(job).message:
        print(message)


@app.command()
def stop(job: JobId, address: Address = None) -> None:
    """Stop a job after its current step, with a checkpoint. Submitting it again resumes it."""
    client = _connect(address)
    if (info := client.job(job)).exit_status is not None:
        print(f"{job} had already ended: {info.status}.")
        return
    print("Waiting for the job to save.", file=sys.stderr)
    info = client.stop(job)
    print(f"{job}: {info.status}. Its run is {info.run}")


@app.command()
def doctor(
    config: Annotated[
        str | None, typer.Argument(help=f"{_CONFIG} Its storage and workers are checked too.")
    ] = None,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="Check this cluster, not this machine.")
    ] = None,
    pip: Pip = None,
    env: Env = None,
    secret: Secret = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Train a few steps here, and check that a resume is exact.")
    ] = False,
) -> None:
    """Check versions, storage and resources, and say which kernel a worker would use."""
    from raywake_service.config.compose import load_config

    keys = None if config is None else load_config(config, overrides or [])
    if rehearse and (keys is None or address is not None):
        raise InputError("--rehearse needs a config, and runs on this machine: leave --address out.")
    if address is None:
        from raywake_service.doctor.checks import on_this_machine

        results = on_this_machine(keys, rehearse)
    else:
        from raywake_service.jobs.submission import Submission

        given = variables("--env", env), variables("--secret", secret)
        results = _cluster_results(address, Submission.of(keys, pip or [], *given))
    all_ok = True
    for topic, ok, text in results:
        print(f"{'ok' if ok else 'FAILED':6}  {topic:9}  {redact(text)}", flush=True)
        all_ok &= ok
    raise typer.Exit(0 if all_ok else 1)


def _cluster_results(address: str, submission: Any) -> Iterator[CheckResult]:
    from raywake_service.jobs.ray_jobs import RayJobs

    try:
        cluster = RayJobs(address, None)
        yield CheckResult("cluster", True, f"{cluster.address} answers, and lets this user in")
        yield from cluster.examine(submission)
    except RaywakeError as error:
        yield CheckResult("cluster", False, str(error))
