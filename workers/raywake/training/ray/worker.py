"""A worker under Ray Train: its entry, which errors restart it, and its side of Ray's checkpoint store."""

import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import ray
import ray.train
import torch
import torch.distributed as dist

from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.retention import ranked
from raywake.data.sources.ray_data import RowStream
from raywake.devices import keep_freed_memory
from raywake.errors import InputError
from raywake.events import Event, Fault, LogLine, Message, Outcome, PeerLost, Progress
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake.tracebacks import as_raywake_error
from raywake.training.loop import train
from raywake.training.ray import checkpoint_fs, faults
from raywake.training.ray.heartbeat import HeartbeatThread
from raywake.training.ray.process_group import choose_device, join_process_group

LISTED_AGAIN = 20
SHOWS_WITHIN_SECONDS = 5  # a network file system may serve an old file for a moment


@dataclass
class WorkerArgs:
    """What each worker is given."""

    job: Job = field(repr=False)  # its config may hold secrets
    rows: Mapping[str, int]  # of each split in the trainer's `datasets`
    threads: int
    channel: Any  # an `EventChannel` actor
    nonce: str  # the driver has written it into the run's record
    rendezvous_file: str | None
    shipped: bool  # the job's directory came with it, and a worker starts in its node's copy
    pickled_task: bytes | None = field(repr=False)  # the job's `given_task`
    import_paths: Sequence[str]  # where the driver found the user's modules

    def __call__(self) -> Outcome:
        """The trainer's `train_loop_per_worker`."""
        context, job = ray.train.get_context(), self.job
        rank = context.get_world_rank()
        where = f"worker {rank} on {socket.gethostname()}"
        if self.shipped:
            job = replace(job, paths=job.paths._replace(directory=os.getcwd()))
        torch.set_num_threads(self.threads)
        keep_freed_memory()
        with closing(HeartbeatThread(self.channel, rank, context.get_world_size())) as heartbeat:
            try:
                if not storage_is_shared(job.run, RECORD, self.nonce):
                    raise InputError(f"run.dir: {where} cannot see {job.run}. {SHARE_IT}")
                sys.path += [folder for folder in self.import_paths if folder not in sys.path]
                if self.pickled_task is not None:
                    job = replace(job, given_task=pickle.loads(self.pickled_task))
                heartbeat.stage = "connecting"
                device = choose_device(job.config.workers, where)
                if ray.get_gpu_ids() and device.type == "cpu":
                    heartbeat.events.put(
                        Message(f"Worker {rank} has a GPU that torch cannot use.", warning=True)
                    )
                join_process_group(job.config.workers, device, self.rendezvous_file)
                heartbeat.stage = "building"
                return train(job, RayRuntime(job, self.rows, device, heartbeat))
            except BaseException as error:
                _report(error, rank, where, heartbeat)


SHARE_IT = "Use storage that all nodes share, such as s3://BUCKET/RUN or a network file system."


def storage_is_shared(folder: StoragePath, name: str, nonce: str) -> bool:
    """Whether this node has the very file that the driver wrote, and not one of its own at that path."""
    give_up = time.monotonic() + SHOWS_WITHIN_SECONDS
    while True:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if nonce.encode() in folder.read(name):
                return True
        if time.monotonic() > give_up:
            return False
        time.sleep(0.5)


def _report(error: BaseException, rank: int, where: str, heartbeat: HeartbeatThread) -> NoReturn:
    """Send the error to the driver, which decides whether to restart the workers."""
    heartbeat.events.put(LogLine(f"On {where}:\n{traceback.format_exc()}"))
    kind = faults.kind_of(error, heartbeat.stage)
    if kind is None:
        heartbeat.events.put(as_raywake_error(error, f"on worker {rank}"))
        raise RuntimeError("The driver has this worker's error.") from None
    heartbeat.events.put(Fault(kind, where, faults.summary(error)))
    if kind == "setup":
        # If this worker ended, Ray would end the others, and the driver could not tell whether one had died.
        threading.Event().wait()
    raise PeerLost(str(error)) from error


class RayRuntime:
    def __init__(
        self, job: Job, rows: Mapping[str, int], device: torch.device, heartbeat: HeartbeatThread
    ) -> None:
        self._config, self._store, self._heartbeat = job.config, checkpoint_fs.filesystem(job.run), heartbeat
        self._is_first = dist.get_rank() == 0
        self.device = device
        self.streams: Mapping[str, RowStream] = {
            split: RowStream(ray.train.get_dataset_shard(split) if self._is_first else None, count)
            for split, count in rows.items()
        }

    def register(self, checkpoints: Sequence[Checkpoint]) -> None:
        if self._config.checkpoint.keep is None:
            # Each report waits for a poll of Ray's, and there may be thousands that it will never prune.
            best = {item.step for item in ranked(checkpoints, self._config)[:LISTED_AGAIN]}
            checkpoints = [item for item in checkpoints if item.step in best or item is checkpoints[-1]]
        for item in checkpoints:  # Ray takes the last one for the latest
            ray.train.report(
                {name: float(value) for name in item.metrics if (value := item.score(name)) is not None},
                ray.train.Checkpoint(item.folder.path, self._store) if self._is_first else None,
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )

    def wait_for_pruning(self) -> None:
        ray.train.get_all_reported_checkpoints()

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._heartbeat.stage = "training"
        if self._is_first:
            self._heartbeat.events.put(event)

    def stop_requested(self) -> bool:
        return self._heartbeat.stop_requested
