"""Plays an epoch of 1,024 ranks through the real sample order, and counts the shards that each node needs."""

import sys
import time

import numpy as np

from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import even_partition

RANKS, PER_NODE, BATCH = 1024, 8, 32768
SHARDS, WINDOW_SHARDS = 8192, 4


def play(order: SampleOrder, shard_ends: np.ndarray) -> tuple[np.ndarray, float]:
    """Return whether each [node, shard] is read, and the seconds that a rank spends on a step's order."""
    partitioner = even_partition(RANKS)
    seen = np.zeros(order.samples, np.uint8)
    needs = np.zeros((RANKS // PER_NODE, SHARDS), bool)
    batches = order.epoch(0)
    spent = 0.0
    for _ in range(order.batches):
        began = time.perf_counter()
        batch = next(batches)  # every rank works out the whole of it
        spent += time.perf_counter() - began
        for rank in range(RANKS):
            for batch_slice in partitioner(len(batch), rank):
                if not batch_slice.is_padding:
                    own = batch_slice.of(batch)
                    np.add.at(seen, own, 1)
                    needs[rank // PER_NODE, shard_ends.searchsorted(own, side="right")] = True
    if not (seen == 1).all():
        sys.exit(f"{(seen != 1).sum()} samples were not seen exactly once.")
    return needs, spent / order.batches


def simulate() -> None:
    sizes = np.random.default_rng(0).integers(1500, 2500, SHARDS)
    data = f"{sizes.sum():,} samples in {SHARDS:,} shards"
    print(f"\n{RANKS:,} ranks on {RANKS // PER_NODE} nodes, {data}, batch {BATCH:,}")
    for lanes in (16, 128, 1024):
        order = SampleOrder(tuple(sizes.tolist()), BATCH, lanes=lanes, window=2000 * WINDOW_SHARDS)
        needs, seconds = play(order, sizes.cumsum())
        fetched = needs @ sizes / sizes.sum()
        print(
            f"  {lanes:5} lanes: each sample once; the nodes fetch {fetched.sum():.2f}x the dataset, "
            f"the busiest {fetched.max():.2%}; the order takes {seconds * 1000:.1f} ms a step",
            flush=True,
        )
