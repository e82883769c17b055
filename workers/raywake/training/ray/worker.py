"""A worker under Ray Train: it joins the others and runs the loop, once more after each failure."""

import os
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
import ray.train
import torch

from raywake.devices import keep_freed_memory
from raywake.errors import InputError
from raywake.events import Message, Outcome
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake.training.loop import train
from raywake.training.ray.heartbeat import HeartbeatThread
from raywake.training.ray.process_group import (
    Address,
    choose_device,
    join_process_group,
    keep_visible_gpus,
    leave_process_group,
)
from raywake.training.ray.runtime import RayRuntime
from raywake.training.recovery.offers import Offer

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
        """The trainer's `train_loop_per_worker`. After a failure it stays, to join the next group."""
        context, job = ray.train.get_context(), self.job
        rank = context.get_world_rank()
        if self.shipped:
            job = replace(job, paths=job.paths._replace(directory=os.getcwd()))
        keep_freed_memory()
        has_run_before = False
        with closing(HeartbeatThread(self.channel, rank, context.get_world_size())) as heartbeat:
            keep_visible_gpus(rank, partial(heartbeat.ask, "note"))
            while True:
                generation = heartbeat.ask("ready", rank)
                heartbeat.wait_for(partial(heartbeat.ask, "has_formed", generation))
                heartbeat.enter(generation, "starting")
                runtime = RayRuntime(job, rank, generation, heartbeat, has_run_before)
                try:
                    return self._train(job, generation, runtime, heartbeat)
                except BaseException as error:
                    runtime.leave(error)
                    runtime.rescue(Offer(), lambda _: None)
                heartbeat.enter(-1, "starting")
                leave_process_group()
                has_run_before = True

    def _train(self, job: Job, generation: int, runtime: RayRuntime, heartbeat: HeartbeatThread) -> Outcome:
        torch.set_num_threads(self.threads)
        if generation == 1 and not storage_is_shared(job.run, RECORD, self.nonce):
            raise InputError(f"run.dir: {runtime.where} cannot see {job.run}. {SHARE_IT}")
        sys.path += [folder for folder in self.import_paths if folder not in sys.path]
        if self.pickled_task is not None:
            job = replace(job, given_task=pickle.loads(self.pickled_task))
        runtime.device = device = choose_device(job.config.workers, runtime.where)
        if ray.get_gpu_ids() and device.type == "cpu":
            heartbeat.events.put(
                Message(f"Worker {runtime.rank} has a GPU that torch cannot use.", warning=True)
            )

        def from_rank0(address: Address | None) -> Address:
            return heartbeat.wait_for(partial(heartbeat.ask, "note", f"address {generation}", address))

        heartbeat.enter(generation, "connecting")
        file = self.rendezvous_file and f"{self.rendezvous_file}-{generation}"
        join_process_group(job.config.workers, device, file, from_rank0)
        heartbeat.enter(generation, "building")
        runtime.open_streams(self.rows)
        return train(job, runtime)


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
