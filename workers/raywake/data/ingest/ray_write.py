"""Writes a Ray dataset of records as shards, in parallel.

The driver sees only each record's size, from which it decides where shards end. Tasks then fetch the
records and store them. So the files are those that a `ShardWriter` would make, however Ray cut the rows.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.streaming.destination import clear, publish
from raywake.streaming.mds.packing import ShardEncoder

BlockRange = tuple[Any, int, int]  # a block's reference, and rows [start, stop) of it
OnProgress = Callable[[int, int], None]  # gets the samples and the work that are done so far
BLOCKS_AHEAD = 8


def record_table(records: Sequence[bytes], work: int = 0) -> pa.Table:
    """A batch of the dataset that `write_records` takes. `work` is what it adds to the progress."""
    done = np.zeros(len(records), np.int64)
    done[-1:] = work
    return pa.table({"record": pa.array(records, pa.large_binary()), "work": done})


def write_records(
    dataset: Any,
    encoder: ShardEncoder,
    folder: StoragePath,
    metadata: Mapping[str, Any],
    progress: OnProgress,
) -> None:
    import ray

    # These tasks ask for no CPU, since the dataset's own actors may hold them all.
    store = ray.remote(num_cpus=0)(_store)
    at_once = min(64, int(ray.cluster_resources().get("CPU", 2)))
    started: list[Any] = []
    try:
        for number, ranges in enumerate(_cut(_measured(dataset), encoder, progress)):
            if not number:
                clear(folder)
            if number >= at_once:
                ray.get(started[number - at_once])
            started.append(store.remote(encoder, folder, number, ranges))
        stored = ray.get(started)
    except Exception:
        # None may write into a later attempt's dataset. `ray.cancel` could abort this process.
        if running := started[-at_once:]:
            ray.wait(running, num_returns=len(running))
        raise
    if not stored:
        clear(folder)
    if missing := {name for name, _ in stored} - folder.entries().keys():
        raise InputError(f"{folder / min(missing)} is on another node. Use storage that all nodes share.")
    publish(folder, encoder.index_files([entry for _, entry in stored], metadata))


def _measured(dataset: Any) -> Iterator[tuple[Any, np.ndarray, int]]:
    """Each block's reference, its records' sizes, and its work."""
    import ray

    dataset.context.execution_options.preserve_order = True
    measure = ray.remote(num_cpus=0)(_measure)
    waiting: deque[tuple[Any, Any]] = deque()
    for bundle in dataset.iter_internal_ref_bundles():
        waiting.extend((block, measure.remote(block)) for block in bundle.block_refs)
        while len(waiting) > BLOCKS_AHEAD or (waiting and ray.wait([waiting[0][1]], timeout=0.05)[0]):
            block, measures = waiting.popleft()
            yield block, *ray.get(measures)
    yield from ((block, *ray.get(measures)) for block, measures in waiting)


def _cut(
    blocks: Iterator[tuple[Any, np.ndarray, int]], encoder: ShardEncoder, progress: OnProgress
) -> Iterator[list[BlockRange]]:
    """For each shard, the rows that go into it."""
    ranges: list[BlockRange] = []
    used = samples = done = 0
    for block, sizes, work in blocks:
        samples += len(sizes)
        done += work
        progress(samples, done)
        ends = np.cumsum(np.append(0, sizes + encoder.overhead))
        start = 0
        while start < len(sizes):
            stop = int(ends.searchsorted(ends[start] + encoder.room - used, "right")) - 1
            if stop <= start and ranges:
                yield ranges
                ranges, used = [], 0
                continue
            stop = max(stop, start + 1)
            ranges.append((block, start, stop))
            used += int(ends[stop] - ends[start])
            start = stop
    if ranges:
        yield ranges


def _measure(block: pa.Table) -> tuple[np.ndarray, int]:
    if not len(block):
        return np.empty(0, np.int64), 0
    return pc.binary_length(block["record"]).to_numpy(), pc.sum(block["work"]).as_py()


def _store(
    encoder: ShardEncoder, folder: StoragePath, number: int, ranges: Sequence[BlockRange]
) -> tuple[str, Any]:
    import ray

    records = [
        record for block, start, stop in ranges for record in ray.get(block)["record"][start:stop].to_pylist()
    ]
    name, data, entry = encoder.pack(number, records)
    folder.write(name, data)
    return name, entry
