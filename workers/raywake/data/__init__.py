"""Batches in an order that depends on the data, the seed and the global batch size, never on the cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raywake.data.ingest.ray_read import read_files
    from raywake.data.loader import BatchSampler, Loader
    from raywake.data.sampling.samplers import LengthSampler, WeightedSampler

__all__ = ["BatchSampler", "LengthSampler", "Loader", "WeightedSampler", "read_files"]

# Imported on first use, so that Ray Data's tasks do not load torch.
_HOMES = {
    "BatchSampler": "loader",
    "LengthSampler": "sampling.samplers",
    "Loader": "loader",
    "WeightedSampler": "sampling.samplers",
    "read_files": "ingest.ray_read",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raywake.data' has no attribute {name!r}")
    return getattr(import_module(f"raywake.data.{_HOMES[name]}"), name)
