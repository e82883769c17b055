"""A worker's thread that sends its events and heartbeats to the driver, and learns when to stop."""

import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import ray

from raywake.distributed import collectives_begun, hang_up
from raywake.events import POLL_SECONDS, Event, Fault, Heartbeat, Stage
from raywake.tracebacks import position

T = TypeVar("T")
CALLS_A_SECOND = 200  # from all ranks together, so that one actor can take them
_SAVING = "raywake.checkpoint.", "raywake.training.checkpointer", "raywake.training.recovery.rescuer"


class HeartbeatThread:
    """Create it on the loop's thread, whose position each heartbeat reports.

    Attributes:
        group_is_broken: set once the driver knows that this generation of the group has lost a rank.
    """

    def __init__(self, channel: Any, rank: int, size: int) -> None:
        self.events: queue.SimpleQueue[Event | Fault] = queue.SimpleQueue()
        self.stage: Stage = "starting"
        self.stop_requested, self.group_is_broken = False, threading.Event()
        self._channel, self._loop, self._size = channel, threading.get_ident(), size
        self._heartbeat = Heartbeat(
            rank, ray.get_runtime_context().get_node_id(), socket.gethostname(), -1, ""
        )
        self._interval = POLL_SECONDS if rank == 0 else max(POLL_SECONDS, size / CALLS_A_SECOND)
        self._closed, self._exchanging = threading.Event(), threading.RLock()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `EventChannel`."""
        try:
            return ray.get(getattr(self._channel, method).remote(*arguments))
        except ray.exceptions.RayActorError:
            os._exit(1)  # the driver has gone or has given up on us, so the run is no longer ours to write

    def wait_for(self, answer: Callable[[], T | None]) -> T:
        """Ask again and again, until the answer is not None."""
        while (found := answer()) is None:
            time.sleep(self._size / CALLS_A_SECOND)
        return found

    def enter(self, generation: int, stage: Stage) -> None:
        """From now on this worker belongs to that generation of the group, or with -1 to none."""
        with self._exchanging:
            self._heartbeat, self.stage = self._heartbeat._replace(generation=generation), stage
            self.group_is_broken.clear()
            self.exchange()

    def hang_up(self) -> None:
        """End this rank's collectives. Gloo waits for a silent machine, and NCCL for any lost one."""
        with self._exchanging:
            hang_up()

    def exchange(self) -> None:
        with self._exchanging:
            events = [self.events.get() for _ in range(self.events.qsize())]
            begun, frame = collectives_begun(), sys._current_frames().get(self._loop)
            still = frame if begun == self._heartbeat.collectives else None
            self._heartbeat = self._heartbeat._replace(
                collectives=begun,
                where=position(still) if still else "",
                is_saving=still is not None and _is_saving(still),
                stage=self.stage,
            )
            self.stop_requested, is_broken = self.ask("post", events, self._heartbeat)
            if is_broken:
                self.group_is_broken.set()
                self.hang_up()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.exchange()

    def _carry(self) -> None:
        while not self._closed.is_set():
            self.exchange()
            self._closed.wait(self._interval)


def _is_saving(innermost: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
    return any(name.startswith(_SAVING) for name in modules)
