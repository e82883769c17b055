"""The `TorchTrainer` for one set of workers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ray.train
from ray.data import ExecutionOptions

from raywake.config.schema import Config
from raywake.events import Outcome
from raywake.storage.path import StoragePath
from raywake.training.ray import checkpoint_fs
from raywake.training.ray.backend import NoProcessGroupConfig
from raywake_service.cluster.nodes import beside_driver
from raywake_service.cluster.scaling_policy import WorkerPlan
from raywake_service.ray_internals.controller import controller_class
from raywake_service.ray_internals.trainer import AbortableTrainer


def new_trainer(
    work: Callable[[], Outcome],
    run: StoragePath,
    config: Config,
    plan: WorkerPlan,
    datasets: Mapping[str, Any],
    is_private: bool,
    channel: Any,
) -> AbortableTrainer:
    """Under `ddp` it replaces a dead worker. Restarts are left to the driver, which knows the nodes."""
    replaces = config.workers.strategy == "ddp"
    controller = controller_class(lambda ranks: ray.get(channel.lose.remote(ranks)), replaces)
    # `work` is not in `train_loop_config`, which the controller would load and the dashboard would show.
    return AbortableTrainer(
        lambda: work(),
        as_actor=partial(beside_driver, controller),
        has_autoscaler=not is_private,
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
            name=run.name,
            storage_path=run.parent.path,
            storage_filesystem=checkpoint_fs.for_new_trainer(run),
            failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            checkpoint_config=ray.train.CheckpointConfig(
                num_to_keep=config.checkpoint.keep,
                checkpoint_score_attribute=config.monitor,
                checkpoint_score_order=config.mode,
            ),
        ),
    )
