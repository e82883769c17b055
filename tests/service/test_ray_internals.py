"""Ray's private names: where they may be used, which they are, and that this Ray has them."""

import ast
import re
from contextlib import ExitStack
from pkgutil import resolve_name

import pytest

from harness import REPOSITORY
from raywake_service.ray_internals import startup

REQUIRED = {
    "ray._private.ray_constants",
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
    "ray._private.runtime_env.packaging",
    "ray._private.services.ConsolePopen",
    "ray._private.state.state",
    "ray._private.utils.set_sigterm_handler",
    "ray._private.workers.setup_worker",
    "ray._raylet.Config",
    "ray.autoscaler.v2.sdk.get_cluster_status",
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.dashboard_sdk.SubmissionClient",
    "ray.experimental.internal_kv._internal_kv_get",
    "ray.train.v2._internal.constants.get_env_vars_to_propagate",
    "ray.train.v2._internal.exceptions.WorkerGroupStartupFailedError",
    "ray.train.v2._internal.exceptions.WorkerGroupStartupTimeoutError",
    "ray.train.v2._internal.exceptions.WorkerHealthCheckFailedError",
    "ray.train.v2._internal.exceptions.WorkerHealthCheckTimeoutError",
    "ray.train.v2._internal.execution.context.get_train_context",
    "ray.train.v2._internal.execution.controller.TrainController",
    "ray.train.v2._internal.execution.training_report._TrainingReport",
}
SAVE_TIME = {
    "ray._private.node.Node.start_api_server",
    "ray._private.node.Node.start_monitor",
    "ray._private.ray_constants.SETUP_WORKER_FILENAME",
    "ray._private.utils.get_dashboard_dependency_error",
}
# Methods that are called or overridden. An override of one that has gone would do nothing, in silence.
MEMBERS = {
    "ray._private.ray_constants": ["DEBUG_AUTOSCALING_STATUS"],
    "ray._private.state.state": ["available_resources_per_node", "get_draining_nodes"],
    "ray._raylet.Config": ["initialize"],
    "ray.data._internal.execution.interfaces.RefBundle": ["block_refs", "metadata"],
    "ray.data._internal.execution.streaming_executor.StreamingExecutor": [
        "set_external_consumer_bytes",
        "shutdown",
    ],
    "ray.data.DataIterator": ["_to_ref_bundle_iterator"],
    "ray.data.Dataset": ["iter_internal_ref_bundles"],
    "ray.data.block": ["BlockAccessor", "BlockMetadata"],
    "ray.job_submission.JobSubmissionClient": ["_do_request", "_raise_error", "_upload_package_if_needed"],
    "ray.train.torch.TorchTrainer": ["_create_default_callbacks", "_initialize_and_run_controller"],
    "ray.train.v2._internal.callbacks": ["DatasetsCallback", "WorkingDirectorySetupCallback"],
    "ray.train.v2._internal.callbacks.placement_group_callback": ["PlacementGroupCleanerCallback"],
    "ray.train.v2._internal.execution.checkpoint.checkpoint_manager.CheckpointManager": [
        "_save_state_and_delete_old_checkpoints",
        "best_checkpoint_results",
        "register_checkpoint",
    ],
    "ray.train.v2._internal.execution.controller.TrainController": ["_poll_workers"],
    "ray.train.v2._internal.execution.worker_group.WorkerGroup": ["_create_workers", "replace_replica_group"],
    "ray.train.v2._internal.execution.scaling_policy.FixedScalingPolicy": [
        "_cancel_resource_request",
        "_maybe_send_resource_request",
        "_send_resource_request",
    ],
}
PRIVATE = re.compile(r"ray(?=.*\.(_[a-z]|experimental|dashboard|autoscaler|v2))(\.\w+)+")


def private_names(path):
    """Those that a file imports, spells out as attributes, or holds as text."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.Constant):
            names.add(str(node.value))
    return set(filter(PRIVATE.fullmatch, names))


def test_private_names_are_listed_here_and_used_in_ray_internals_alone():
    inside, outside = set(), {}
    for path in [*REPOSITORY.glob("workers/**/*.py"), *REPOSITORY.glob("service/**/*.py")]:
        if "ray_internals" in (path.stem, *path.parts):
            inside |= private_names(path)
        elif private_names(path):
            outside[path.name] = private_names(path)
    assert outside == {}
    assert inside == REQUIRED | SAVE_TIME


def test_this_ray_has_them():
    members = {f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names}
    missing = []
    for name in REQUIRED | SAVE_TIME | members:
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert missing == []


def all_patches():
    stack = ExitStack()
    stack.enter_context(startup.workers_from_fork_server())
    stack.enter_context(startup.minimal_daemons("scratch"))
    stack.enter_context(startup.bound_to_loopback())
    return stack


@pytest.mark.parametrize("gone", sorted(SAVE_TIME))
def test_a_patch_that_only_saves_time_is_skipped_when_its_target_is_gone(monkeypatch, gone):
    before = {name: resolve_name(name) for name in SAVE_TIME - {gone}}
    owner, _, name = gone.rpartition(".")
    monkeypatch.delattr(resolve_name(owner), name)
    with all_patches():
        assert not hasattr(resolve_name(owner), name)
        assert all(resolve_name(name) != value for name, value in before.items())
    assert {name: resolve_name(name) for name in before} == before


def test_the_patch_that_keeps_ray_off_the_network_is_never_skipped(monkeypatch):
    monkeypatch.delattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER")
    with pytest.raises(AttributeError, match="ENABLE_RAY_CLUSTER"), startup.bound_to_loopback():
        pass
