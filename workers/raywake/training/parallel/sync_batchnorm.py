"""BatchNorm over all ranks' samples. torch's own runs only on GPUs, and would count padding samples."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raywake.errors import InputError


class SyncBatchNorm:
    """Changes the layers' `forward` and nothing else, so the model keeps its classes and its keys.

    Attributes:
        counts: whether this rank's present batch enters the statistics.
        in_step: whether all ranks are in a training step's forward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        self.counts, self.in_step = True, False
        self.convert(model)

    def convert(self, model: nn.Module, only_in_step: bool = False) -> None:
        """`only_in_step` is for a teacher, which may stay in train mode when the ranks evaluate apart."""
        for name, layer in model.named_modules():
            if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
                if type(layer).forward is not _BatchNorm.forward:
                    raise InputError(
                        f"workers.sync_batchnorm: {name} is a {type(layer).__name__}, with a forward of its "
                        "own. Use torch's BatchNorm layers, or turn this off."
                    )
                layer.forward = partial(self._forward, layer, only_in_step)  # type: ignore[method-assign]

    @torch.compiler.disable
    def _forward(self, layer: Any, only_in_step: bool, x: Tensor) -> Tensor:
        if not layer.training or (only_in_step and not self.in_step):
            return _BatchNorm.forward(layer, x)
        layer._check_input_dim(x)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))  # [batch, channels, ...]
        variance, mean = (
            part.double() for part in torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        )
        # In 64 bits, since the variance comes out as a difference of squares.
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        count, total, squares = _Sum.apply(moments * (self.counts * x.numel() // x.shape[1]))
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if layer.track_running_stats:
            _track(layer, mean, variance * count / (count - 1).clamp(min=1))
        shape = -1, *[1] * (x.ndim - 2)
        scale = (variance + layer.eps).rsqrt().to(wide.dtype) * (1 if layer.weight is None else layer.weight)
        result = (wide - mean.to(wide.dtype).view(shape)) * scale.view(shape)
        return (result if layer.bias is None else result + layer.bias.view(shape)).to(x.dtype)


@torch.no_grad()
def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    share = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    for running, value in (layer.running_mean, mean), (layer.running_var, variance):
        running.add_((value - running) * share)


class _Sum(torch.autograd.Function):
    """Over the ranks. Every rank's loss depends on the sum, so its gradient is a sum too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format))
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _Sum.apply(*gradients)  # and so a gradient penalty can differentiate this too
