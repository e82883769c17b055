"""`raywake train`: check the job, start or join Ray, run the workers, and record how it ended."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.config import Config
from raywake.errors import InputError, RaywakeError
from raywake.job import Job
from raywake.layout import LOGS
from raywake.mailbox import Note, Outcome
from raywake.paths import PathContext
from raywake.storage import Folder
from raywake_service import preflight
from raywake_service.cluster import Cluster
from raywake_service.config import Source, load_config
from raywake_service.logs import output_to
from raywake_service.progress import Display
from raywake_service.resume import Start, plan_start
from raywake_service.runs import Record, Run
from raywake_service.signals import Interrupted, StopSignals


def train(config: Source, overrides: Sequence[str] = (), *, address: str | None = None) -> Run:
    """Train, or resume, the job that `config` describes, and return its run.

    Args:
        config: a YAML file, the name of a ready config, or the keys themselves.
        overrides: `key=value` strings.
        address: a Ray cluster to use. By default it is the one that this process is connected to, if
            any, and otherwise a private Ray on this machine.

    Raises:
        raywake.InputError: the config or the data is wrong.
        raywake.RaywakeError: the job failed.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run, after a checkpoint.
    """
    return launch(load_config(config, overrides), address)


def launch(keys: Config, address: str | None) -> Run:
    job = Job(keys, PathContext(os.getcwd()), Folder.at(keys.run.dir))
    cluster = Cluster(keys.workers.count, address)
    with StopSignals() as signals, _storage_errors(job), cluster:
        with preflight.task_errors("while starting"):
            preflight.check_job(job)
        if cluster.is_private:
            cluster.uses_gpus(keys.workers)
        start = plan_start(job)
        if start.nothing_to_do:
            print(f"{job.run} {start.nothing_to_do}: nothing to do.", file=sys.stderr)
        else:
            # The cluster closes inside the log, so that Ray's last words go there.
            with _logged(job) as display, closing(cluster):
                _carry_out(job, start, cluster, display, signals)
    return Run(str(job.run))


def _carry_out(job: Job, start: Start, cluster: Cluster, display: Display, signals: StopSignals) -> None:
    """Run the job, and leave its record true however that ends."""
    record = Record("running", job.config.model_dump(mode="json"), job.paths.directory)
    record.write(job.run)
    refused = False
    try:
        outcome = _train(job, start, cluster, display, signals)
        if not outcome.finished:
            raise Interrupted(signals.received or 2)
        record.status, record.test = "finished", outcome.test
    except KeyboardInterrupt:
        record.status = "stopped"
        display.note(Note(f"Stopped. The same command resumes {job.run}."))
        raise
    except BaseException as error:
        record.status, record.error, refused = "failed", str(error), isinstance(error, InputError)
        raise
    finally:
        signals.hold()
        untouched = start.latest and not signals.patient and (refused or record.status == "stopped")
        if untouched and start.previous and start.previous.status != "running":
            record = start.previous  # no step has run, so the run is what it was
        record.write(job.run)


def _train(job: Job, start: Start, cluster: Cluster, display: Display, signals: StopSignals) -> Outcome:
    workers = job.config.workers
    for key, (before, now) in start.changes.items():
        display.note(Note(f"{key} changes from {before} to {now}."))
    if not cluster.uses_gpus(workers) and workers.gpu == "auto" and cluster.gpus():
        display.note(
            Note(f"Training on CPUs: {workers.count} workers, but {cluster.gpus()} GPUs.", warning=True)
        )
    display.waiting("Preparing the data")
    if start.latest is None:
        preflight.prepare(job)
    with TemporaryDirectory(prefix="raywake-") as assets:
        datasets = preflight.ray_datasets(job, Path(assets))
        display.waiting(f"Starting {workers.count} worker{'s' * (workers.count > 1)} on Ray")
        from raywake_service.fit import fit  # late: importing Ray Train takes seconds

        return fit(job, datasets, cluster, display, signals)


@contextmanager
def _logged(job: Job) -> Iterator[Display]:
    """The progress display, with all other output going to a log in the run."""
    logs, name = job.run / LOGS, time.strftime("%Y%m%d-%H%M%S.log", time.gmtime())
    with TemporaryDirectory(prefix="raywake-") as staging:
        path = Path(logs.path if logs.is_local else staging, name)
        try:
            with output_to(path) as terminal, Display(terminal) as display:
                display.note(Note(f"Run: {job.run}\nLog: {path}"))
                yield display
        finally:
            if not logs.is_local and path.exists():
                logs.upload(path, name)


@contextmanager
def _storage_errors(job: Job) -> Iterator[None]:
    try:
        if job.run.is_local and os.path.exists(job.run.path) and not os.path.isdir(job.run.path):
            raise NotADirectoryError("it is a file")
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"run.dir: cannot use {job.run}: {error}") from None
    except OSError as error:
        raise RaywakeError(f"Cannot use the storage of {job.run}: {error}") from None
