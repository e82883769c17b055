"""The `TorchTrainer` for one set of workers. This is all that knows of the trainer's private parts."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.data import ExecutionOptions
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from raywake.events import Outcome
from raywake.job import Job
from raywake.training.ray import checkpoint_fs
from raywake.training.ray.backend import NoAutoscalerPolicy, NoProcessGroupConfig
from raywake_service.cluster.nodes import NODE_ID
from raywake_service.cluster.scaling_policy import WorkerPlan

ABORT_SECONDS = 5


def beside_driver(kind: type, **options: Any) -> Any:
    """An actor class that reserves nothing, and that no loss of another node can take away."""
    here = {NODE_ID: ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, **options)(kind)


def _placement_groups() -> set[str]:
    """Those of this driver, whose id ends theirs."""
    ours = ray.get_runtime_context().get_job_id()
    return {
        name
        for name, group in placement_group_table().items()
        if name.endswith(ours) and group["state"] != "REMOVED"
    }


class Trainer(TorchTrainer):
    """It never restarts its workers: the driver does, with a count that fits the nodes that are left."""

    def __init__(
        self,
        work: Callable[[], Outcome],
        job: Job,
        plan: WorkerPlan,
        datasets: Mapping[str, Any],
        is_private: bool,
    ) -> None:
        config, self._is_private, self._controller = job.config, is_private, None
        self._earlier_groups, self._is_closed = _placement_groups(), False
        super().__init__(
            lambda: (
                work()
            ),  # not in `train_loop_config`, which the controller would load and the dashboard show
            torch_config=NoProcessGroupConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.count,
                use_gpu=bool(plan.bundle.get("GPU")),
                resources_per_worker=plan.bundle,
                placement_strategy=plan.placement.upper(),
                label_selector=plan.selector or None,
            ),
            datasets=dict(datasets),
            dataset_config=ray.train.DataConfig([], ExecutionOptions(preserve_order=True)),
            run_config=ray.train.RunConfig(
                name=job.run.name,
                storage_path=job.run.parent.path,
                storage_filesystem=checkpoint_fs.filesystem(job.run),
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                checkpoint_config=ray.train.CheckpointConfig(
                    num_to_keep=config.checkpoint.keep,
                    checkpoint_score_attribute=config.monitor,
                    checkpoint_score_order=config.mode,
                ),
            ),
        )

    def close(self) -> None:
        """From another thread. Ends the workers at once, if they run, and frees what they have reserved."""
        self._is_closed = True
        if (controller := self._controller) is not None:
            with suppress(ray.exceptions.RayError):
                ray.get(controller.abort.remote(), timeout=ABORT_SECONDS)
            ray.kill(controller)
        for name in _placement_groups() - self._earlier_groups:  # Ray would keep them until the driver ends
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    def _create_default_callbacks(self) -> list[Any]:
        """Without those that start a process for nothing, or that leave the job's directory."""
        unused = [WorkingDirectorySetupCallback, PlacementGroupCleanerCallback]
        unused += [DatasetsCallback] * (not self.datasets)
        return [item for item in super()._create_default_callbacks() if type(item) not in unused]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """As Ray's, but it keeps the controller for `close`, and leaves Ctrl-C alone."""
        if self._is_private:
            arguments["scaling_policy"] = NoAutoscalerPolicy(self.scaling_config)
        variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0", **get_env_vars_to_propagate()}
        controller = beside_driver(TrainController, runtime_env={"env_vars": variables}).remote(**arguments)
        self._controller = controller
        if self._is_closed:  # while the controller was being made
            self.close()
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())
