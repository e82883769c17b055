"""The loop's `Runtime` in a Ray Train worker, for one generation of the workers' group."""

import socket
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
import ray.train
import torch

from raywake import ray_internals
from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.retention import ranked
from raywake.data.sources.ray_data import RowStream
from raywake.events import Event, Fault, LogLine, Message, Progress
from raywake.job import Job
from raywake.tracebacks import as_raywake_error
from raywake.training.ray import checkpoint_fs, faults
from raywake.training.ray.heartbeat import HeartbeatThread
from raywake.training.recovery.offers import Offer, Rescue

LISTED_AGAIN = 20


class RayRuntime:
    """`has_run_before` says that this process was in an earlier generation."""

    device: torch.device

    def __init__(
        self, job: Job, rank: int, generation: int, heartbeat: HeartbeatThread, has_run_before: bool
    ) -> None:
        self._config, self._store, self._heartbeat = job.config, checkpoint_fs.filesystem(job.run), heartbeat
        self.rank, self._generation, self._has_run_before = rank, generation, has_run_before
        self._registering: Any = None
        self._has_left = self._has_offered = False
        self.where = f"worker {rank} on {socket.gethostname()}"
        self.streams: Mapping[str, RowStream] = {}

    def open_streams(self, rows: Mapping[str, int]) -> None:
        self.streams = {
            split: RowStream(None if self.rank else ray.train.get_dataset_shard(split), count)
            for split, count in rows.items()
        }

    def register(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Unlike `ray.train.report`, this waits neither for Ray nor for ranks that may be lost."""
        if self.rank:
            return
        if self._config.checkpoint.keep is None:  # there may be thousands, and Ray will never prune them
            best = {item.step for item in ranked(checkpoints, self._config)[:LISTED_AGAIN]}
            checkpoints = [item for item in checkpoints if item.step in best or item is checkpoints[-1]]
        reports = [
            (
                ray.train.Checkpoint(item.folder.path, self._store),
                {name: float(value) for name in item.metrics if (value := item.score(name)) is not None},
            )
            for item in checkpoints  # Ray takes the last one for the latest
        ]
        self.wait_for_pruning()
        self._registering = ray_internals.controller().register_checkpoints.remote(reports)

    def wait_for_pruning(self) -> None:
        registering, self._registering = self._registering, None
        if registering is not None and (error := ray.get(registering)):
            raise error

    def leave(self, error: BaseException) -> None:
        """Send the error to the driver, which decides whether the run goes on."""
        if self._has_left:
            return
        self._has_left, heartbeat = True, self._heartbeat
        heartbeat.events.put(LogLine(f"On {self.where}:\n{''.join(traceback.format_exception(error))}"))
        kind = faults.kind_of(error, heartbeat.stage, self._has_run_before)
        if kind is None and heartbeat.group_is_broken.is_set():
            kind = "peer"  # its collectives were cut off. An error of the job's own would come again
        if kind is None:
            heartbeat.events.put(as_raywake_error(error, f"on worker {self.rank}"))
        else:
            heartbeat.events.put(Fault(kind, self.where, faults.summary(error)))
        heartbeat.exchange()  # before the others fail because of this one
        if kind == "setup":
            # Unless a worker turns out to have died, the driver ends the run, since others would fail alike.
            heartbeat.group_is_broken.wait()
        heartbeat.hang_up()
        heartbeat.ask("leave", self._generation)

    def rescue(self, offer: Offer, save: Callable[[Rescue], int | Message | None]) -> None:
        if self._has_offered:
            return
        self._has_offered, heartbeat = True, self._heartbeat
        heartbeat.ask("offer", self.rank, offer)
        while isinstance(duty := heartbeat.wait_for(self._duty), Rescue):
            result = save(duty)
            if isinstance(result, Message):
                heartbeat.events.put(result)
                heartbeat.exchange()
            heartbeat.ask("rescued", self.rank, result if isinstance(result, int) else None)
        if self._registering is not None:  # the next generation must not find a checkpoint half pruned
            ray.wait([self._registering])

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._heartbeat.stage = "training"
        if self.rank == 0:
            self._heartbeat.events.put(event)

    def stop_requested(self) -> bool:
        return self._heartbeat.stop_requested

    def _duty(self) -> Rescue | str | None:
        duty = self._heartbeat.ask("duty", self.rank)
        return None if duty == "wait" else duty
