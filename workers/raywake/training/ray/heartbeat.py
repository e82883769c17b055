"""A worker's thread that sends its events and heartbeats to the driver, and learns when to stop."""

import os
import queue
import socket
import sys
import threading
from typing import Any

import ray

from raywake.distributed import collectives_begun
from raywake.events import POLL_SECONDS, Event, Fault, Heartbeat, Stage
from raywake.tracebacks import position

HEARTBEATS_A_SECOND = 200  # from all ranks together, so that one actor can take them


class HeartbeatThread:
    """Create it on the loop's thread, whose position each heartbeat reports."""

    def __init__(self, channel: Any, rank: int, size: int) -> None:
        self.events: queue.SimpleQueue[Event | Fault] = queue.SimpleQueue()
        self.stage: Stage = "starting"
        self.stop_requested = False
        self._channel, self._loop = channel, threading.get_ident()
        self._heartbeat = Heartbeat(
            rank, ray.get_runtime_context().get_node_id(), socket.gethostname(), -1, ""
        )
        self._interval = POLL_SECONDS if rank == 0 else max(2, size / HEARTBEATS_A_SECOND)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._exchange()

    def _carry(self) -> None:
        while not self._closed.is_set():
            self._exchange()
            self._closed.wait(self._interval)

    def _exchange(self) -> None:
        events = [self.events.get() for _ in range(self.events.qsize())]
        begun, frame = collectives_begun(), sys._current_frames().get(self._loop)
        where = position(frame) if frame and begun == self._heartbeat.collectives else ""
        self._heartbeat = self._heartbeat._replace(collectives=begun, where=where, stage=self.stage)
        try:
            self.stop_requested = ray.get(self._channel.post.remote(events, self._heartbeat))
        except ray.exceptions.RayActorError:
            os._exit(1)  # the driver has gone or has given up on us, so the run is no longer ours to write
