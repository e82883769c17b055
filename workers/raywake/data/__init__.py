"""Batches in an order that depends on the data, the seed and the global batch size, never on the cluster."""

from raywake.data.loader import Loader

__all__ = ["Loader"]
