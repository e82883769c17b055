"""Process groups that ask for NCCL run on gloo, and refuse what NCCL refuses."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shadow import callers
from shadow.memory import tensors_in

COLLECTIVES = (  # of ProcessGroup, under the names of all supported versions of torch
    *("allreduce", "broadcast", "reduce", "gather", "scatter", "allgather", "reduce_scatter"),
    *("all_gather_single", "reduce_scatter_single", "_allgather_base", "_reduce_scatter_base"),
)


def install(shadow, patch):
    init, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend
    from_group = DeviceMesh.from_group

    def is_nccl(group):
        return any((group or dist.group.WORLD) is item for item in shadow.nccl_groups)

    def init_on_gloo(backend, *arguments, device_id=None, **keywords):
        init("gloo", *arguments, **keywords)
        if backend == "nccl":
            shadow.nccl_groups.append(dist.group.WORLD)

    def new_on_gloo(*arguments, backend=None, **keywords):
        group = new_group(*arguments, backend="gloo", **keywords)
        if backend == "nccl" or (backend is None and is_nccl(None)):
            shadow.nccl_groups.append(group)
        return group

    def backend_of(group=None):
        return "nccl" if is_nccl(group) and not callers.is_torch(callers.caller()) else get_backend(group)

    def checked(name):
        collective = getattr(dist.ProcessGroup, name)

        def call(group, *arguments, **keywords):
            shadow.note("nccl" if is_nccl(group) else "gloo", name)
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in(arguments):
                    _check(shadow, tensor, is_nccl(group))
                return collective(group, *arguments, **keywords)

        return call

    patch.setattr(dist, "init_process_group", init_on_gloo)
    patch.setattr(dist, "new_group", new_on_gloo)
    patch.setattr(dist, "get_backend", backend_of)
    patch.setattr(DeviceMesh, "from_group", staticmethod(lambda group, _: from_group(group, "cpu")))
    for name in COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            patch.setattr(dist.ProcessGroup, name, checked(name))


def _check(shadow, tensor, on_nccl):
    memory = shadow.memory(tensor)
    shadow.use(memory)
    if not on_nccl:
        if memory.on_gpu:
            shadow.sync("gloo takes a GPU tensor through the host")
    elif not memory.on_gpu:
        shadow.note("fault", "a host tensor or an object given to NCCL")
    elif tensor.is_sparse:
        shadow.note("fault", "a sparse tensor given to NCCL")
