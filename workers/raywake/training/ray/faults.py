"""Tells the errors that a machine or the network causes from the job's own, by their type and text."""

import re

import ray
import torch.distributed as dist

from raywake.errors import RaywakeError
from raywake.events import FaultKind, Stage
from raywake.training.micro_batch_size import MicroBatchHalved

# CUDA's words for failing hardware. A GPU that has fallen off the bus gives one of the last two.
_GPU_FAULT = re.compile(
    r"(?is)cuda.*(uncorrectable (ECC|NVLink) error|over nvlink or a hardware error"
    r"|unspecified launch failure|(error|failure)[: \d']+unknown error)"
)
# NCCL passes these on as errors of its own.
_JOBS_CUDA_ERROR = re.compile(r"device-side assert|illegal memory access|misaligned address|out of memory")
_CONNECTION = re.compile(r"gloo.transport|caused pair closure|NCCL (error|communicator)")
_LOADER_WORKER = re.compile(r"DataLoader worker .* (killed|exited)")
_BOILERPLATE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might|Exception raised from)")


def kind_of(error: BaseException, stage: Stage, has_run_before: bool = False) -> FaultKind | None:
    """None if the error is the job's own. `has_run_before` says that this process was in an earlier group."""
    if isinstance(error, MicroBatchHalved):
        return "memory"
    kind = _kind_by_error(error, stage)
    return "stale" if kind is None and has_run_before and stage != "training" else kind


def _kind_by_error(error: BaseException, stage: Stage) -> FaultKind | None:
    if isinstance(error, ray.exceptions.RayError):
        is_users = isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.UserCodeException)
        return None if is_users else "peer"
    if isinstance(error, RaywakeError) or not isinstance(error, Exception):
        return None
    text = str(error)
    if isinstance(error, RuntimeError) and _GPU_FAULT.search(text):
        return "gpu"
    if stage == "connecting":
        return "setup"
    if type(error) is RuntimeError and _LOADER_WORKER.search(text):
        return "peer"
    if isinstance(error, dist.DistError) or (type(error) is RuntimeError and _CONNECTION.search(text)):
        if _JOBS_CUDA_ERROR.search(text):
            return None
        return "peer" if stage == "training" else "setup"
    return None


def summary(error: BaseException) -> str:
    """The error's own words on one line, without torch's general advice and C++ stack."""
    return " ".join(_BOILERPLATE.split(str(error))[0].split()).rstrip(".") or type(error).__name__
