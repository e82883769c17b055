"""The local cache of shards: downloading, locking, prefetching, and the shards that a process has open."""
