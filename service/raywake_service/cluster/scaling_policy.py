"""Decides how many workers to start and where, and when running workers should make way for others."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from raywake.config.schema import WorkersConfig
from raywake.errors import InputError, RaywakeError
from raywake.events import Message
from raywake_service.cluster import nodes
from raywake_service.cluster.resources import Node, WorkerResources, choose_resources
from raywake_service.processes import local_gpus, usable_cores

AUTOSCALER_SECONDS = 20  # for one to answer a request
REPLACEMENT_SECONDS = 900  # for lost nodes to come back
RELEASE_SECONDS = 5  # for the last workers' resources to show as free
STEADY_SECONDS = 10  # before growing: nodes come in groups, and each change restarts the workers
_FOR_CLUSTERS = {"memory", "resources", "accelerator_type", "labels", "placement"}

Emit = Callable[[Message], None]


@dataclass(frozen=True)
class WorkerPlan:
    count: int
    threads: int
    bundle: dict[str, float]
    selector: dict[str, str] = field(default_factory=dict)
    placement: str = "pack"


class ScalingPolicy(Protocol):
    def plan(self, spare_cpus: int, check: Callable[[], None]) -> WorkerPlan:
        """Waits until there is room. `check` raises if the wait should end."""

    def reason_to_pause(self, ours: Sequence[str]) -> str | None:
        """Given each running worker's node: why they should save and make way, if they should."""

    def lost(self, doubtful: Sequence[str]) -> bool:
        """Whether one of these nodes has gone. It is then avoided."""

    def starves(self, count: int) -> bool:
        """Whether so many workers leave Ray Data no CPU."""

    def close(self) -> None: ...


class OneMachine:
    """A private Ray, which declares as many CPUs as its workers need."""

    def __init__(self, workers: WorkersConfig) -> None:
        self._gpus, cores = local_gpus(), usable_cores()
        if workers.count == "auto" and self._gpus and workers.gpu is not False:
            workers = workers.model_copy(update={"count": self._gpus})
        self._workers = workers
        gpu = workers.gpu is True or (workers.gpu == "auto" and self._gpus >= workers.fewest)
        if gpu and self._gpus < workers.fewest:
            here = Node("", "", {"GPU": self._gpus}, {}, workers.labels)
            raise InputError(
                WorkerResources(workers.model_copy(update={"accelerator_type": None}), True).shortfall(
                    [here], "this machine"
                )
            )
        count = max(workers.fewest, min(workers.most, self._gpus if gpu else cores // (workers.threads or 1)))
        self.chosen = WorkerPlan(
            count, workers.threads or max(1, cores // count), {"CPU": 1, "GPU": int(gpu)}
        )

    def advise(self, emit: Emit) -> None:
        workers = self._workers
        if workers.gpu == "auto" and self._gpus and not self.chosen.bundle["GPU"]:
            emit(Message(f"Training on CPUs: {workers.fewest} workers, but {self._gpus} GPUs.", warning=True))
        for key in sorted(_FOR_CLUSTERS & workers.model_dump(exclude_defaults=True).keys()):
            emit(Message(f"workers.{key} is for clusters, and has no effect here.", warning=True))

    def plan(self, spare_cpus: int, check: Callable[[], None]) -> WorkerPlan:
        return self.chosen

    def reason_to_pause(self, ours: Sequence[str]) -> None:
        return None

    def lost(self, doubtful: Sequence[str]) -> bool:
        return False

    def starves(self, count: int) -> bool:
        return False

    def close(self) -> None:
        pass


class SharedCluster:
    """Ray must be connected."""

    def __init__(self, workers: WorkersConfig, emit: Emit) -> None:
        self._workers, self._emit, self._request = workers, emit, nodes.AutoscalerRequest()
        present = nodes.live_nodes()
        self.resources = choose_resources(workers, present)
        gpus = sum(node.total.get("GPU", 0) for node in present)
        if workers.gpu == "auto" and gpus and not self.resources.gpu:
            emit(Message(f"Training on CPUs: {workers.fewest} workers, but {gpus:g} GPUs.", warning=True))
        self._lost: set[str] = set()
        self._has_started = False
        self._room, self._room_since = 0, 0.0

    def plan(self, spare_cpus: int, check: Callable[[], None]) -> WorkerPlan:
        self.resources = replace(self.resources, spare_cpus=spare_cpus)
        workers, resources, said = self._workers, self.resources, None
        self._request.withdraw()
        began = hopeful = time.monotonic()
        while True:
            usable, avoided = self._usable_nodes()
            free, whole, now = (
                resources.max_workers_that_fit(usable, free=True),
                resources.max_workers_that_fit(usable),
                time.monotonic(),
            )
            if free >= workers.fewest and (free == whole or now - began > RELEASE_SECONDS):
                break
            self._request.renew(resources, workers.most - free, nodes.live_nodes())
            problem = resources.shortfall(usable) if whole < workers.fewest else None
            if workers.wait_seconds is None and (problem is None or nodes.nodes_are_coming()):
                hopeful = now
            if free < workers.fewest and now - hopeful >= self._seconds_to_wait(problem):
                raise self._refusal(problem)
            reason = (problem or "Other jobs are using it").partition(". ")[0].rstrip(".")
            if reason != said and (problem or now - began > RELEASE_SECONDS):
                said = reason
                self._emit(Message(f"Waiting for room on the cluster. {reason}."))
            check()
            time.sleep(0.5)
        self._request.withdraw()
        self._has_started, self._room = True, 0
        return WorkerPlan(
            free,
            workers.threads or 1,
            resources.bundle,
            nodes.selector(resources, avoided),
            workers.placement,
        )

    def reason_to_pause(self, ours: Sequence[str]) -> str | None:
        if leaving := nodes.draining().intersection(ours):
            hosts = sorted(
                {f"{node.host} (node {node.id[:8]})" for node in nodes.live_nodes() if node.id in leaving}
            )
            return f"Preemption notice for {', '.join(hosts) or 'a node'}"
        if len(ours) == self._workers.most:
            return None
        room, now = (
            self.resources.max_workers_that_fit(self._usable_nodes()[0], free=True, ours=ours),
            time.monotonic(),
        )
        self._request.renew(self.resources, self._workers.most - max(room, len(ours)), nodes.live_nodes())
        if room != self._room:
            self._room, self._room_since = room, now
        is_steady = now - self._room_since >= STEADY_SECONDS
        return f"There is room for {room} workers" if room > len(ours) and is_steady else None

    def lost(self, doubtful: Sequence[str]) -> bool:
        self._lost |= (gone := nodes.unreachable(set(doubtful)))
        return bool(gone)

    def starves(self, count: int) -> bool:
        if not self.resources.spare_cpus:
            return False
        cpus = sum(node.total.get("CPU", 0) for node in self._usable_nodes()[0])
        return cpus - count * self.resources.bundle["CPU"] < self.resources.spare_cpus

    def close(self) -> None:
        self._request.withdraw()

    def _usable_nodes(self) -> tuple[list[Node], set[str]]:
        """The nodes that can be used, and the ids of those that Ray might use and should not."""
        self._lost = nodes.unreachable(self._lost)
        avoided = self._lost | nodes.draining()
        return [node for node in nodes.live_nodes() if node.id not in avoided], avoided

    def _seconds_to_wait(self, problem: str | None) -> float:
        if (seconds := self._workers.wait_seconds) is not None:
            return seconds if problem else max(seconds, RELEASE_SECONDS)
        return REPLACEMENT_SECONDS if self._has_started else AUTOSCALER_SECONDS

    def _refusal(self, problem: str | None) -> RaywakeError:
        if problem is None:
            return RaywakeError(
                "workers.wait_seconds: other jobs still hold the cluster. Raise it, or try later."
            )
        if self._has_started:
            return RaywakeError(f"Lost nodes were not replaced. {problem} The same command resumes.")
        return InputError(f"{problem} To wait for nodes, set workers.wait_seconds.")
