"""Names that torch 2.13 has changed or added. GPU machines often come with an older one."""

import inspect
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
DDP_SYNCS_BUFFERS = (
    "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"
)


def reduce_unused_parameters(root: Any) -> None:
    """Have FSDP reduce the gradients that only some ranks have. Before 2.13 all must use the same ones."""
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
