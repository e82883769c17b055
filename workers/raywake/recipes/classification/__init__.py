"""Image classification from Parquet files or image folders."""
