"""Reads MDS shards, Parquet files and WebDataset tars where they lie, and writes MDS. Needs no torch."""

from raywake.streaming.dataset import StreamingDataset
from raywake.streaming.formats import format_of
from raywake.streaming.mds.index import has_index
from raywake.streaming.writer import ShardWriter

__all__ = ["ShardWriter", "StreamingDataset", "format_of", "has_index"]
