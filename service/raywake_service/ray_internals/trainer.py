"""A `TorchTrainer` that another thread can abort, and the errors that Ray Train keeps private."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import (
    WorkerGroupStartupFailedError,
    WorkerGroupStartupTimeoutError,
)
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

ABORT_SECONDS = 5
STARTUP_FAILED, STARTUP_TIMED_OUT = WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError


class AbortableTrainer(TorchTrainer):
    """Unlike Ray's own, it leaves Ctrl-C to its caller, and its workers in the job's directory.

    Args:
        as_actor: gives the actor class of the controller, and takes the options of `ray.remote`.
        has_autoscaler: whether the cluster may have one.
    """

    def __init__(
        self, *arguments: Any, as_actor: Callable[..., Any], has_autoscaler: bool, **keywords: Any
    ) -> None:
        self._as_actor, self._has_autoscaler = as_actor, has_autoscaler
        self._controller = None
        self._earlier_groups, self._is_aborted = _placement_groups(), False
        super().__init__(*arguments, **keywords)

    def abort(self) -> None:
        """End the workers at once, if they run, and free what they have reserved."""
        self._is_aborted = True
        controller = self._controller
        if controller is not None:
            with suppress(ray.exceptions.RayError):
                ray.get(controller.abort.remote(), timeout=ABORT_SECONDS)
            ray.kill(controller)
        for name in _placement_groups() - self._earlier_groups:  # Ray would keep them until the driver ends
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    def _create_default_callbacks(self) -> list[Any]:
        """Leave out the callbacks that start a process for nothing, or that change the directory."""
        unused = {"WorkingDirectorySetupCallback", "PlacementGroupCleanerCallback"}
        if not self.datasets:
            unused.add("DatasetsCallback")
        return [item for item in super()._create_default_callbacks() if type(item).__name__ not in unused]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """Do as Ray does, but keep the controller for `abort`, and set no signal handler."""
        if not self._has_autoscaler:
            arguments["scaling_policy"] = _without_autoscaler(arguments["scaling_policy"])
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0", **get_env_vars_to_propagate()}
        controller = self._as_actor(runtime_env={"env_vars": variables}).remote(**arguments)
        self._controller = controller
        if self._is_aborted:  # while the controller was being made
            self.abort()
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())


def _without_autoscaler(policy: Any) -> Any:
    """Ray's policy starts an actor, and waits for it, to inform an autoscaler. This one does not.

    The class is local, and so is pickled whole: to import this module, the controller would load torch.
    """

    class NoAutoscalerPolicy(type(policy)):  # type: ignore[misc]
        def _send_resource_request(self) -> None:
            pass

        _maybe_send_resource_request = _cancel_resource_request = _send_resource_request

    policy.__class__ = NoAutoscalerPolicy
    return policy


def _placement_groups() -> set[str]:
    """The ids of this driver's placement groups, which end with its job's id."""
    ours = ray.get_runtime_context().get_job_id()
    return {
        name
        for name, group in placement_group_table().items()
        if name.endswith(ours) and group["state"] != "REMOVED"
    }
