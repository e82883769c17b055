"""Follows one set of workers: passes on their events, and sees them through failures while it can."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import ray

from raywake.config.schema import WorkersConfig
from raywake.errors import RaywakeError
from raywake.events import POLL_SECONDS, Event, Fault, Message, Progress, WorkerStatus
from raywake.training.ray.roster import Breakdown
from raywake_service.cluster.scaling_policy import ScalingPolicy, WorkerPlan
from raywake_service.console.signals import Interrupted
from raywake_service.launch.backend import Driver
from raywake_service.launch.losses import WorkersLost, describe_loss, last_line
from raywake_service.launch.setup_check import find_setup_failure
from raywake_service.launch.watchdog import SILENT_SECONDS, WARNING_SECONDS, find_stall, stuck_ranks

STATUS_POLL_SECONDS = 2.0
RECOVERY_POLL_SECONDS = 0.05
STARVED_SECONDS = 20  # for workers to save with the rows that they have
LEAVING_SECONDS = 30  # for a rank that is training to notice that its group has broken
BUILDING_SECONDS = 1  # for any other rank: it has no step to offer, and may wait where nothing wakes it


@dataclass
class Generation:
    """What has happened to one group of workers."""

    faults: list[Fault] = field(default_factory=list)
    first_fault_at: float = 0
    is_training: bool = False
    is_stalled: bool = False
    broke_at: float = 0
    loss: WorkersLost | None = None  # if the driver has given up on some ranks, or on all
    rejoining_since: float = 0  # from when the next generation was allowed


@dataclass
class Attempt:
    """`count_loss` gets each loss that the workers go on from in place. It raises if that is one too many."""

    workers: WorkersConfig
    plan: WorkerPlan
    channel: Any
    scaling_policy: ScalingPolicy
    driver: Driver
    count_loss: Callable[[WorkersLost, int], None]
    result: Future[Any] = field(default_factory=Future)
    errors: list[RaywakeError] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)  # of each worker that has been heard from
    is_pausing: bool = False
    step: int = 0  # the last that was logged or saved

    def __post_init__(self) -> None:
        self.display, self.signals = self.driver.display, self.driver.signals
        self.group, self._number = Generation(), 1
        self._stalled_at: set[tuple[int, str]] = set()  # each rank and line that has been stuck
        self._opening_lines: set[Message] = set()
        self._starved = 0.0  # seconds for which Ray Data has had no CPU

    def follow(self) -> None:
        """Returns when the trainer has ended. Raises `WorkersLost` if other workers should be started."""
        inspected_at, pause = time.monotonic(), POLL_SECONDS
        while True:
            is_done = bool(wait([self.result], pause).done)
            if self.group.is_training:
                self.driver.lock.check()
            else:
                self.driver.check()
            breakdown = self._collect()
            if is_done:
                return
            if breakdown:
                self._recover(breakdown)
            elif time.monotonic() - inspected_at >= STATUS_POLL_SECONDS:
                self._inspect(self._ask("statuses"))
                inspected_at = time.monotonic()
            pause = RECOVERY_POLL_SECONDS if breakdown else POLL_SECONDS

    def _collect(self) -> Breakdown | None:
        events, breakdown = self._ask("collect", self.driver.stop_requested() or self.is_pausing)
        if self.group.rejoining_since and not (breakdown and breakdown.generation < self._number):
            self.group = Generation()
        for event in events:
            if isinstance(event, Progress):
                self.group.is_training = self.signals.patient = True  # from here on there are steps to lose
                self.step = event.step
            if isinstance(event, RaywakeError):
                self.errors.append(event)
            elif isinstance(event, Fault):
                self.group.faults.append(event)
                self.group.first_fault_at = self.group.first_fault_at or time.monotonic()
            elif not self._is_repeated(event):
                self.display.emit(event)
        return breakdown

    def _is_repeated(self, event: Event) -> bool:
        """Each group of workers opens with the same lines."""
        if self.group.is_training or not isinstance(event, Message):
            return False
        is_known = event in self._opening_lines
        self._opening_lines.add(event)
        return is_known and self._number > 1

    def _recover(self, breakdown: Breakdown) -> None:
        """Wait until the survivors have saved. Then let them form the next group, or raise."""
        group, now = self.group, time.monotonic()
        group.broke_at = group.broke_at or now
        if group.rejoining_since:
            self._await_replacements(now - group.rejoining_since)
        elif breakdown.is_settled or not self._may_save():
            self._go_on(breakdown)
        elif now - group.broke_at >= BUILDING_SECONDS:
            self._give_up_on_stragglers(breakdown, now - group.broke_at)

    def _may_save(self) -> bool:
        """Under `zero` and `fsdp` no rank can, but one that has left may yet be waiting for its save."""
        if self.workers.strategy == "ddp" or self.plan.count == 1:
            return True
        return time.monotonic() - self.group.broke_at < BUILDING_SECONDS

    def _give_up_on_stragglers(self, breakdown: Breakdown, waited: float) -> None:
        def is_late(rank: WorkerStatus) -> bool:
            if rank.silent >= SILENT_SECONDS:
                return True
            if rank.heartbeat.is_saving:
                return waited >= self.workers.timeout_seconds
            if rank.heartbeat.rank not in breakdown.awaited:
                return False
            return rank.heartbeat.stage != "training" or waited >= LEAVING_SECONDS

        ranks = [rank for rank in self._ask("statuses") if rank.heartbeat.rank not in breakdown.lost]
        late = {rank.heartbeat.rank for rank in ranks if is_late(rank)}
        if waited >= self.workers.connect_seconds:  # of those that have never been heard from
            late |= set(breakdown.awaited) - {rank.heartbeat.rank for rank in ranks}
        if late:
            self._give_up(sorted(late), describe_loss(breakdown.lost, self.group.faults))

    def _give_up(self, ranks: Sequence[int], loss: WorkersLost) -> None:
        """The other ranks save without these, and then all are started anew."""
        self.group.loss = self.group.loss or loss
        self._ask("lose", list(ranks), True)

    def _go_on(self, breakdown: Breakdown) -> None:
        group, saved = self.group, breakdown.saved_step
        self.step = max(self.step, saved or 0)
        if saved and (self.errors or self.signals.received):
            self.display.show(Message(f"Step {saved} is saved."))
        if self.errors:
            raise self.errors[0]  # the other ranks' are the same, or follow from it
        self.driver.check()
        loss = group.loss or describe_loss(breakdown.lost, group.faults)
        loss.saved_step = saved
        self.nodes = [rank.heartbeat.node for rank in self._ask("statuses")]
        is_in_place = self.workers.strategy == "ddp" and loss.spares_workers and not group.loss
        if not is_in_place or self.is_pausing or self.scaling_policy.lost(self.nodes):
            raise loss
        self.count_loss(loss, self.step)
        self.display.show(Message(loss.with_sequel(in_place=True), warning=True))
        self._number = breakdown.generation + 1
        self._ask("allow_next_group")
        group.rejoining_since, group.is_training = time.monotonic(), False

    def _await_replacements(self, waited: float) -> None:
        if waited >= self.workers.connect_seconds:
            raise WorkersLost("A lost worker was not replaced in time (workers.connect_seconds).")
        if waited >= SILENT_SECONDS and self.scaling_policy.lost(self.nodes):
            raise WorkersLost("A worker was lost, since its node does not answer.")

    def _inspect(self, ranks: Sequence[WorkerStatus]) -> None:
        self.nodes = [rank.heartbeat.node for rank in ranks]
        silent = [rank.heartbeat for rank in ranks if rank.silent >= SILENT_SECONDS]
        if self.scaling_policy.lost([heartbeat.node for heartbeat in silent]):
            loss = WorkersLost("A worker was lost, since its node does not answer.")
            return self._give_up([heartbeat.rank for heartbeat in silent], loss)
        self._check_setup(ranks)
        self._check_stall(ranks)
        if self.group.is_training and len(ranks) == self.plan.count:
            self._check_resources(len(ranks))
        return None

    def _check_resources(self, count: int) -> None:
        self._starved = self._starved + STATUS_POLL_SECONDS if self.scaling_policy.starves(count) else 0
        if self._starved > STARVED_SECONDS:
            self._give_up([0], WorkersLost("The workers are waiting for data."))  # rank 0 runs the pipeline
        if self.is_pausing:
            return
        reason = self.scaling_policy.reason_to_pause(self.nodes)
        if reason is None and self._starved:
            reason = "Ray Data has lost its CPU"
        if reason:
            self.is_pausing = True
            self.display.show(Message(f"{reason}: saving a checkpoint, and starting the workers anew."))

    def _check_stall(self, ranks: Sequence[WorkerStatus]) -> None:
        timeout, group = self.workers.timeout_seconds, self.group
        if stall := find_stall(ranks, timeout, " (workers.timeout_seconds)"):
            if self.workers.strategy == "fsdp":
                stall += " Under fsdp, all ranks must run the same blocks in each pass."
            self._give_up([rank.heartbeat.rank for rank in stuck_ranks(ranks, timeout)], WorkersLost(stall))
            return
        stuck = stuck_ranks(ranks, WARNING_SECONDS) if group.is_training else []
        # A rank that is slow at the same line in each validation is named once.
        places = {(rank.heartbeat.rank, rank.heartbeat.where) for rank in stuck}
        if stuck and not (group.is_stalled or places <= self._stalled_at):
            then = f"If it waits for {timeout:g} s, all workers restart."
            self.display.show(Message(f"{find_stall(ranks, WARNING_SECONDS)} {then}", warning=True))
        group.is_stalled = bool(stuck)
        self._stalled_at |= places
        # A rank may be writing the very checkpoint that the signal has asked for.
        is_saving = any(rank.heartbeat.is_saving and rank.silent < SILENT_SECONDS for rank in stuck)
        if stuck and self.signals.received and not is_saving:
            self.display.show(Message("Stopping without waiting for the stuck rank.", warning=True))
            self._give_up([rank.heartbeat.rank for rank in stuck], WorkersLost("A rank is stuck."))

    def _check_setup(self, ranks: Sequence[WorkerStatus]) -> None:
        """New workers that cannot connect are not restarted, since the next ones would fail alike."""
        faults = self.group.faults
        if self.errors or any(fault.kind != "setup" for fault in faults):
            return  # a worker is leaving the group
        fault, age = next(iter(faults), None), time.monotonic() - self.group.first_fault_at
        if problem := find_setup_failure(ranks, self.plan.count, fault, age, self.workers.connect_seconds):
            raise RaywakeError(problem) if self._number == 1 else WorkersLost(problem)

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self.channel, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            if self.signals.received:  # it went to the whole process group, Ray included
                raise Interrupted(self.signals.received) from None
            raise RaywakeError(f"Ray has stopped: {last_line(error)} The same command resumes.") from None
