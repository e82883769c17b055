"""WebDataset tars as shards: each tar is one, and an index says where its members lie."""
