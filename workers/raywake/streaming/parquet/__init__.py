"""Parquet files as shards: each row group is one, and is decoded into the cache as Arrow."""
