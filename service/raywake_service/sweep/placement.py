"""Where a sweep's trials train, what each reserves, and how many run at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from raywake.config.schema import WorkersConfig
from raywake_service.cluster.resources import Node, choose_resources
from raywake_service.cluster.scaling_policy import OneMachine
from raywake_service.processes import local_gpus, usable_cores

DRIVER_ONLY = {"memory": float(2**20)}  # Tune needs some resource, and a part of a CPU would cost a whole one
UNLIMITED = 2**20


@dataclass(frozen=True)
class Placement:
    overrides: list[str]  # each trial's keys under `workers`
    bundle: dict[str, float]  # what a trial's actor reserves. Any workers of Ray Train reserve their own.
    concurrent: int
    cpus: int  # that all of them need together


def on_this_machine(workers: WorkersConfig, concurrent: int | None) -> Placement:
    own = _for_a_trial(workers)
    gpu = bool(OneMachine(own).chosen.bundle["GPU"])  # this refuses GPUs that are not there
    slots = local_gpus() if gpu else usable_cores() // (own.threads or 1)
    if gpu and concurrent:
        concurrent = min(concurrent, slots // own.fewest)
    return _placement(own, gpu, {"CPU": own.threads or 1, "GPU": int(gpu)}, concurrent or slots // own.most)


def on_a_cluster(workers: WorkersConfig, concurrent: int | None, nodes: Sequence[Node]) -> Placement:
    """By default, as many as the nodes fit now. One CPU stays free for Ray Data."""
    own = _for_a_trial(workers)
    resources = choose_resources(own, nodes)
    unlimited = own.model_copy(update={"count": UNLIMITED, "gpu": resources.gpu})
    slots = choose_resources(unlimited, nodes, spare_cpus=1).max_workers_that_fit(nodes)
    return _placement(own, resources.gpu, resources.bundle, concurrent or slots // own.most)


def _for_a_trial(workers: WorkersConfig) -> WorkersConfig:
    """Unless the config counts its workers, a trial trains in its actor, and so has none to start."""
    count = workers.count
    if count in ("auto", 0):
        count = 1 if workers.labels else 0  # only Ray Train's workers are placed by labels
    return workers.model_copy(update={"count": count, "threads": workers.threads or 1})


def _placement(workers: WorkersConfig, gpu: bool, bundle: dict[str, float], concurrent: int) -> Placement:
    overrides = [f"workers.count={workers.count}", f"workers.threads={workers.threads}"]
    concurrent = max(1, concurrent)
    return Placement(
        [*overrides, f"workers.gpu={str(gpu).lower()}"],
        {name: amount for name, amount in bundle.items() if amount} if workers.in_process else DRIVER_ONLY,
        concurrent,
        concurrent * workers.most * (workers.threads or 1),
    )
