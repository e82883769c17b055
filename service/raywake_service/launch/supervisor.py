"""Keeps workers running until the job ends: after a loss, a notice or a new node, it starts others."""

import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import ray.train

from raywake.errors import RaywakeError, counted
from raywake.events import (
    POLL_SECONDS,
    EventChannel,
    Fault,
    Message,
    Outcome,
    PeerLost,
    Progress,
    WorkerStatus,
)
from raywake.job import Job
from raywake.training.ray.worker import WorkerArgs
from raywake_service.cluster import job_payload
from raywake_service.cluster.nodes import beside_driver
from raywake_service.cluster.scaling_policy import ScalingPolicy, WorkerPlan
from raywake_service.console.signals import Interrupted
from raywake_service.launch.backend import Driver
from raywake_service.launch.ray_trainer import new_trainer
from raywake_service.launch.setup_check import find_setup_failure
from raywake_service.launch.watchdog import SILENT_SECONDS, WARNING_SECONDS, find_stall, stuck_ranks
from raywake_service.ray_internals.trainer import (
    HEALTH_CHECK_ERRORS,
    STARTUP_FAILED,
    STARTUP_TIMED_OUT,
    AbortableTrainer,
)

STATUS_POLL_SECONDS = 2.0
STARVED_SECONDS = 20  # for workers to save with the rows that they have
MOST_UNPLACED = 10  # tries in a row at which other jobs take the resources first
_LOSSES = PeerLost, *HEALTH_CHECK_ERRORS, ray.exceptions.RayError


class WorkersLost(Exception):
    """The workers have ended through no fault of the job's. `advice` is for when that keeps happening."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self.advice = advice


class PlacementTimeout(Exception):
    """Ray could not place the workers after all."""


@dataclass
class Attempt:
    """One set of workers."""

    plan: WorkerPlan
    channel: Any
    result: Future[Any] = field(default_factory=Future)
    errors: list[RaywakeError] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    first_fault_at: float = 0
    nodes: list[str] = field(default_factory=list)  # of each worker that has been heard from
    is_training: bool = False
    is_pausing: bool = False
    is_stalled: bool = False
    stalled_at: set[tuple[int, str]] = field(default_factory=set)  # each rank and line that has been stuck
    step: int = 0  # the last that was logged
    starved: float = 0  # seconds for which Ray Data has had no CPU


@dataclass
class Supervisor:
    job: Job
    pickled_task: bytes | None  # the job's `given_task`
    datasets: Mapping[str, tuple[Any, int]]  # each with its row count
    scratch: str | None  # of a private Ray
    scaling_policy: ScalingPolicy
    driver: Driver

    def __post_init__(self) -> None:
        self.display, self.signals = self.driver.display, self.driver.signals

    def fit(self) -> Outcome:
        failures = unplaced = furthest = 0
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
                unplaced += 1
                if unplaced == MOST_UNPLACED:
                    raise RaywakeError(
                        "Ray cannot place the workers. `ray status` shows what is free."
                    ) from None
                continue
            except WorkersLost as loss:
                self.scaling_policy.lost(attempt.nodes)
                if attempt.step > furthest:  # a fault that comes back at the same step is no progress
                    failures, furthest = 0, attempt.step
                if not attempt.is_pausing:  # a node may go before its workers have saved
                    failures += 1
                if 0 <= limit < failures:
                    raise RaywakeError(
                        f"{loss} That is more failures without progress than workers.max_failures ({limit}) "
                        f"allows. {loss.advice}The same command resumes."
                    ) from None
                self.display.show(Message(f"{loss} Restarting from the last checkpoint.", warning=True))
            unplaced = 0

    def _check(self) -> None:
        """Raise if the run is to end now. This is for times when there are no steps to lose."""
        self.driver.lock.check()
        if self.signals.received:
            raise Interrupted(self.signals.received)

    def _carry_out(self, attempt: Attempt) -> Outcome:
        job, plan = self.job, attempt.plan
        self.display.waiting(f"Starting {counted(plan.count, 'worker')} on Ray")
        work = WorkerArgs(
            replace(job, given_task=None),
            {split: rows for split, (_, rows) in self.datasets.items()},
            plan.threads,
            attempt.channel,
            self.driver.nonce,
            self.scratch and os.path.join(self.scratch, uuid.uuid4().hex),
            _is_shipped(),
            self.pickled_task,
            job.source_code().import_paths(),
        )
        datasets = {split: dataset for split, (dataset, _) in self.datasets.items()}
        trainer = new_trainer(work, job.run, job.config, plan, datasets, is_private=self.scratch is not None)
        threading.Thread(target=_run, args=(trainer, attempt.result), daemon=True).start()
        try:
            self._follow(attempt)
        finally:
            trainer.abort()
            ray.kill(attempt.channel)  # a worker that has outlived the rest ends when it finds this gone
        return self._outcome(attempt)

    def _follow(self, attempt: Attempt) -> None:
        is_done = False
        inspected_at = time.monotonic()
        while not is_done:
            is_done = bool(wait([attempt.result], POLL_SECONDS).done)
            if attempt.is_training:
                self.driver.lock.check()
            else:
                self._check()
            stop = self.driver.stop_requested() or attempt.is_pausing
            for event in self._ask(attempt.channel.collect, stop):
                if isinstance(event, Progress):
                    attempt.is_training = self.signals.patient = True  # from here on there are steps to lose
                    attempt.step = event.step
                if isinstance(event, RaywakeError):
                    attempt.errors.append(event)
                elif isinstance(event, Fault):
                    attempt.faults.append(event)
                    attempt.first_fault_at = attempt.first_fault_at or time.monotonic()
                else:
                    self.display.emit(event)
            if not is_done and time.monotonic() - inspected_at >= STATUS_POLL_SECONDS:
                self._inspect(attempt, self._ask(attempt.channel.statuses))
                inspected_at = time.monotonic()

    def _inspect(self, attempt: Attempt, ranks: Sequence[WorkerStatus]) -> None:
        attempt.nodes = [rank.heartbeat.node for rank in ranks]
        if self.scaling_policy.lost([rank.heartbeat.node for rank in ranks if rank.silent >= SILENT_SECONDS]):
            raise WorkersLost("A worker was lost, since its node does not answer.")
        self._check_setup(attempt, ranks)
        self._check_stall(attempt, ranks)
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
        if reason is None and attempt.starved:
            reason = "Ray Data has lost its CPU"
        if reason:
            attempt.is_pausing = True
            self.display.show(Message(f"{reason}: saving a checkpoint, and starting the workers anew."))

    def _check_stall(self, attempt: Attempt, ranks: Sequence[WorkerStatus]) -> None:
        workers = self.job.config.workers
        if stall := find_stall(ranks, workers.timeout_seconds, " (workers.timeout_seconds)"):
            if workers.strategy == "fsdp":
                stall += " Under fsdp, all ranks must run the same blocks in each pass."
            raise WorkersLost(stall)
        stuck = stuck_ranks(ranks, WARNING_SECONDS) if attempt.is_training else []
        # A rank that is slow at the same line in each validation is named once.
        places = {(rank.heartbeat.rank, rank.heartbeat.where) for rank in stuck}
        if stuck and not (attempt.is_stalled or places <= attempt.stalled_at):
            then = f"If it waits for {workers.timeout_seconds:g} s, all workers restart."
            self.display.show(Message(f"{find_stall(ranks, WARNING_SECONDS)} {then}", warning=True))
        attempt.is_stalled = bool(stuck)
        attempt.stalled_at |= places
        # A rank that still answers may be writing the very checkpoint that the signal has asked for.
        if self.signals.received and any(rank.silent >= WARNING_SECONDS for rank in stuck):
            self.display.show(Message("No checkpoint can be saved while a rank is frozen.", warning=True))
            raise Interrupted(self.signals.received)

    def _check_setup(self, attempt: Attempt, ranks: Sequence[WorkerStatus]) -> None:
        """Workers that cannot connect are not restarted, since the next ones would fail alike."""
        if attempt.errors or any(fault.kind != "setup" for fault in attempt.faults):
            return  # a worker is ending, and Ray will end the rest
        fault, age = next(iter(attempt.faults), None), time.monotonic() - attempt.first_fault_at
        timeout = self.job.config.workers.connect_seconds
        if problem := find_setup_failure(ranks, attempt.plan.count, fault, age, timeout):
            raise RaywakeError(problem)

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
        failure = attempt.result.exception()
        if not failure:
            return attempt.result.result().return_value
        self.display.log(str(failure))
        self._check()
        cause = getattr(failure, "controller_failure", None)
        if isinstance(cause, STARTUP_TIMED_OUT):
            raise PlacementTimeout
        if isinstance(failure, ray.train.WorkerGroupError):
            for rank, error in failure.worker_failures.items():
                if not isinstance(error, _LOSSES):
                    raise RaywakeError(f"Worker {rank} failed: {type(error).__name__}: {_last_line(error)}")
            gone = [
                rank for rank, error in failure.worker_failures.items() if not isinstance(error, PeerLost)
            ]
            raise _loss(gone, attempt.faults)
        if isinstance(cause, STARTUP_FAILED | ray.exceptions.RayActorError):
            raise WorkersLost(f"A worker was lost while starting: {_last_line(failure)}")
        raise RaywakeError(f"Ray Train failed: {_last_line(failure)}")


def _loss(gone: Sequence[int], faults: Sequence[Fault]) -> WorkersLost:
    """`gone` has the ranks whose processes are known to have ended."""
    if broken := next((fault for fault in faults if fault.kind == "gpu"), None):
        advice = "Check that node's GPUs with nvidia-smi and dmesg, or take it out of the cluster. "
        return WorkersLost(f"A worker was lost, since its GPU failed. {broken}", advice)
    which, first = f" (rank {min(gone)})" if gone else "", f" {faults[0]}" if faults else ""
    cause = "Workers may be" if gone else "The network may be failing, or processes may be"
    return WorkersLost(f"A worker was lost{which}.{first}", f"{cause} running out of memory. ")


def _is_shipped() -> bool:
    environment = ray.get_runtime_context().runtime_env
    return (
        bool(environment.get("working_dir"))
        or environment.get("worker_process_setup_hook") == job_payload.HOOK
    )


def _run(trainer: AbortableTrainer, result: Future[Any]) -> None:
    try:
        result.set_result(trainer.fit())
    except BaseException as error:
        result.set_exception(error)


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
