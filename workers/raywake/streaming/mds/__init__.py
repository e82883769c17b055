"""The MDS file format: its index, columns and encodings, and how a shard is written and read."""
