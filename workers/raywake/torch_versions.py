"""Names that torch 2.13 has changed or added. GPU machines often come with an older one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
DDP_SYNCS_BUFFERS = (
    "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"
)


def reduce_unused_parameters(root: Any) -> None:
    """Have FSDP reduce the gradients that only some ranks have."""
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
        return
    for module in root.modules():
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        if state and (group := state._fsdp_param_group):
            group.post_backward = partial(_reduce_with_zeros, group.fsdp_params, group.post_backward)


def _reduce_with_zeros(fsdp_params: list[Any], post_backward: Callable[..., None], *unused: Any) -> None:
    """Before 2.13, FSDP leaves out a parameter with no gradient, and so mixes up the ranks' gradients."""
    for fsdp_param in fsdp_params:
        gathered = getattr(fsdp_param, "_unsharded_param", None)
        if gathered is not None and gathered.requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)
    post_backward(*unused)
