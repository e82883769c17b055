"""One measurement of one library, for streaming.py: `python -P contenders.py ACTION JSON` prints JSON.

The peers run in a Python of their own, so each library is imported only when it is asked for.
"""

import gc
import json
import os
import sys
import time
import types
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

BATCH, TOKENS, SHARD_BYTES = 64, 1024, 2**26
COLUMNS = {
    "tokens": {"tokens": f"ndarray:int32:{TOKENS}"},
    "small": {"id": "int", "text": "str"},
    "blobs": {"blob": "bytes"},
}
Sample = dict[str, Any]


def samples(kind: str, count: int) -> list[Sample]:
    random = np.random.default_rng(0)
    if kind == "tokens":
        return [{"tokens": row} for row in random.integers(50_257, size=(count, TOKENS), dtype=np.int32)]
    if kind == "small":
        return [{"id": number, "text": random.bytes(50).hex()} for number in range(count)]
    return [{"blob": random.bytes(100_000)} for _ in range(count)]


class Raywake:
    def __init__(self) -> None:
        from raywake.data import Loader
        from raywake.streaming import ShardWriter, StreamingDataset

        self.writer, self.dataset, self.loader = ShardWriter, StreamingDataset, Loader

    def write(self, folder: str, kind: str, rows: list[Sample], compression: str | None, limit: int) -> None:
        with self.writer(folder, COLUMNS[kind], compression=compression, size_limit=limit) as writer:
            for row in rows:
                writer.write(row)

    def open(self, folder: str, kind: str, cache: str | None, workers: int) -> Any:
        dataset = self.dataset(folder, cache_dir=cache)
        return self.loader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)

    def skip(self, loader: Any, batches: int) -> None:
        loader.load_state_dict(loader.state_dict() | {"batch": batches})


class Mosaic:
    def __init__(self) -> None:
        for name in ("vision", "text", "multimodal"):  # example datasets, which need torchvision
            sys.modules[f"streaming.{name}"] = types.ModuleType(name)
        import streaming

        self.library = streaming

    def write(self, folder: str, kind: str, rows: list[Sample], compression: str | None, limit: int) -> None:
        options = {"columns": COLUMNS[kind], "compression": compression, "size_limit": limit}
        with self.library.MDSWriter(out=folder, **options) as writer:
            for row in rows:
                writer.write(row)

    def open(self, folder: str, kind: str, cache: str | None, workers: int) -> Any:
        places = {"remote": folder, "local": cache} if cache else {"local": folder}
        dataset = self.library.StreamingDataset(**places, shuffle=True, batch_size=BATCH)
        return torch.utils.data.DataLoader(
            dataset, BATCH, num_workers=workers, persistent_workers=workers > 0
        )


def blobs_as_bytes(rows: list[Sample]) -> Sample:
    """Collate blobs as bytes, as the other libraries do. Torch would take litdata's views byte by byte."""
    return {"blob": [bytes(row["blob"]) for row in rows]}


class Litdata:
    def __init__(self) -> None:
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        import litdata.streaming

        self.library = litdata

    def write(self, folder: str, kind: str, rows: list[Sample], compression: str | None, limit: int) -> None:
        os.makedirs(folder)
        size = {"chunk_size": limit // 4} if kind == "tokens" else {"chunk_bytes": limit}
        if compression:  # its reader of tokens takes whole compressed chunks only
            size |= {"compression": compression, "compression_level": "chunk"}
        cache = self.library.streaming.Cache(folder, item_loader=self._items(kind), **size)
        for number, row in enumerate(rows):
            cache[number] = torch.from_numpy(row["tokens"]) if kind == "tokens" else row
        cache.done()
        cache.merge()

    def open(self, folder: str, kind: str, cache: str | None, workers: int) -> Any:
        places = {"input_dir": f"local:{folder}", "cache_dir": cache} if cache else {"input_dir": folder}
        dataset = self.library.StreamingDataset(**places, item_loader=self._items(kind), shuffle=True)
        collate = blobs_as_bytes if kind == "blobs" else None
        return self.library.StreamingDataLoader(
            dataset, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate
        )

    def _items(self, kind: str) -> Any:
        return self.library.streaming.TokensLoader(TOKENS) if kind == "tokens" else None


LIBRARIES = {"raywake": Raywake, "mosaic": Mosaic, "litdata": Litdata}


def columns(loader: Iterable[Any]) -> Iterator[Any]:
    """Each batch's first column."""
    return (next(iter(batch.values())) if isinstance(batch, dict) else batch for batch in loader)


def write(library: Any, folder: str, kind: str, count: int, compression: str | None) -> float:
    """Write the dataset, and return the samples written a second."""
    rows = samples(kind, count)
    gc.freeze()
    started = time.perf_counter()
    library.write(folder, kind, rows, compression, SHARD_BYTES)
    return count / (time.perf_counter() - started)


def read(library: Any, folder: str, kind: str, count: int, cache: str | None, workers: int) -> list[float]:
    """Samples a second in each epoch. The first includes opening the dataset."""
    rates = []
    started = time.perf_counter()
    loader = library.open(folder, kind, cache, workers)
    for _ in range(1 if cache else 2):
        seen = sum(map(len, columns(loader)))
        if seen < 0.99 * count:
            raise SystemExit(f"An epoch had {seen} of {count} samples.")
        rates.append(seen / (time.perf_counter() - started))
        started = time.perf_counter()
    return rates


def in_run(library: Any, folder: str, kind: str, count: int) -> list[float]:
    """Samples a CPU second: from `Loader`, and as the loop gets them for three kinds of task."""
    from raywake import Task
    from raywake.config.input_path import PathContext
    from raywake.distributed import Ranks
    from raywake.job import Job
    from raywake.storage.path import StoragePath
    from raywake.training.splits import Splits
    from raywake_service.config.compose import load_config

    class Plain(Task):
        def dataset(self, split: str) -> Any:
            return library.dataset(folder)

    class Collating(Plain):
        def collate(self, samples: list[Any]) -> Any:
            return super().collate(samples)

    class Transforming(Task):
        def dataset(self, split: str) -> Any:
            return library.dataset(folder, transform=dict)

    keys = {"run": {"dir": folder}, "task": {"name": "a:Task"}, "train": {"batch_size": BATCH, "epochs": 1}}
    job = Job(load_config(keys, []), PathContext(folder), StoragePath.at(folder))
    loader = library.open(folder, kind, None, 0)
    readers: list[Iterator[Any]] = [chain.from_iterable(repeat(loader))]
    for task in (Plain(), Collating(), Transforming()):
        readers.append(Splits(job.config, task, Ranks(torch.device("cpu"))).train_batches(0))

    def epoch(reader: Iterator[Any]) -> float:
        started = time.process_time()
        for _ in islice(reader, len(loader)):
            pass
        return count / (time.process_time() - started)

    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    return np.max([list(map(epoch, readers)) for _ in range(4)], axis=0).tolist()


def start(library: Any, folder: str, skip: int) -> dict[str, float]:
    """The time and the memory, beyond the imports', from opening a dataset to a shuffled batch."""

    def memory(kind: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) * 1024

    resident, private = memory("VmRSS"), memory("RssAnon")
    started = time.perf_counter()
    loader = library.open(folder, "small", None, 0)
    if skip:
        library.skip(loader, skip)
    batches = iter(loader)
    next(batches)
    result = {"seconds": time.perf_counter() - started, "peak": memory("VmHWM") - resident}
    for _ in range(1000):
        next(batches)
    return result | {"private": memory("RssAnon") - private, "resident": memory("VmRSS") - resident}


def mix(library: Any, folder: str, count: int, shard: int) -> list[float]:
    """Classes, each of a shard's size, in a batch: the mean in the first tenth, in all, and in the last."""
    rows = [{"id": number, "text": "x" * 100} for number in range(count)]
    library.write(folder, "small", rows, None, 116 * shard + 300)
    counts = [len((batch["id"] // shard).unique()) for batch in library.open(folder, "small", None, 0)]
    tenth = len(counts) // 10
    return [float(np.mean(part)) for part in (counts[:tenth], counts, counts[-tenth:])]


if __name__ == "__main__":
    arguments = json.loads(sys.argv[2])
    action = {"write": write, "read": read, "in_run": in_run, "start": start, "mix": mix}[sys.argv[1]]
    print("\n" + json.dumps(action(LIBRARIES[arguments.pop("library")](), **arguments)), flush=True)
