"""What Ray knows of a cluster's nodes and offers through no public call."""

import json

import ray
from ray._private import ray_constants
from ray._private.state import state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get


def free_resources() -> dict[str, dict[str, float]]:
    """What is not in use on each node, by the node's id."""
    return state.available_resources_per_node()


def draining_nodes() -> set[str]:
    """The ids of the nodes that have had a notice of preemption, or that are being shut down."""
    return set(state.get_draining_nodes())


def nodes_are_coming() -> bool:
    """Whether an autoscaler, of either version, is starting nodes."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    first_version = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    report = first_version.get("autoscaler_report", {})
    pending = (
        status.pending_launches,
        status.pending_nodes,
        report.get("pending_launches"),
        report.get("pending_nodes"),
    )
    return any(pending)
