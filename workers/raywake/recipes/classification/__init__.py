"""Image classification from shards, Parquet files or image folders."""
