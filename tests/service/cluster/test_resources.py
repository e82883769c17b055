"""How many workers fit on some nodes, what is said when too few do, and which rank is called stuck."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raywake.config.schema import WorkersConfig
from raywake.events import Heartbeat, WorkerStatus
from raywake_service.cluster import scaling_policy, shared_cluster
from raywake_service.cluster.resources import Node, WorkerResources, choose_resources
from raywake_service.launch.watchdog import find_stall


def node(name, cpus, gpus=0, used=0, labels=None, **more):
    total = {"CPU": cpus, "GPU": gpus, **more}
    return Node(name, name, total, total | {"CPU": cpus - used}, labels or {})


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.booleans(),
    st.integers(0, 1),
    st.sampled_from(["pack", "spread", "strict_pack", "strict_spread"]),
)
def test_room_is_the_largest_placement_that_a_search_finds(sizes, threads, gpu, spare, placement):
    def fits(counts):
        rule = {"strict_pack": sum(map(bool, counts)) <= 1, "strict_spread": max(counts) <= 1}.get(
            placement, True
        )
        each = all(
            n * threads <= cpus and n * gpu <= gpus for n, (cpus, gpus) in zip(counts, sizes, strict=True)
        )
        return rule and each and sum(counts) * threads + spare <= sum(cpus for cpus, _ in sizes)

    best = max(map(sum, filter(fits, itertools.product(range(7), repeat=len(sizes)))), default=0)
    demand = WorkerResources(WorkersConfig(count=[1, 99], threads=threads, placement=placement), gpu, spare)
    assert (
        demand.max_workers_that_fit([node(str(number), *size) for number, size in enumerate(sizes)]) == best
    )


def test_room_counts_our_own_workers_as_free_and_others_as_not():
    nodes, demand = (
        [node("a", 2, used=2), node("b", 4, used=3)],
        WorkerResources(WorkersConfig(count=[1, 5]), False),
    )
    assert [
        demand.max_workers_that_fit(nodes),
        demand.max_workers_that_fit(nodes, True),
        demand.max_workers_that_fit(nodes, True, ["a", "a"]),
    ] == [5, 1, 3]


@pytest.mark.parametrize(("count", "gpu"), [(2, True), ([2, 8], True), (3, False)])
def test_auto_takes_gpus_if_the_fewest_workers_get_one_each(count, gpu):
    assert choose_resources(WorkersConfig(count=count), [node("a", 8, 2)]).gpu == gpu


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpu": True, "count": 3}, "workers.gpu: 3 workers need a GPU each, but the cluster has 2"),
        ({"accelerator_type": "H100"}, "has no H100. Choose from: T4"),
        ({"labels": {"zone": "c"}}, "workers.labels: no node of the cluster has zone=c"),
        (
            {"labels": {"zone": "b"}, "threads": 3},
            "6 CPUs, but the nodes with those labels have 4",
        ),
        ({"memory": "9GB"}, "18GB of memory, but the cluster has 8GB .* or workers.memory"),
        ({"resources": {"nvme": 1}}, "2 of nvme, but the cluster has 0 of nvme"),
        ({"threads": 5, "count": 1, "gpu": False}, "1 worker needs 5 CPUs each, and the nodes .* fit 0"),
    ],
)
def test_a_shortfall_names_the_key_and_the_figures(keys, message):
    nodes = [node("a", 4, 2, memory=2**33, **{"accelerator_type:T4": 1}), node("b", 4, labels={"zone": "b"})]
    demand = choose_resources(
        WorkersConfig(**{"gpu": "auto" if "accelerator_type" in keys else False} | keys), nodes
    )
    assert demand.max_workers_that_fit(nodes) < demand.workers.fewest
    assert re.search(message, demand.shortfall(nodes))


@pytest.mark.parametrize(
    ("keys", "loaders", "spare", "nodes", "cpus"),
    [
        ({}, 0, 0, [node("a", 16)], 1),
        ({"threads": 2}, 3, 0, [node("a", 16)], 5),
        ({}, 8, 0, [node("a", 8)], 3),  # one stays free
        ({}, 8, 0, [node("a", 16, used=11)], 2),
        ({}, 8, 0, [node("a", 2)], 1),
        ({}, 0, 0, [node("a", 40, 4)], 4),
        ({"threads": 2}, 0, 0, [node("a", 40, 4)], 2),
        ({}, 0, 1, [node("a", 40, 4)], 1),  # Ray Data does the loading
        ({}, 6, 0, [node("head", 0), node("a", 40, 4)], 7),
        ({}, 16, 0, [node("a", 40, 4)], 10),  # the other two GPUs keep their share
        ({}, 0, 0, [node("a", 4, 8)], 1),
    ],
)
def test_workers_reserve_cpus_for_loading_where_there_are_any(keys, loaders, spare, nodes, cpus):
    least = choose_resources(WorkersConfig(count=2, **keys), nodes, spare)
    assert least.with_cpus_for_loading(loaders, 2, nodes).bundle["CPU"] == cpus


@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=3),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
    st.integers(0, 1),
    st.integers(0, 8),
    st.integers(1, 4),
)
def test_cpus_for_loading_never_cost_a_worker(sizes, threads, gpu, spare, loaders, most):
    nodes = [node(str(number), *size) for number, size in enumerate(sizes)]
    least = WorkerResources(WorkersConfig(count=[1, most], threads=threads), gpu, spare)
    count = least.max_workers_that_fit(nodes)
    assert least.with_cpus_for_loading(loaders, count, nodes).max_workers_that_fit(nodes) == count


def test_cpus_for_loading_change_neither_torchs_threads_nor_the_room_to_grow(monkeypatch):
    present, said = [Node("a", "a", {"CPU": 4, "nvme": 2}, {"CPU": 4, "nvme": 1})], []
    monkeypatch.setattr(shared_cluster.nodes, "live_nodes", lambda: present)
    monkeypatch.setattr(shared_cluster.nodes.AutoscalerRequest, "renew", lambda *_: None)
    monkeypatch.setattr(shared_cluster, "draining_nodes", set)
    monkeypatch.setattr(shared_cluster, "STEADY_SECONDS", 0)
    monkeypatch.setattr(shared_cluster, "RELEASE_SECONDS", 0)
    workers = WorkersConfig(count=[1, 2], resources={"nvme": 1})
    policy = shared_cluster.SharedCluster(workers, 8, said.append)
    plan = policy.plan(1, lambda: None)
    assert (plan.count, plan.threads, plan.bundle["CPU"]) == (1, 1, 3)
    assert "has 3 CPUs for each worker" in said[-1].text
    present[0] = Node("a", "a", {"CPU": 4, "nvme": 2}, {"CPU": 1, "nvme": 1})  # the other job has ended
    assert policy.reason_to_pause(["a"]) == "There is room for 2 workers"


def heard(*ranks):
    return [
        WorkerStatus(Heartbeat(rank, "n", f"host{rank}", count, f"line {rank}"), *ages)
        for rank, (count, *ages) in enumerate(ranks)
    ]


def test_the_stuck_rank_is_the_one_that_is_behind_or_silent():
    assert find_stall(heard((8, 0, 40), (7, 0, 41), (8, 0, 40)), 30).endswith(
        ": rank 1 on host1 is stuck at line 1. Rank 0 waits at line 0."
    )
    assert "rank 0 on host0 is stuck, and its process does not answer" in find_stall(
        heard((8, 40, 40), (8, 0, 40)), 30
    )
    assert find_stall(heard((8, 0, 10), (7, 0, 41)), 30) is None  # it has not waited that long
    assert find_stall(heard((8, 0, 99), (8, 0, 99)), 30) is None  # nobody waits: all are busy


@pytest.mark.parametrize(
    ("gpus", "keys", "expected"),
    [
        (0, {}, (2, 0)),
        (1, {}, (1, 1)),
        (8, {}, (8, 1)),
        (8, {"count": 2}, (2, 1)),
        (8, {"gpu": False}, (2, 0)),
    ],
)
def test_with_no_count_a_run_takes_all_of_the_machines_gpus(monkeypatch, gpus, keys, expected):
    monkeypatch.setattr(scaling_policy, "local_gpus", lambda: gpus)
    plan = scaling_policy.OneMachine(WorkersConfig(**keys)).chosen
    assert (plan.count, plan.bundle["GPU"]) == expected
