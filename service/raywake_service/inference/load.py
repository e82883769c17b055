"""`raywake_service.load`."""

import os
from collections.abc import Sequence

from torch import nn

from raywake.devices import select_device
from raywake.inference.loaded_model import loaded_model
from raywake.task import Task
from raywake_service.cluster.on_demand import ray_on_demand
from raywake_service.console.progress import print_message
from raywake_service.inference.saved import open_saved
from raywake_service.launch import task_code
from raywake_service.runs.run import RunRecord


def load(
    run: str | os.PathLike[str],
    weights: str | None = None,
    checkpoint: str | int = "best",
    *,
    task: type[Task] | None = None,
    overrides: Sequence[str] = (),
) -> nn.Module:
    """The task's model with trained weights, on the CPU and in eval mode.

    Args:
        run: a run, or a folder from `raywake export`, by path or URI.
        weights: "base", "ema" or a further average's name. By default the EMA, if there is one.
        checkpoint: "best", "last" or a step.
        task: the task's class, if `task.name` cannot be imported, as for one from a script or a notebook.
        overrides: `key=value` strings for the stored config, such as a path that has moved.

    Raises:
        raywake.InputError: there is no such run, checkpoint or set of weights, or they do not fit the model.
    """
    overrides, task = task_code.with_task(overrides, task)
    saved = open_saved(run, checkpoint, overrides, task)
    state = saved.state(saved.choose_one(weights, None))
    with ray_on_demand():
        task_code.import_edits(saved.job)
        if saved.exported_name is None:
            trained_with = RunRecord.read(saved.job.run).code
            if warning := task_code.change_warning(
                trained_with, saved.job, "The model is built by the new code."
            ):
                print_message(warning)
        with loaded_model(saved, print_message, select_device(use_gpu=False)) as loaded:
            loaded.load(state)
    return loaded.model.eval()
