"""`raywake train`: check the job, take the run's lock, train, and record how it ended."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from raywake.checkpoint import store
from raywake.config.averages import AverageConfig
from raywake.config.input_path import PathContext
from raywake.config.optimizers import UpdateConfig, section_of
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import InputError, RaywakeError
from raywake.events import Message, Outcome
from raywake.job import Job, Rehearsal
from raywake.storage.path import StoragePath
from raywake.task import Task
from raywake.tracebacks import as_raywake_error, is_from_users_code, task_errors
from raywake.training import preflight
from raywake_service.config.compose import ConfigSource, load_config
from raywake_service.config.redaction import redact, redacted_config
from raywake_service.console.lost_output import output_expendable
from raywake_service.console.progress import Display, print_message
from raywake_service.console.signals import Interrupted, StopSignals
from raywake_service.launch import task_code
from raywake_service.launch.backend import Backend, Driver
from raywake_service.launch.in_process import InProcess
from raywake_service.launch.resume import ResumePlan, plan_resume, with_declared_mode, with_stored_settings
from raywake_service.launch.run_log import logged
from raywake_service.launch.tracking import tracked
from raywake_service.runs.lock import RunLock
from raywake_service.runs.overwrite import clear_run
from raywake_service.runs.run import Run, RunRecord
from raywake_service.runs.storage_errors import storage_errors
from raywake_service.trackers.sinks import check_sinks

START_ANEW = "To start it anew, use --overwrite, or overwrite=True in Python."


def train(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    address: str | None = None,
    task: type[Task] | None = None,
    overwrite: bool = False,
) -> Run:
    """Train, or resume, the job that `config` describes, and return its run.

    Args:
        config: a YAML file, the name of a ready config, or the keys themselves.
        overrides: `key=value` strings.
        address: a Ray cluster to use. By default it is the one that this process is connected to, if
            any, and otherwise a private Ray on this machine.
        task: a subclass of `raywake.Task`, in place of `task.name`. It may be from a script or a notebook.
        overwrite: start the run anew, after deleting what Raywake wrote in `run.dir`.

    Raises:
        raywake.InputError: the config or the data is wrong.
        raywake.RaywakeError: the job failed. With `workers.count=0`, the task's own error is raised instead.
        KeyboardInterrupt: Ctrl-C, SIGTERM or SIGHUP stopped the run, after a checkpoint.
    """
    overrides, task = task_code.with_task(overrides, task)
    keys = load_config(config, overrides)
    launch(keys, address, task=task, overwrite=overwrite)
    return Run(keys.run.dir)


def launch(
    config: Config,
    address: str | None = None,
    *,
    task: type[Task] | None = None,
    overwrite: bool = False,
    rehearsal: Rehearsal | None = None,
    backend: Backend | None = None,
) -> None:
    run = StoragePath.for_runs(config.run.dir)
    job = Job(config, PathContext(os.getcwd()), run, rehearsal=rehearsal, given_task=task)
    if not overwrite:
        with storage_errors(run):
            job = with_stored_settings(job)
    backend = backend or choose_backend(job.config, address)
    with StopSignals() as signals, output_expendable(), backend.scope():
        job = _checked(job, backend)
        with storage_errors(run):
            plan = plan_resume(job, overwrite)  # a refusal, or a run with nothing to do, leaves no trace
        if plan.no_steps and not plan.lowers_keep:
            print_message(Message(f"{run} {plan.no_steps}: nothing to do."))
            if plan.changes:
                advice = f"The run keeps its config. For this one, choose another run.dir. {START_ANEW}"
                print_message(Message(advice, warning=True))
            if plan.previous and (warning := task_code.change_warning(plan.previous.code, job, START_ANEW)):
                print_message(warning)
            return
        with storage_errors(run), RunLock(run) as lock:
            plan = plan_resume(job, overwrite)  # another driver may have been at work until now
            _clear_the_way(job, plan, overwrite)
            if plan.no_steps:
                return
            with logged(run, backend.in_process) as display, closing(backend):
                driver = Driver(display, signals, lock, uuid.uuid4().hex)
                with tracked(job, plan, driver):  # a private Ray ends all that began while it was starting
                    _train_and_record(replace(job, init_source=plan.init_source), plan, backend, driver)


def choose_backend(config: Config, address: str | None) -> Backend:
    if address is not None:
        config.workers.refuse_in_process()
    if config.workers.in_process:
        return InProcess()
    from raywake_service.launch.on_ray import OnRay  # late: it imports Ray

    return OnRay(config.workers.most, address)


def _checked(job: Job, backend: Backend) -> Job:
    with task_errors("while starting", plain=backend.in_process):
        task_code.import_edits(job)
        preflight.check_job(job)
        job = with_declared_mode(job)
    check_sinks(job.config.log.sinks, job.paths.directory)
    task_code.check_ray_data_is_current(job)
    backend.check(job)
    return job


def _clear_the_way(job: Job, plan: ResumePlan, overwrite: bool) -> None:
    """Delete what is to go before anything is written, since it may be what fills the disk."""
    if overwrite:
        clear_run(job.run, job.config)
    store.remove_leftovers(job.run, job.config)
    if plan.no_steps and plan.previous:
        print_message(Message(f"{job.run} {plan.no_steps}."))
        _lower_keep(job.run, plan.previous, job.config.checkpoint.keep)
    elif plan.lowers_keep:
        store.prune(job.run, job.config, print_message)


def _lower_keep(run: StoragePath, record: RunRecord, keep: int | None) -> None:
    """Prune a run that has no steps to take. The rest of its config stays as it was."""
    record.config["checkpoint"]["keep"] = keep
    removed = store.prune(run, validate(Config, record.config), print_message)
    record.write(run)
    steps = ", ".join(map(str, removed))
    what = {0: "nothing", 1: f"step {steps}"}.get(len(removed), f"steps {steps}")
    print_message(Message(f"checkpoint.keep is now {keep}, which removes {what}."))


def _train_and_record(job: Job, plan: ResumePlan, backend: Backend, driver: Driver) -> None:
    """Train, and leave the run's record true however that ends."""
    signals, code = driver.signals, job.source_code().digests()
    record = RunRecord(
        "running", redacted_config(job.config), job.paths.directory, mark=driver.nonce, code=code
    )
    record.rollbacks, record.inherited_skips = plan.rollbacks, plan.inherited_skips
    record.write(job.run)
    job = replace(job, skips=record.skips)
    try:
        with _retrying(job, driver.display):
            _tell_changes(job, plan, driver.display)
            outcome = _train(job, plan, backend, driver)
            if not outcome.finished and not signals.received:  # it was told to take so many steps only
                replace(record, status="stopped").write(job.run)
                return
            if not outcome.finished:
                raise Interrupted(signals.received or 0)
            signals.hold()
            store.prune(job.run, job.config, driver.display.show)  # Ray does not retry a failed delete
            reason = outcome.stop_reason and redact(outcome.stop_reason)
            replace(record, status="finished", test=outcome.test, stop_reason=reason).write(job.run)
    except BaseException as error:
        signals.hold()
        is_stopped = isinstance(error, KeyboardInterrupt)
        if is_stopped:
            record.status = "stopped"
            driver.display.show(Message(f"Stopped. The same command resumes {job.run}."))
        else:
            report = as_raywake_error(error, "in the calling process") if is_from_users_code(error) else error
            record.status, record.error = "failed", redact(str(report))
        is_untouched = plan.latest and not signals.patient and (is_stopped or isinstance(error, InputError))
        if is_untouched and plan.previous and plan.previous.status != "running":
            record = plan.previous  # no step has run, so the run is what it was
        with suppress(RaywakeError, OSError):  # the first error says more, and readers see no driver
            driver.lock.check()
            record.write(job.run)
        raise


def _train(job: Job, plan: ResumePlan, backend: Backend, driver: Driver) -> Outcome:
    backend.start(job, driver.display)
    driver.display.waiting("Preparing the data")
    if plan.latest is None:
        for message in preflight.prepare(job):
            driver.display.show(message)
    return backend.fit(job, driver)


def _tell_changes(job: Job, plan: ResumePlan, display: Display) -> None:
    for key, (before, now) in plan.changes.items():
        display.show(Message(f"{key} changes from {before} to {now}."))
    if plan.changes.keys() & {"train.max_steps", "train.epochs"}:
        for section, shape in _schedules_over_the_run(job.config):
            hint = f"{section}.schedule_steps keeps it as it was"
            display.show(Message(f"The {shape} schedule now spans the new length; {hint}.", warning=True))
    if plan.changes_scores(job.config):
        problem = "The kept checkpoints were scored on other samples, and are ranked by those scores still"
        display.show(Message(f"{problem}, so the best may be misjudged. {START_ANEW}", warning=True))
    if job.skips:
        display.show(Message(f"After a rollback, these batches are skipped: {job.skips}."))
    if plan.previous is None:
        return
    if plan.latest is None:
        display.show(Message(f"{job.run} has no checkpoint, so it starts from the beginning.", warning=True))
    elif warning := task_code.change_warning(
        plan.previous.code, job, f"It resumes with the new code. {START_ANEW}"
    ):
        display.show(warning)


def _schedules_over_the_run(config: Config) -> Iterator[tuple[str, str]]:
    """The section and the shape of each schedule that ends with the run."""
    sections: dict[str, UpdateConfig | AverageConfig] = {
        section_of(phase): update for phase, update in config.optim.updates.items()
    }
    for name, average in config.averages.items():
        sections["ema" if name == "ema" else f"ema.averages.{name}"] = average
    for section, keys in sections.items():
        if keys.schedule in ("linear", "cosine", "wsd") and keys.schedule_steps is None:
            yield section, keys.schedule


@contextmanager
def _retrying(job: Job, display: Display) -> Iterator[None]:
    """Outside this block, a store that fails is reported promptly: there is no training to lose."""
    retry = job.run.retry
    before = retry.seconds, retry.warn
    retry.seconds = job.config.run.retry_seconds
    retry.warn = lambda text: display.show(Message(text, warning=True))
    try:
        yield
    finally:
        retry.seconds, retry.warn = before
