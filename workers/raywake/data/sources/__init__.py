"""Reads batches from each kind of dataset: map-style, shards, and Ray Data."""
