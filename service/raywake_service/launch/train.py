"""`raywake train`: check the job, start or join Ray, run the workers, and record how it ended."""

import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.checkpoint.scan import clear_leftovers
from raywake.config.input_path import PathContext
from raywake.config.schema import Config
from raywake.errors import InputError, RaywakeError
from raywake.events import Message, Outcome
from raywake.job import Job, Rehearsal
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import LOGS
from raywake_service.cluster.scaling_policy import OneMachine, ScalingPolicy, SharedCluster
from raywake_service.cluster.session import Cluster
from raywake_service.config.compose import ConfigSource, load_config
from raywake_service.config.redaction import redact, redacted_config
from raywake_service.console.capture import output_to
from raywake_service.console.progress import Display
from raywake_service.console.signals import Interrupted, StopSignals
from raywake_service.launch import preflight
from raywake_service.launch.prune import lower_keep, prune
from raywake_service.launch.resume import ResumePlan, plan_resume, with_declared_mode, with_stored_settings
from raywake_service.runs.lock import RunLock
from raywake_service.runs.run import Run, RunRecord


def train(config: ConfigSource, overrides: Sequence[str] = (), *, address: str | None = None) -> Run:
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


def launch(keys: Config, address: str | None, rehearsal: Rehearsal | None = None) -> Run:
    job = Job(keys, PathContext(os.getcwd()), StoragePath.at(keys.run.dir), rehearsal=rehearsal)
    with _storage_errors(job):
        job = with_stored_settings(job)
    keys = job.config
    cluster = Cluster(keys.workers.most, address)
    with StopSignals() as signals, _storage_errors(job), cluster:
        with preflight.task_errors("while starting"):
            preflight.check_job(job)
            job = with_declared_mode(job)
            keys = job.config
        if cluster.is_private:
            OneMachine(keys.workers)  # refuses GPUs that are not there
        start = plan_resume(job)  # a refusal, or a run with nothing to do, is left without a trace
        if start.no_steps and not start.lowers_keep:
            _print_note(Message(f"{job.run} {start.no_steps}: nothing to do."))
            return Run(keys.run.dir)
        with RunLock(job.run) as lock:
            start = plan_resume(job)  # another driver may have been at work until now
            clear_leftovers(job.run, keys)  # first, since they may be what fills the disk
            job.run.clear_partial_files(job.run.entries())
            if start.no_steps and start.previous:
                _print_note(Message(f"{job.run} {start.no_steps}."))
                lower_keep(job.run, start.previous, keys.checkpoint.keep, _print_note)
            else:
                if start.lowers_keep:
                    prune(job.run, keys, _print_note)  # now, since it may be meant to make room
                # The cluster closes inside the log, so that Ray's last words go there.
                with _logged(job) as display, closing(cluster):
                    _carry_out(
                        replace(job, init_source=start.init_source), start, cluster, display, signals, lock
                    )
    return Run(keys.run.dir)


def _print_note(note: Message) -> None:
    print(f"{'Warning: ' * note.warning}{note.text}", file=sys.stderr)


def _carry_out(
    job: Job, start: ResumePlan, cluster: Cluster, display: Display, signals: StopSignals, lock: RunLock
) -> None:
    """Run the job, and leave its record true however that ends."""
    record = RunRecord("running", redacted_config(job.config), job.paths.directory, mark=uuid.uuid4().hex)
    record.write(job.run)
    try:
        with _patient(job, display):
            outcome = _train(job, start, record.mark, cluster, display, signals, lock)
            if not outcome.finished and job.rehearsal and not signals.received:
                replace(record, status="stopped").write(job.run)
                return
            if not outcome.finished:
                raise Interrupted(signals.received or 2)
            signals.hold()
            prune(job.run, job.config, display.show)  # Ray does not try again where it has failed
            replace(record, status="finished", test=outcome.test).write(job.run)
    except BaseException as error:
        signals.hold()
        if stopped := isinstance(error, KeyboardInterrupt):
            record.status = "stopped"
            display.show(Message(f"Stopped. The same command resumes {job.run}."))
        else:
            record.status, record.error = "failed", redact(str(error))
        untouched = start.latest and not signals.patient and (stopped or isinstance(error, InputError))
        if untouched and start.previous and start.previous.status != "running":
            record = start.previous  # no step has run, so the run is what it was
        with suppress(RaywakeError, OSError):  # the first error says more, and readers see no driver
            lock.check()
            record.write(job.run)
        raise


def _train(
    job: Job,
    start: ResumePlan,
    mark: str,
    cluster: Cluster,
    display: Display,
    signals: StopSignals,
    lock: RunLock,
) -> Outcome:
    _tell_changes(job, start, display)
    scaling_policy: ScalingPolicy
    if cluster.is_private:
        cluster.warm_up()
        scaling_policy = OneMachine(job.config.workers)
        scaling_policy.advise(display.show)
        local = scaling_policy.chosen.count
    else:
        cluster.start()
        scaling_policy, local = SharedCluster(job.config.workers, display.show), None
    display.waiting("Preparing the data")
    if start.latest is None:
        for note in preflight.prepare(job):
            display.show(note)
    with TemporaryDirectory(prefix="raywake-") as assets, closing(scaling_policy):
        datasets = preflight.ray_datasets(job, Path(assets), local, display.counted)
        cluster.start()
        from raywake_service.launch.supervisor import Supervisor  # late: importing Ray Train takes seconds

        return Supervisor(job, datasets, mark, cluster.scratch, scaling_policy, display, signals, lock).fit()


def _tell_changes(job: Job, start: ResumePlan, display: Display) -> None:
    optim = job.config.optim
    for key, (before, now) in start.changes.items():
        display.show(Message(f"{key} changes from {before} to {now}."))
    longer = start.changes.keys() & {"train.max_steps", "train.epochs"}
    if longer and optim.schedule in ("linear", "cosine") and optim.schedule_steps is None:
        hint = "optim.schedule_steps keeps it as it was"
        display.show(
            Message(f"The {optim.schedule} schedule now spans the new length; {hint}.", warning=True)
        )
    if start.previous and not start.latest:
        display.show(Message(f"{job.run} has no checkpoint, so it starts from the beginning.", warning=True))


@contextmanager
def _patient(job: Job, display: Display) -> Iterator[None]:
    """Outside the block, a store that fails is reported promptly: there is no training to lose."""
    retry = job.run.retry
    before = retry.seconds, retry.warn
    retry.seconds = job.config.run.retry_seconds
    retry.warn = lambda text: display.show(Message(text, warning=True))
    try:
        yield
    finally:
        retry.seconds, retry.warn = before


@contextmanager
def _logged(job: Job) -> Iterator[Display]:
    """The progress display, with all other output going to a log in the run."""
    logs, name = job.run / LOGS, time.strftime("%Y%m%d-%H%M%S.log", time.gmtime())
    with TemporaryDirectory(prefix="raywake-") as staging:
        path = Path(logs.path if logs.is_local else staging, name)
        try:
            with output_to(path) as terminal, Display(terminal) as display:
                later = "" if logs.is_local else f", and at the end {logs / name}"
                display.show(Message(f"Run: {job.run}\nLog: {path}{later}"))
                yield display
        finally:
            if not logs.is_local and path.exists():
                with suppress(RaywakeError):  # it is not worth hiding how the run ended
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
