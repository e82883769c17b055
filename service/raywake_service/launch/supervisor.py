"""Keeps workers running until the job ends: after a loss, a notice or a new node, it starts others."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import ray.train
from ray.train.v2._internal.exceptions import (
    WorkerGroupStartupFailedError,
    WorkerGroupStartupTimeoutError,
    WorkerHealthCheckFailedError,
    WorkerHealthCheckTimeoutError,
)

from raywake.errors import RaywakeError
from raywake.events import (
    EvalProgress,
    EventChannel,
    LogLine,
    Message,
    Outcome,
    PeerLost,
    Progress,
    WorkerStatus,
)
from raywake.job import Job
from raywake.training.ray import checkpoint_fs
from raywake.training.ray.heartbeat import POLL_SECONDS
from raywake.training.ray.worker import WorkerArgs
from raywake_service.cluster.scaling_policy import ScalingPolicy, WorkerPlan
from raywake_service.console.progress import Display
from raywake_service.console.signals import Interrupted, StopSignals
from raywake_service.jobs import payload
from raywake_service.launch.ray_trainer import Trainer, beside_driver
from raywake_service.launch.watchdog import SILENT_SECONDS, find_stall
from raywake_service.runs.lock import RunLock

STATUS_POLL_SECONDS = 2.0
STARVED_SECONDS = 20  # for workers to save with the rows that they have
MOST_UNPLACED = 10  # tries in a row at which other jobs take the room first
_LOSSES = PeerLost, WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError, ray.exceptions.RayError


class WorkersLost(Exception):
    """The workers have ended through no fault of the job's. `advice` is for when that keeps happening."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self.advice = advice


class PlacementTimeout(Exception):
    """Ray found no room for the workers after all."""


@dataclass
class Attempt:
    """One set of workers."""

    plan: WorkerPlan
    channel: Any
    result: Future[Any] = field(default_factory=Future)
    errors: list[RaywakeError] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)  # of each worker that has been heard from
    is_training: bool = False
    is_pausing: bool = False
    starved: float = 0  # seconds for which Ray Data has had no CPU


@dataclass
class Supervisor:
    job: Job
    datasets: Mapping[str, tuple[Any, int]]
    nonce: str
    scratch: str | None  # of a private Ray
    scaling_policy: ScalingPolicy
    display: Display
    signals: StopSignals
    lock: RunLock

    def fit(self) -> Outcome:
        failures = unplaced = 0
        limit = self.job.config.workers.max_failures
        while True:
            self._check()
            plan = self.scaling_policy.plan(int(bool(self.datasets)), self._check)
            attempt = Attempt(plan, beside_driver(EventChannel).remote())
            try:
                outcome = self._carry_out(attempt)
                if outcome.finished or not attempt.is_pausing:
                    return outcome
            except PlacementTimeout:
                if (unplaced := unplaced + 1) == MOST_UNPLACED:
                    raise RaywakeError(
                        "Ray cannot place the workers. `ray status` shows what is free."
                    ) from None
                continue
            except WorkersLost as loss:
                self.scaling_policy.lost(attempt.nodes)
                failures += not attempt.is_pausing  # a node may go before its workers have saved
                if 0 <= limit < failures:
                    raise RaywakeError(
                        f"{loss} That is more failures than workers.max_failures ({limit}) allows. "
                        f"{loss.advice}The same command resumes."
                    ) from None
                self.display.show(Message(f"{loss} Restarting from the last checkpoint.", warning=True))
            unplaced = 0

    def _check(self) -> None:
        """While there are no steps to lose."""
        self.lock.check()
        if self.signals.received:
            raise Interrupted(self.signals.received)

    def _carry_out(self, attempt: Attempt) -> Outcome:
        job, plan = self.job, attempt.plan
        self.display.waiting(f"Starting {plan.count} worker{'s' * (plan.count > 1)} on Ray")
        work = WorkerArgs(
            job,
            {split: rows for split, (_, rows) in self.datasets.items()},
            plan.threads,
            attempt.channel,
            self.nonce,
            self.scratch and os.path.join(self.scratch, uuid.uuid4().hex),
            _is_shipped(),
        )
        datasets = {split: dataset for split, (dataset, _) in self.datasets.items()}
        trainer = Trainer(work, job, plan, datasets, self.scratch is not None)
        checkpoint_fs.forget(job.run)
        threading.Thread(target=_run, args=(trainer, attempt.result), daemon=True).start()
        try:
            self._follow(attempt)
        finally:
            trainer.close()
            ray.kill(attempt.channel)  # a worker that has outlived the rest ends when it finds this gone
        return self._outcome(attempt)

    def _follow(self, attempt: Attempt) -> None:
        done = told = False
        called = time.monotonic()
        while not done:
            done = bool(wait([attempt.result], POLL_SECONDS).done)
            self.lock.check() if attempt.is_training else self._check()
            if self.signals.received and not told:
                told = True
                again = " Ctrl-C again ends it at once." * (self.signals.received == signal.SIGINT)
                self.display.show(Message(f"Stopping, with a checkpoint.{again}"))
            for event in self._ask(attempt.channel.collect, told or attempt.is_pausing):
                if isinstance(event, Progress):
                    attempt.is_training = self.signals.patient = True  # from here on there are steps to lose
                    self.display.progress(event)
                elif isinstance(event, EvalProgress):
                    self.display.counted(*event)
                elif isinstance(event, LogLine):
                    _log(event.text)
                elif isinstance(event, Message):
                    self.display.show(event)
                else:
                    attempt.errors.append(event)
            if not done and time.monotonic() - called >= STATUS_POLL_SECONDS:
                self._inspect(attempt, self._ask(attempt.channel.statuses))
                called = time.monotonic()

    def _inspect(self, attempt: Attempt, ranks: Sequence[WorkerStatus]) -> None:
        attempt.nodes = [rank.heartbeat.node for rank in ranks]
        if self.scaling_policy.lost([rank.heartbeat.node for rank in ranks if rank.silent >= SILENT_SECONDS]):
            raise WorkersLost("A worker was lost, since its node does not answer.")
        if stall := find_stall(ranks, self.job.config.workers.timeout_seconds):
            is_fsdp = self.job.config.workers.strategy == "fsdp"
            raise WorkersLost(
                stall + " Under fsdp, all ranks must run the same blocks in each pass." * is_fsdp
            )
        if not attempt.is_training or len(ranks) < attempt.plan.count:
            return
        attempt.starved = (
            attempt.starved + STATUS_POLL_SECONDS if self.scaling_policy.starves(len(ranks)) else 0
        )
        if attempt.starved > STARVED_SECONDS:
            raise WorkersLost("The workers are waiting for data, and cannot save.")
        if attempt.is_pausing:
            return
        reason = self.scaling_policy.reason_to_pause(attempt.nodes)
        if reason := reason or "Ray Data has lost its CPU" * bool(attempt.starved):
            attempt.is_pausing = True
            self.display.show(Message(f"{reason}: saving a checkpoint, and starting the workers anew."))

    def _ask(self, method: Any, *arguments: Any) -> Any:
        try:
            return ray.get(method.remote(*arguments))
        except ray.exceptions.RayError as error:
            if self.signals.received:  # it went to the whole process group, Ray included
                raise Interrupted(self.signals.received) from None
            raise RaywakeError(f"Ray has stopped: {_last_line(error)} The same command resumes.") from None

    def _outcome(self, attempt: Attempt) -> Outcome:
        if attempt.errors:
            raise attempt.errors[0]  # the other ranks' are the same, or follow from it
        if not (failure := attempt.result.exception()):
            return attempt.result.result().return_value
        _log(str(failure))
        self._check()
        cause = getattr(failure, "controller_failure", None)
        if isinstance(cause, WorkerGroupStartupTimeoutError):
            raise PlacementTimeout
        if isinstance(failure, ray.train.WorkerGroupError):
            for rank, error in failure.worker_failures.items():
                if not isinstance(error, _LOSSES):
                    raise RaywakeError(f"Worker {rank} failed: {type(error).__name__}: {_last_line(error)}")
            gone = [
                rank for rank, error in failure.worker_failures.items() if not isinstance(error, PeerLost)
            ]
            raise WorkersLost(
                f"A worker was lost{f' (rank {min(gone)})' if gone else ''}.",
                "Workers may be running out of memory. ",
            )
        if isinstance(cause, WorkerGroupStartupFailedError | ray.exceptions.RayActorError):
            raise WorkersLost(f"A worker was lost while starting: {_last_line(failure)}")
        raise RaywakeError(f"Ray Train failed: {_last_line(failure)}")


def _log(text: str) -> None:
    with suppress(OSError):  # the disk may be full
        print(text, flush=True)


def _is_shipped() -> bool:
    environment = ray.get_runtime_context().runtime_env
    return (
        bool(environment.get("working_dir")) or environment.get("worker_process_setup_hook") == payload.HOOK
    )


def _run(trainer: Trainer, result: Future[Any]) -> None:
    try:
        result.set_result(trainer.fit())
    except BaseException as error:
        result.set_exception(error)


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
