"""A shared cluster's nodes as the driver sees them: which can be used, and asking for more."""

import json
import socket
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.state import state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, remove_placement_group

from raywake_service.cluster.resources import Node, WorkerResources

PING_SECONDS = 3
MOST_ASKED = 64  # workers at a time
NODE_ID = "ray.io/node-id"


def live_nodes() -> list[Node]:
    free = state.available_resources_per_node()
    return [
        Node(id_, node["NodeManagerHostname"], node["Resources"], free.get(id_, {}), node["Labels"])
        for node in ray.nodes()
        if node["Alive"] and (id_ := node["NodeID"])
    ]


def draining() -> set[str]:
    """Nodes that have had a notice of preemption, or that are being shut down."""
    return set(state.get_draining_nodes())


def unreachable(ids: Collection[str]) -> set[str]:
    """Those that Ray takes for alive and that do not answer. Ray needs up to a minute to find that out."""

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


def nodes_are_coming() -> bool:
    """Whether an autoscaler, of either version, is starting some."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    older = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    report = older.get("autoscaler_report", {})
    pending = (
        status.pending_launches,
        status.pending_nodes,
        report.get("pending_launches"),
        report.get("pending_nodes"),
    )
    return any(pending)


def selector(resources: WorkerResources, avoided: Collection[str]) -> dict[str, str]:
    return resources.workers.labels | ({NODE_ID: f"!in({','.join(sorted(avoided))})"} if avoided else {})


class AutoscalerRequest:
    """Asks an autoscaler for room, through placement groups that no present node may take.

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
