"""Keeps workers running until the job ends: after a loss, a notice or a new node, it starts others."""

import os
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import ray
import ray.train

from raywake.errors import RaywakeError, counted
from raywake.events import Message, Outcome
from raywake.job import Job
from raywake.training.ray.channel import EventChannel
from raywake.training.ray.worker import WorkerArgs
from raywake_service.cluster import job_payload
from raywake_service.cluster.nodes import beside_driver
from raywake_service.cluster.scaling_policy import ScalingPolicy
from raywake_service.launch.attempt import Attempt
from raywake_service.launch.backend import Driver
from raywake_service.launch.losses import FailureBudget, WorkersLost, describe_loss, last_line
from raywake_service.launch.ray_trainer import new_trainer
from raywake_service.ray_internals.controller import HEALTH_CHECK_ERRORS
from raywake_service.ray_internals.trainer import STARTUP_FAILED, STARTUP_TIMED_OUT, AbortableTrainer

MOST_UNPLACED = 10  # tries in a row at which other jobs take the resources first
_LOSSES = *HEALTH_CHECK_ERRORS, ray.exceptions.RayError


class PlacementTimeout(Exception):
    """Ray could not place the workers after all."""


@dataclass
class Supervisor:
    job: Job
    pickled_task: bytes | None  # the job's `given_task`
    datasets: Mapping[str, tuple[Any, int]]  # each with its row count
    scratch: str | None  # of a private Ray
    scaling_policy: ScalingPolicy
    driver: Driver

    def fit(self) -> Outcome:
        workers, unplaced = self.job.config.workers, 0
        budget = FailureBudget(workers.max_failures)
        while True:
            self.driver.check()
            plan = self.scaling_policy.plan(int(bool(self.datasets)), self.driver.check)
            channel = beside_driver(EventChannel).remote(plan.count)
            attempt = Attempt(workers, plan, channel, self.scaling_policy, self.driver, budget.count)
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
                loss.is_failure &= not attempt.is_pausing  # a node may go before its workers have saved
                budget.count(loss, attempt.step)
                self.driver.display.show(Message(loss.with_sequel(in_place=False), warning=True))
            unplaced = 0

    def _carry_out(self, attempt: Attempt) -> Outcome:
        job, plan = self.job, attempt.plan
        self.driver.display.waiting(f"Starting {counted(plan.count, 'worker')} on Ray")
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
        trainer = new_trainer(
            work, job.run, job.config, plan, datasets, self.scratch is not None, attempt.channel
        )
        threading.Thread(target=_run, args=(trainer, attempt.result), daemon=True).start()
        try:
            attempt.follow()
        finally:
            trainer.abort()
            ray.kill(attempt.channel)  # a worker that has outlived the rest ends when it finds this gone
        return self._outcome(attempt)

    def _outcome(self, attempt: Attempt) -> Outcome:
        if attempt.errors:
            raise attempt.errors[0]  # the other ranks' are the same, or follow from it
        failure = attempt.result.exception()
        if not failure:
            return attempt.result.result().return_value
        self.driver.display.log(str(failure))
        self.driver.check()
        cause = getattr(failure, "controller_failure", None)
        if isinstance(cause, STARTUP_TIMED_OUT):
            raise PlacementTimeout
        if isinstance(failure, ray.train.WorkerGroupError):
            for rank, error in failure.worker_failures.items():
                if not isinstance(error, _LOSSES):
                    raise RaywakeError(f"Worker {rank} failed: {type(error).__name__}: {last_line(error)}")
            raise describe_loss(list(failure.worker_failures), attempt.group.faults)
        if isinstance(cause, STARTUP_FAILED | ray.exceptions.RayActorError):
            raise WorkersLost(f"A worker was lost while starting: {last_line(failure)}")
        raise RaywakeError(f"Ray Train failed: {last_line(failure)}")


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
