"""`raywake serve`: the operator's options, checked before anything listens."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from raywake.errors import InputError
from raywake_service.cli.jobs import Env, Pip, Secret, variables

SHORTEST_TOKEN = 16
app = typer.Typer(rich_markup_mode=None)


@app.command()
def serve(
    store: Annotated[
        str, typer.Option(metavar="URI", help="Where runs are kept; the nodes must share it.")
    ] = "runs",
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="The cluster's dashboard; else RAY_API_SERVER_ADDRESS.")
    ] = None,
    data_root: Annotated[
        list[str] | None, typer.Option(metavar="URI", help="Let jobs read from there.")
    ] = None,
    allow_task: Annotated[list[str] | None, typer.Option(metavar="MODULE:CLASS", help="Let it run.")] = None,
    allow_model: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Let recipes download it from Hugging Face.")
    ] = None,
    allow_sink: Annotated[
        list[str] | None, typer.Option(metavar="SINK", help="Let jobs log to mlflow, wandb or MODULE:CLASS.")
    ] = None,
    code: Annotated[str | None, typer.Option(metavar="DIR", help="Send these files with each job.")] = None,
    max_workers: Annotated[int, typer.Option(min=1, metavar="N", help="For each job.")] = 8,
    pip: Pip = None,
    env: Env = None,
    secret: Secret = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs RAYWAKE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8266,
) -> None:
    """Serve an HTTP API and pages for a team's runs. Prints its URL."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("raywake serve needs the extra `serve`: pip install fastapi uvicorn")
    token = _token(host)
    roots = list(map(_data_root, data_root or ()))
    if code is not None and not os.path.isdir(code):
        raise InputError(f"--code: there is no folder {code}.")
    from raywake.job import import_object
    from raywake.storage.path import StoragePath
    from raywake_service.jobs.api import dashboard_url
    from raywake_service.jobs.bundle import users_files
    from raywake_service.jobs.submission import Submission
    from raywake_service.server.app import make_app, run_app
    from raywake_service.server.job_queue import JobQueue
    from raywake_service.server.policy import Policy
    from raywake_service.trackers.sinks import check_classes

    folder = os.path.abspath(code or ".")
    for task in allow_task or ():
        import_object(task, "--allow-task", folder)
    check_classes(allow_sink or [], folder, "--allow-sink")
    template = Submission.of(None, pip or [], variables("--env", env), variables("--secret", secret))
    if code is not None:  # read now, so that jobs run the code that the service has imported
        files = users_files(Path(folder), None).items()
        template = replace(template, files={name: Path(str(path)).read_bytes() for name, path in files})
    root = StoragePath.for_runs(store.removeprefix("file://"), "--store")
    policy = Policy(root, roots, allow_task or [], allow_model or [], max_workers, folder, allow_sink or [])
    policy.store.entries()  # so that storage which cannot be read is told now
    run_app(make_app(policy, JobQueue(dashboard_url(address), policy.store, template), token), host, port)


def _token(host: str) -> str | None:
    from raywake_service.jobs.service_jobs import TOKEN_VARIABLE
    from raywake_service.server.middleware import is_loopback

    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    fix = f"Make one: export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
    if not token and not is_loopback(host):
        raise InputError(
            f"--host: other machines can reach {host or 'that'}, so the service needs a token. {fix}"
        )
    if token and not re.fullmatch(f"[!-~]{{{SHORTEST_TOKEN},}}", token):
        raise InputError(
            f"{TOKEN_VARIABLE} must be {SHORTEST_TOKEN} or more ASCII characters, and no space. {fix}"
        )
    return token or None


def _data_root(location: str) -> str:
    if "://" not in (location := location.removeprefix("file://")):
        return os.path.abspath(os.path.expanduser(location))
    if re.search(r"[?#%@\\]", location):
        raise InputError(
            "--data-root: give a plain URI. Set keys and AWS_ENDPOINT_URL as environment variables."
        )
    return location.rstrip("/")
