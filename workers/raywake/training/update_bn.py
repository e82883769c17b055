"""Measures BatchNorm statistics anew. Those of an average were gathered with other weights than its own."""

from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raywake.errors import InputError
from raywake.modules import evaluating, plain_state
from raywake.seeds import SeedDomain, derive, seed_all
from raywake.task import Task, recorded
from raywake.training.losses import autocast
from raywake.training.splits import Splits


@torch.no_grad()
def measured_statistics(
    task: Task, splits: Splits, model: nn.Module, steps: int, seed: int, precision: str
) -> dict[str, Tensor]:
    """The `state_dict` entries of the model's BatchNorm statistics over the first training batches.

    Layers that training keeps in eval mode are left out. The model itself is not changed.
    """
    training = [module for module in model.modules() if module.training]
    layers = [module for module in training if isinstance(module, _BatchNorm) and module.track_running_stats]
    if not layers:
        raise InputError("--recompute-bn: the model has no BatchNorm layer that is trained.")
    momenta, seen = [layer.momentum for layer in layers], dict.fromkeys(layers, 0)

    def weigh(layer: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        seen[layer] += len(inputs[0])
        layer.momentum = len(inputs[0]) / seen[layer]  # a running mean in which each sample counts the same

    hooks = [layer.register_forward_pre_hook(weigh) for layer in layers]
    try:
        with evaluating(model):  # it puts the modes and buffers back afterwards
            for module in training:
                module.training = True
            for step, micro_batches in enumerate(islice(splits.train_batches(0), steps)):
                for micro_batch in micro_batches:
                    start = micro_batch.batch_slice.start
                    seed_all(derive(seed, SeedDomain.TRAIN, step, start), task.context.device)
                    with autocast(precision, task.context.device):
                        task.loss(model, micro_batch.batch)
            recorded(task.context).take_values()
            wanted = {id(item) for layer in layers for item in (layer.running_mean, layer.running_var)}
            return {
                key: item.to("cpu", copy=True)
                for key, item in plain_state(model).items()
                if id(item) in wanted
            }
    finally:
        for layer, momentum, hook in zip(layers, momenta, hooks, strict=True):
            layer.momentum = momentum
            hook.remove()
