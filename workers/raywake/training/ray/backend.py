"""The backend that Ray's controller loads. It avoids torch, which takes seconds to import."""

from ray.train.backend import Backend, BackendConfig


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL reaches a node's other GPUs directly only if it sees them


class NoProcessGroupConfig(BackendConfig):
    """Leaves the process group to `join_process_group`."""

    backend = "own"
    backend_cls = _SharedGpus
