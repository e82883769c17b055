"""The scaling policy for a cluster whose nodes come and go, and that other jobs use too."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from raywake.config.schema import WorkersConfig
from raywake.errors import InputError, RaywakeError, counted
from raywake.events import Emit, Message
from raywake_service.cluster import nodes
from raywake_service.cluster.resources import Node, choose_resources
from raywake_service.cluster.scaling_policy import WorkerPlan
from raywake_service.ray_internals.cluster_state import draining_nodes, nodes_are_coming

AUTOSCALER_SECONDS = 20  # for one to answer a request
REPLACEMENT_SECONDS = 900  # for lost nodes to come back
RELEASE_SECONDS = 5  # for the last workers' resources to show as free
STEADY_SECONDS = 10  # before growing: nodes come in groups, and each change restarts the workers


def _leaving(ours: Sequence[str]) -> set[str]:
    """The nodes that are shutting down, of these and the driver's."""
    draining = draining_nodes()
    return draining and draining & {*ours, nodes.driver_node()}


class SharedCluster:
    """Ray must be connected."""

    def __init__(self, workers: WorkersConfig, loader_workers: int, emit: Emit) -> None:
        self._workers, self._emit, self._request = workers, emit, nodes.AutoscalerRequest()
        present = nodes.live_nodes()
        self.resources = choose_resources(workers, present)
        gpus = sum(node.total.get("GPU", 0) for node in present)
        if workers.gpu == "auto" and gpus and not self.resources.gpu:
            emit(Message(f"Training on CPUs: {workers.fewest} workers, but {gpus:g} GPUs.", warning=True))
        self._loader_workers = loader_workers
        self._reserved = self.resources  # by each running worker; `resources` is the least that one needs
        self._lost: set[str] = set()
        self._has_started = False
        self._room, self._room_since = 0, 0.0

    def plan(self, spare_cpus: int, check: Callable[[], None]) -> WorkerPlan:
        self.resources = replace(self.resources, spare_cpus=spare_cpus)
        workers, resources, said = self._workers, self.resources, None
        self._request.withdraw()
        began = hopeful = time.monotonic()
        while True:
            if _leaving([]):  # ending now leaves the time to store the run's record and log
                raise RaywakeError("The driver's node is shutting down. The same command resumes.")
            usable, avoided = self._usable_nodes()
            free = resources.max_workers_that_fit(usable, free=True)
            whole = resources.max_workers_that_fit(usable)
            now = time.monotonic()
            if free >= workers.fewest and (free == whole or now - began > RELEASE_SECONDS):
                break
            self._request.renew(resources, workers.most - free, nodes.live_nodes())
            problem = resources.shortfall(usable) if whole < workers.fewest else None
            if workers.wait_seconds is None and (problem is None or nodes_are_coming()):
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
        self._reserved = resources.with_cpus_for_loading(self._loader_workers, free, usable)
        self._advise_on_cpus()
        return WorkerPlan(
            free,
            workers.threads or 1,
            self._reserved.bundle,
            nodes.selector(resources, avoided),
            workers.placement,
        )

    def reason_to_pause(self, ours: Sequence[str]) -> str | None:
        if leaving := _leaving(ours):
            hosts = sorted(
                {f"{node.host} (node {node.id[:8]})" for node in nodes.live_nodes() if node.id in leaving}
            )
            return f"Preemption notice for {', '.join(hosts) or 'a node'}"
        if len(ours) == self._workers.most:
            return None
        usable = [self._without_extra_cpus(node, ours) for node in self._usable_nodes()[0]]
        room = self.resources.max_workers_that_fit(usable, free=True, ours=ours)
        now = time.monotonic()
        self._request.renew(self.resources, self._workers.most - max(room, len(ours)), nodes.live_nodes())
        if room != self._room:
            self._room, self._room_since = room, now
        is_steady = now - self._room_since >= STEADY_SECONDS
        return f"There is room for {room} workers" if room > len(ours) and is_steady else None

    def lost(self, doubtful: Sequence[str]) -> bool:
        gone = nodes.unreachable(set(doubtful))
        self._lost |= gone
        return bool(gone)

    def starves(self, count: int) -> bool:
        if not self.resources.spare_cpus:
            return False
        cpus = sum(node.total.get("CPU", 0) for node in self._usable_nodes()[0])
        return cpus - count * self._reserved.bundle["CPU"] < self.resources.spare_cpus

    def close(self) -> None:
        self._request.withdraw()

    def _advise_on_cpus(self) -> None:
        if self._reserved.extra_cpus < self._loader_workers:
            cpus = counted(int(self._reserved.bundle["CPU"]), "CPU")
            problem = f"The cluster has {cpus} for each worker, which its loader workers will share with it"
            self._emit(Message(f"{problem} (data.loader_workers={self._loader_workers}).", warning=True))

    def _without_extra_cpus(self, node: Node, ours: Sequence[str]) -> Node:
        """The node as if our workers held only what they need, since they would yield the rest to more."""
        extra = self._reserved.extra_cpus * ours.count(node.id)
        return replace(node, free={**node.free, "CPU": node.free.get("CPU", 0) + extra})

    def _usable_nodes(self) -> tuple[list[Node], set[str]]:
        """The nodes that can be used, and the ids of those that Ray might use and should not."""
        self._lost = nodes.unreachable(self._lost)
        avoided = self._lost | draining_nodes()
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
        if self._workers.accelerator_type or self._workers.labels:
            problem += " An autoscaler starts such nodes only if their group declares the type or labels."
        return InputError(f"{problem} To wait for nodes, set workers.wait_seconds.")
