"""Builds the `TorchTrainer` and follows it until it ends."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.data import ExecutionOptions
from ray.train.torch import TorchTrainer

from raywake.checkpoint import ray_store
from raywake.errors import RaywakeError
from raywake.job import Job
from raywake.mailbox import Mailbox, Note, Outcome, Progress
from raywake.training.ray_train import (
    POLL_SECONDS,
    Assignment,
    FailFast,
    LoopbackTorchConfig,
    work,
)
from raywake_service.claim import Claim
from raywake_service.cluster import Cluster
from raywake_service.progress import Display
from raywake_service.signals import Interrupted, StopSignals


def fit(
    job: Job,
    datasets: Mapping[str, tuple[Any, int]],
    cluster: Cluster,
    display: Display,
    signals: StopSignals,
    claim: Claim,
) -> Outcome:
    cluster.start()
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    mailbox = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote()
    try:
        trainer = _trainer(job, datasets, cluster, mailbox)
        ray_store.forget(job.run)
        # In a thread, since on the main one `fit` would take over Ctrl-C and end the workers unsaved.
        result: Future[Any] = Future()
        threading.Thread(target=_run, args=(trainer, result), daemon=True).start()
        return _follow(result, mailbox, display, signals, claim, job.config.workers.max_failures)
    finally:
        ray.kill(mailbox)  # workers that are still running take this as an order to stop


def _trainer(
    job: Job, datasets: Mapping[str, tuple[Any, int]], cluster: Cluster, mailbox: Any
) -> TorchTrainer:
    config, workers = job.config, job.config.workers
    rows = {split: count for split, (_, count) in datasets.items()}
    return TorchTrainer(
        work,
        train_loop_config={"assignment": Assignment(job, rows, cluster.threads(workers), mailbox)},
        torch_config=LoopbackTorchConfig(directory=cluster.scratch) if cluster.scratch else None,
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers.count,
            use_gpu=cluster.uses_gpus(workers),
            resources_per_worker={"CPU": cluster.cpus_per_worker(workers, bool(datasets))},
        ),
        datasets={split: dataset for split, (dataset, _) in datasets.items()},
        dataset_config=ray.train.DataConfig([], ExecutionOptions(preserve_order=True)),
        run_config=ray.train.RunConfig(
            name=job.run.name,
            storage_path=job.run.parent.path,
            storage_filesystem=ray_store.filesystem(job.run),
            failure_config=ray.train.FailureConfig(
                max_failures=workers.max_failures, controller_failure_limit=10
            ),
            checkpoint_config=ray.train.CheckpointConfig(
                num_to_keep=config.checkpoint.keep,
                checkpoint_score_attribute=config.monitor,
                checkpoint_score_order=config.mode,
            ),
            callbacks=[FailFast()],
        ),
    )


def _run(trainer: TorchTrainer, result: Future[Any]) -> None:
    try:
        result.set_result(trainer.fit())
    except BaseException as error:
        result.set_exception(error)


def _follow(
    result: Future[Any], mailbox: Any, display: Display, signals: StopSignals, claim: Claim, retries: int
) -> Outcome:
    errors: list[RaywakeError] = []
    done = told = False
    while not done:
        done = bool(wait([result], POLL_SECONDS).done)
        claim.check()
        if signals.received and not told:
            told = True
            display.note(Note("Stopping after this step, with a checkpoint. Ctrl-C again ends it at once."))
        try:
            events = ray.get(mailbox.collect.remote(signals.received is not None))
        except ray.exceptions.RayError as error:
            if signals.received:  # it went to the whole process group, Ray included
                raise Interrupted(signals.received) from None
            raise RaywakeError(f"Ray has stopped: {_last_line(error)} The same command resumes.") from None
        for event in events:
            if isinstance(event, Progress):
                if signals.patient and not event.metrics:
                    display.note(
                        Note("A worker was lost, and Ray Train has restarted the workers.", warning=True)
                    )
                signals.patient = True  # from here on there are steps to lose
                display.progress(event)
            elif isinstance(event, Note):
                display.note(event)
            else:
                errors.append(event)
    if errors:
        raise errors[0]  # the other ranks' are the same, or follow from it
    if failure := result.exception():
        with suppress(OSError):  # the disk may be full
            print(failure, flush=True)  # in full, to the log
        if signals.received:
            raise Interrupted(signals.received)
        if isinstance(failure, ray.train.WorkerGroupError):
            raise RaywakeError(
                f"Workers were lost more often than workers.max_failures ({retries}) allows. "
                "They may be running out of memory. The same command resumes."
            )
        raise RaywakeError(f"Ray Train failed: {_last_line(failure)}")
    return result.result().return_value


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
