"""What a worker needs, and how many workers fit on a set of nodes. Plain arithmetic, with no Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from raywake.config.schema import WorkersConfig
from raywake.sizes import format_size, parse_size

ACCELERATOR = "accelerator_type:"  # starts the name of the resource by which Ray marks a kind of GPU
GPU_WORKER_CPUS = 4  # for the loop, and the threads that upload batches, serve NCCL and write checkpoints
Resources = Mapping[str, float]


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    total: Resources
    free: Resources
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerResources:
    workers: WorkersConfig
    gpu: bool
    spare_cpus: int = 0  # Ray Data would wait for ever if the workers held every CPU
    extra_cpus: int = 0  # that each worker reserves beyond those for torch's threads

    @property
    def bundle(self) -> dict[str, float]:
        """What each worker reserves."""
        workers = self.workers
        bundle = {"CPU": (workers.threads or 1) + self.extra_cpus, "GPU": int(self.gpu), **workers.resources}
        bundle["memory"] = parse_size(workers.memory, "workers.memory") if workers.memory else 0
        if workers.accelerator_type:
            bundle[ACCELERATOR + workers.accelerator_type] = 0.001
        return {name: amount for name, amount in bundle.items() if amount}

    def max_workers_that_fit(
        self, nodes: Sequence[Node], free: bool = False, ours: Sequence[str] = ()
    ) -> int:
        """How many workers the nodes could hold. With `free`, beside what others are using.

        `ours` has the node of each worker of this job, whose resources count as free.
        """
        held, bundle, slots = Counter(ours), self.bundle, []
        for node in filter(self.suits, nodes):
            there = node.free if free else node.total
            slots.append(held[node.id] + min(int(there.get(k, 0) / v + 1e-6) for k, v in bundle.items()))
        placed = {"strict_pack": max(slots, default=0), "strict_spread": sum(map(bool, slots))}
        cpus = sum((node.free if free else node.total).get("CPU", 0) for node in nodes)
        by_cpus = len(ours) + int((cpus - self.spare_cpus) // bundle["CPU"])
        return max(0, min(placed.get(self.workers.placement, sum(slots)), by_cpus, self.workers.most))

    def with_cpus_for_loading(
        self, loader_workers: int, count: int, nodes: Sequence[Node]
    ) -> "WorkerResources":
        """With a CPU more for each loader worker, as far as `count` workers still fit into what is free.

        A GPU worker stays within its GPU's share of a node's CPUs, so that the other GPUs can still be used.
        """
        threads = self.workers.threads or 1
        wanted = threads + loader_workers
        if self.gpu:
            if self.workers.threads is None and not self.spare_cpus:  # Ray Data makes better use of them
                wanted = max(wanted, GPU_WORKER_CPUS)
            hosts = [node.total for node in filter(self.suits, nodes) if self._fits_on(node)]
            wanted = min([wanted, *(int(total["CPU"] // total["GPU"]) for total in hosts)])
        for extra in range(wanted - threads, 0, -1):
            # One CPU stays free, for any Ray tasks that the job's own code starts.
            if replace(self, extra_cpus=extra, spare_cpus=1).max_workers_that_fit(nodes, free=True) >= count:
                return replace(self, extra_cpus=extra)
        return self

    def _fits_on(self, node: Node) -> bool:
        return all(node.total.get(name, 0) >= amount for name, amount in self.bundle.items())

    def suits(self, node: Node) -> bool:
        return self.workers.labels.items() <= node.labels.items()

    def shortfall(self, nodes: Sequence[Node], place: str = "the cluster") -> str:
        """Why the nodes cannot hold the fewest workers: the key, the figures and the fix."""
        workers, count = self.workers, self.workers.fewest
        suited = list(filter(self.suits, nodes))
        if not suited:
            wanted = ", ".join(f"{key}={value}" for key, value in workers.labels.items())
            return f"workers.labels: no node of {place} has {wanted}. `ray list nodes` shows their labels."
        total = sum((Counter(node.total) for node in suited), Counter[str]())
        need = f"{count} workers need" if count > 1 else "1 worker needs"
        has = "the nodes with those labels have" if workers.labels else f"{place} has"
        if workers.accelerator_type and not total[ACCELERATOR + workers.accelerator_type]:
            kinds = sorted(name.removeprefix(ACCELERATOR) for name in total if name.startswith(ACCELERATOR))
            fix = (
                f"Choose from: {', '.join(kinds)}."
                if kinds
                else "It lists no type of GPU, so leave the key out."
            )
            return f"workers.accelerator_type: {place} has no {workers.accelerator_type}. {fix}"
        if self.gpu and total["GPU"] < count:
            fix = "Lower workers.count, or set" if total["GPU"] else "To train on CPUs, set"
            each_has = "a GPU each" if count > 1 else "a GPU"
            problem = f"{need} {each_has}, but {has} {total['GPU']:g}"
            return f"workers.gpu: {problem}. {fix} workers.gpu=false."
        for name, each in self.bundle.items():
            spare = self.spare_cpus if name == "CPU" else 0
            needed = each * count + spare
            if total[name] < needed:
                key = {"CPU": "threads", "memory": "memory"}.get(name, "resources")
                aside = ", one of them for Ray Data" if spare else ""
                return (
                    f"workers.count: {need} {_amount(name, needed)}{aside}, but {has} "
                    f"{_amount(name, total[name])}. Lower workers.count or workers.{key}."
                )
        each_one = ", ".join(_amount(name, amount) for name, amount in self.bundle.items())
        strict = (
            f" under workers.placement={workers.placement}" if workers.placement.startswith("strict") else ""
        )
        fitting = self.max_workers_that_fit(nodes)
        return (
            f"workers.count: {need} {each_one} each, and the nodes of {place} fit {fitting} such "
            f"workers{strict}. Lower workers.count, or what each worker asks for."
        )


def _amount(name: str, amount: float) -> str:
    if name.startswith(ACCELERATOR):
        return f"of type {name.removeprefix(ACCELERATOR)}"
    if name == "memory":
        return f"{format_size(round(amount))} of memory"
    if name in ("CPU", "GPU"):
        return f"1 {name}" if amount == 1 else f"{amount:g} {name}s"
    return f"{amount:g} of {name}"


def choose_resources(workers: WorkersConfig, nodes: Sequence[Node], spare_cpus: int = 0) -> WorkerResources:
    """With `gpu: auto`, GPUs if the nodes have enough of them."""
    with_gpus = WorkerResources(workers, True, spare_cpus)
    if workers.gpu == "auto" and not workers.accelerator_type:
        gpus = sum(node.total.get("GPU", 0) for node in nodes if with_gpus.suits(node))
        return WorkerResources(workers, gpus >= workers.fewest, spare_cpus)
    return WorkerResources(workers, workers.gpu is not False, spare_cpus)
