"""The `raywake shard` commands."""
