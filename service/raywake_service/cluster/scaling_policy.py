"""Decides how many workers to start and where, and when running workers should make way for others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from raywake.config.schema import WorkersConfig
from raywake.errors import InputError
from raywake.events import Emit, Message
from raywake_service.cluster.resources import Node, WorkerResources
from raywake_service.processes import local_gpus, usable_cores

_FOR_CLUSTERS = {"memory", "resources", "accelerator_type", "labels", "placement"}


@dataclass(frozen=True)
class WorkerPlan:
    count: int
    threads: int
    bundle: dict[str, float]
    selector: dict[str, str] = field(default_factory=dict)
    placement: str = "pack"


class ScalingPolicy(Protocol):
    def plan(self, spare_cpus: int, check: Callable[[], None]) -> WorkerPlan:
        """Wait until the workers fit. `check` raises if the wait should end."""

    def reason_to_pause(self, ours: Sequence[str]) -> str | None:
        """Given each running worker's node: why they should save and make way, if they should."""

    def lost(self, doubtful: Sequence[str]) -> bool:
        """Whether one of these nodes has gone. It is then avoided."""

    def starves(self, count: int) -> bool:
        """Whether so many workers leave Ray Data no CPU."""

    def close(self) -> None: ...


class OneMachine:
    """Workers on this machine. A private Ray declares as many CPUs as they need."""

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
