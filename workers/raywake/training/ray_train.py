"""Everything that talks to `ray.train` from inside a run: the worker's entry, its store, and retries."""

import os
import queue
import re
import threading
import traceback
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from raywake.checkpoint import ray_store
from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.retention import ranked
from raywake.data.ray_data import RowStream
from raywake.errors import InputError
from raywake.job import Job
from raywake.layout import RECORD
from raywake.mailbox import Event, Outcome
from raywake.tracebacks import as_raywake_error
from raywake.training.loop import train

POLL_SECONDS = 0.2
LISTED_AGAIN = 20
_LOST_PEER = re.compile(r"gloo.transport|NCCL (error|communicator)|DataLoader worker .* (killed|exited)")


@dataclass
class Assignment:
    """What each worker is given."""

    job: Job
    rows: Mapping[str, int]  # of each split in the trainer's `datasets`
    threads: int
    mailbox: Any  # a `Mailbox` actor


def work(arguments: Mapping[str, Assignment]) -> Outcome:
    """The trainer's `train_loop_per_worker`."""
    assignment = arguments["assignment"]
    job, host = assignment.job, RayHost(assignment)
    torch.set_num_threads(assignment.threads)
    try:
        if not job.run.has(RECORD):  # the driver has written it
            raise InputError(
                f"run.dir: worker {host.rank} cannot see {job.run}. Use storage that all nodes share."
            )
        return train(job, host)
    except _StaleList:
        return Outcome(False, again=True)
    except BaseException as error:
        if _is_fault(error):
            raise  # Ray Train restarts the workers
        traceback.print_exc()  # in full, for the log
        host.events.put(as_raywake_error(error, f"on worker {host.rank}"))
        raise NotRetried from None
    finally:
        host.close()


def _is_fault(error: BaseException) -> bool:
    """Whether a lost process or machine caused this, and not the job itself."""
    if isinstance(error, ray.exceptions.RayError):
        return not isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.UserCodeException)
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and bool(_LOST_PEER.search(str(error)))
    )


class NotRetried(Exception):
    """A worker has posted an error that another try would only repeat."""


class _StaleList(Exception):
    """Ray lists a checkpoint that has gone or is damaged. It would rank it, and mistake its successor."""


class FailFast(ray.train.UserCallback):
    """Ray Train retries every error of a worker, but none of its controller, where this runs."""

    def after_exception(self, run_context: Any, worker_exceptions: Mapping[int, Exception]) -> None:
        if any(isinstance(error, NotRetried) for error in worker_exceptions.values()):
            raise NotRetried


class RayHost:
    def __init__(self, assignment: Assignment) -> None:
        self._mailbox, self._config = assignment.mailbox, assignment.job.config
        self._store = ray_store.filesystem(assignment.job.run)
        self.rank = ray.train.get_context().get_world_rank()
        self.device = ray.train.torch.get_device()
        self.streams: Mapping[str, RowStream] = {
            split: RowStream(ray.train.get_dataset_shard(split) if self.rank == 0 else None, rows)
            for split, rows in assignment.rows.items()
        }
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._stop = False
        self._has_registered = False
        self._closed = threading.Event()
        self._courier = threading.Thread(target=self._carry_mail, daemon=True)
        if self.rank == 0:
            self._courier.start()

    def register(self, checkpoints: Sequence[Checkpoint]) -> None:
        # Ray takes the last one reported for the latest, and deletes a directory that is reported twice.
        if not self._has_registered:
            self._has_registered, checkpoints = True, self._unlisted(checkpoints)
        for item in checkpoints:
            ray.train.report(
                {name: float(value) for name in item.metrics if (value := item.score(name)) is not None},
                ray.train.Checkpoint(item.folder.path, self._store) if self.rank == 0 else None,
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )

    def _unlisted(self, checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
        """Those after the newest on Ray's list, which it keeps when it restarts the workers."""
        listed = {item.checkpoint.path for item in ray.train.get_all_reported_checkpoints()}
        if dist.is_initialized():
            dist.barrier()  # every rank has the list before any adds to it
        steps = [item.step for item in checkpoints if item.folder.path in listed]
        if len(steps) < len(listed):
            raise _StaleList
        unlisted = [item for item in checkpoints if item.step > max(steps, default=-1)]
        if self._config.checkpoint.keep is not None:
            return unlisted
        # Each report waits for a poll of Ray's, and there may be thousands that it will never prune.
        best = {item.step for item in ranked(unlisted, self._config)[:LISTED_AGAIN]}
        return [item for item in unlisted if item.step in best or item is unlisted[-1]]

    def settle(self) -> None:
        ray.train.get_all_reported_checkpoints()

    def tell(self, event: Event) -> None:
        if self.rank == 0:
            self.events.put(event)

    def stop_requested(self) -> bool:
        return self._stop

    def close(self) -> None:
        self._closed.set()
        if self.rank == 0:
            self._courier.join()
        self._exchange()

    def _carry_mail(self) -> None:
        while not self._closed.is_set():
            self._exchange()
            self._closed.wait(POLL_SECONDS)

    def _exchange(self) -> None:
        events = [self.events.get() for _ in range(self.events.qsize())]
        try:
            self._stop = ray.get(self._mailbox.post.remote(events))
        except ray.exceptions.RayActorError:  # the driver has gone
            self._stop = True


@dataclass
class LoopbackTorchConfig(ray.train.torch.TorchConfig):
    """For workers on one machine. They meet through a file: torch's TCP store listens on every interface."""

    directory: str = ""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(ray.train.torch.TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, config: LoopbackTorchConfig) -> None:
        worker_group.execute(
            _join, config.backend, os.path.join(config.directory, uuid.uuid4().hex), config.timeout_s
        )


def _join(backend: str, path: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    for name, value in {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
    }.items():
        os.environ[name] = str(value)
    store = dist.FileStore(path, size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout_s)
    )
