"""Datasets in MDS shards: writing them, and reading them in place or through a cache. Needs no torch."""

from raywake.streaming.dataset import StreamingDataset
from raywake.streaming.mds.index import has_index
from raywake.streaming.writer import ShardWriter

__all__ = ["ShardWriter", "StreamingDataset", "has_index"]
