"""The parts of ours that Ray's controller loads. They avoid torch, which takes seconds to import."""

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL reaches a node's other GPUs directly only if it sees them


class NoProcessGroupConfig(BackendConfig):
    """Leaves the process group to `ray_group.join`."""

    backend = "own"
    backend_cls = _SharedGpus


class NoAutoscalerPolicy(FixedScalingPolicy):
    """For a private Ray. The stock policy starts an actor, and waits for it, to inform an autoscaler."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request
