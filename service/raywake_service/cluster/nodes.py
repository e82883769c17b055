"""A shared cluster's nodes as the driver sees them: which can be used, and asking for more."""

import socket
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group

from raywake_service.cluster.resources import Node, WorkerResources
from raywake_service.ray_internals.cluster_state import free_resources

PING_SECONDS = 3
MOST_ASKED = 64  # workers at a time
NODE_ID = "ray.io/node-id"


def live_nodes() -> list[Node]:
    free = free_resources()
    return [
        Node(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["Resources"],
            free.get(node["NodeID"], {}),
            node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def driver_node() -> str:
    return ray.get_runtime_context().get_node_id()


def beside_driver(kind: type, **options: Any) -> Any:
    """An actor class that reserves nothing, and that no loss of another node can take away."""
    here = {NODE_ID: driver_node()}
    return ray.remote(num_cpus=0, label_selector=here, **options)(kind)


def unreachable(ids: Collection[str]) -> set[str]:
    """The nodes that Ray takes for alive and that do not answer. Ray needs up to a minute to notice."""

    def answers(node: dict[str, Any]) -> bool:
        with suppress(OSError):
            socket.create_connection(
                (node["NodeManagerAddress"], node["NodeManagerPort"]), PING_SECONDS
            ).close()
            return True
        return False

    listed = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] in ids] if ids else []
    with ThreadPoolExecutor(64) as pool:
        return {node["NodeID"] for node, up in zip(listed, pool.map(answers, listed), strict=True) if not up}


def selector(resources: WorkerResources, avoided: Collection[str]) -> dict[str, str]:
    return resources.workers.labels | ({NODE_ID: f"!in({','.join(sorted(avoided))})"} if avoided else {})


class AutoscalerRequest:
    """Asks an autoscaler for more nodes, through placement groups that exclude the present ones.

    There is one for each worker, since an autoscaler grants a single request whole or not at all.
    """

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._asked: object = None

    def renew(self, resources: WorkerResources, missing: int, present: Sequence[Node]) -> None:
        ids = {node.id for node in present}
        if (missing, ids) == self._asked:
            return
        self.withdraw()  # a new node has taken some, and they hold its resources
        self._asked, sizes = (missing, ids), [1] * min(missing, MOST_ASKED)
        if sizes and resources.workers.placement == "strict_pack":
            sizes = (
                [resources.workers.fewest]
                if resources.max_workers_that_fit(present) < resources.workers.fewest
                else []
            )
        self._groups = [
            placement_group(
                [resources.bundle] * size,
                "STRICT_PACK",
                bundle_label_selector=[selector(resources, ids)] * size,
            )
            for size in sizes
        ]

    def withdraw(self) -> None:
        groups, self._groups, self._asked = self._groups, [], None
        for group in groups:
            remove_placement_group(group)
