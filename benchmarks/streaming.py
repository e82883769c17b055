"""Raywake's shards beside mosaicml-streaming's and litdata's: reading, writing, starting up and mixing.

    benchmarks/install-peers .peers && python -P benchmarks/streaming.py --peers .peers/bin/python

Each measurement is a process of its own (contenders.py). Run it while nothing else runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raywake.streaming import ShardWriter

LIBRARIES = "raywake", "mosaic", "litdata"
WORKERS = 0, 1, 2, 3
BATCH = 64
# By title: the kind of sample, their number, the compression, and whether the cache starts empty.
CASES = {
    "1024 x int32 tokens, warm": ("tokens", 131_072, None, False),
    "An int and a 100-byte string, warm": ("small", 262_144, None, False),
    "100 KB blobs, warm": ("blobs", 6_400, None, False),
    "Tokens, zstd, empty cache": ("tokens", 131_072, "zstd", True),
}
HUGE_SHARD, HUGE_SHARDS = 500_000, 200
CLASSES, CLASS_SAMPLES = 400, 1_000


class Bench:
    def __init__(self, peers: str, scratch: Path, repeats: int) -> None:
        self.peers, self.scratch, self.repeats = peers, scratch, repeats

    def measure(self, action: str, library: str, **arguments: Any) -> Any:
        python = sys.executable if library == "raywake" else self.peers
        script = Path(__file__).with_name("contenders.py")
        request = json.dumps({"library": library, **arguments}, default=str)
        os.sync()  # or one library's writes would be flushed in another's time
        done = subprocess.run([python, "-P", script, action, request], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{action} {request} failed:\n{done.stderr}")
        result = json.loads(done.stdout.splitlines()[-1])
        print(action, request, result, file=sys.stderr)
        return result

    def speed(self) -> None:
        reads, writes = [], []
        for title, (kind, count, compression, cold) in CASES.items():
            written, read = [], []
            for library in LIBRARIES:
                data = {"folder": self.scratch / library, "kind": kind, "count": count}
                written.append(self.measure("write", library, compression=compression, **data))
                read.append(self.best_read(library, data, cold))
                shutil.rmtree(self.scratch / library)
            cells = [f"{rate:,.0f} ({workers})" for rate, workers in read]
            reads.append([title, *cells, *(f"{read[0][0] / rate:.1f}x" for rate, _ in read[1:])])
            writes.append([title, *(f"{rate:,.0f}" for rate in written), f"{written[0] / written[1]:.1f}x"])
        table(["Samples read a second (loader workers)", *LIBRARIES, "to mosaic", "to litdata"], reads)
        table(["Samples written a second", *LIBRARIES, "to mosaic"], writes)

    def best_read(self, library: str, data: dict[str, Any], cold: bool) -> tuple[float, int]:
        """The best epoch at the best worker count, which is then tried again."""

        def attempt(workers: int) -> tuple[float, int]:
            cache = self.scratch / "cache" if cold else None
            rates = self.measure("read", library, cache=cache, workers=workers, **data)
            shutil.rmtree(self.scratch / "cache", ignore_errors=True)
            return max(rates), workers

        best = max(map(attempt, WORKERS))
        return max([best, *(attempt(best[1]) for _ in range(self.repeats))])

    def in_run(self) -> None:
        """A run's reader beside `Loader`, in turns in one process: the best epoch of each, in CPU time."""
        rows = []
        for title, (kind, count, compression, _) in CASES.items():
            if compression is None:
                data = {"folder": self.scratch / "run-data", "kind": kind, "count": count}
                self.measure("write", "raywake", compression=None, **data)
                loader, *others = self.measure("in_run", "raywake", **data)
                rows.append([title, f"{loader:,.0f}", *(f"{rate / loader:.2f}x" for rate in others)])
                shutil.rmtree(self.scratch / "run-data")
        table(
            ["Samples read a CPU second", "Loader", "A run", "With its own collate", "With a transform"], rows
        )

    def start(self) -> None:
        """Time the first batch of a huge dataset: one real shard of 58 MB, linked under many names."""
        folder = self.scratch / "huge"
        with ShardWriter(folder, {"id": "int", "text": "str"}) as writer:
            for number in range(HUGE_SHARD):
                writer.write({"id": number, "text": "x" * 100})
        index = json.loads((folder / "index.json").read_text())
        (entry,) = index["shards"]
        for number in range(1, HUGE_SHARDS):
            name = f"shard.{number:05}.mds"
            os.link(folder / entry["raw_data"]["basename"], folder / name)
            index["shards"].append(entry | {"raw_data": entry["raw_data"] | {"basename": name}})
        (folder / "index.json").write_text(json.dumps(index))
        late = HUGE_SHARD * HUGE_SHARDS // BATCH * 99 // 100
        ways = {
            "raywake, first batch": ("raywake", 0),
            "raywake, resume at 99%": ("raywake", late),
            "mosaic, first batch": ("mosaic", 0),
        }
        found = {
            name: self.measure("start", way[0], folder=folder, skip=way[1]) for name, way in ways.items()
        }
        peer = found["mosaic, first batch"]["seconds"]
        rows = [
            [
                name,
                f"{cost['seconds']:.2f}",
                f"1/{peer / cost['seconds']:.0f}",
                *(f"{cost[kind] / 1e6:,.0f}" for kind in ("peak", "private", "resident")),
            ]
            for name, cost in found.items()
        ]
        table(
            [
                "100 million samples",
                "Seconds",
                "Of mosaic's",
                "Peak MB",
                "1,000 batches on: private MB",
                "With mapped files",
            ],
            rows,
        )
        shutil.rmtree(folder)

    def mixing(self) -> None:
        """Count the classes in a batch, where each shard holds one class."""
        rows = []
        count = CLASSES * CLASS_SAMPLES
        for library in LIBRARIES:
            folder = self.scratch / library
            found = self.measure("mix", library, folder=folder, count=count, shard=CLASS_SAMPLES)
            rows.append([library, *(f"{value:.1f}" for value in found)])
            shutil.rmtree(folder)
        uniform = f"{CLASSES * (1 - (1 - 1 / CLASSES) ** BATCH):.1f}"
        title = f"Classes in a batch of {BATCH}, of {CLASSES}"
        table([title, "First tenth", "Epoch", "Last tenth"], [*rows, ["A full shuffle", *[uniform] * 3]])

    def ray_data(self) -> None:
        """The tokens as Parquet, on a Ray that is running: the best of three epochs."""
        import torch

        from raywake.data import Loader, read_files
        from raywake.data.collate import collate
        from raywake.data.ingest import ray_materialize
        from raywake.data.sampling.partition import even_partition
        from raywake.data.sources.ray_data import RayDataSource, RowStream
        from raywake.distributed import Ranks
        from raywake.storage.path import StoragePath
        from raywake_service.cluster.session import Cluster
        from raywake_service.console.capture import output_to

        count = CASES["1024 x int32 tokens, warm"][1]
        folder = self.scratch / "parquet"
        folder.mkdir()
        for number in range(8):
            tokens = np.random.default_rng(number).integers(50_257, size=(count // 8, 1024), dtype=np.int32)
            column = pa.FixedSizeListArray.from_arrays(tokens.ravel(), 1024)
            pq.write_table(pa.table({"tokens": column}), folder / f"{number}.parquet")

        def rate(epoch: Any, tries: int = 3) -> str:
            seconds = []
            for _ in range(tries):
                started = time.perf_counter()
                batches = epoch()  # None where the work is writing
                if batches is not None:
                    deque(batches, maxlen=0)
                seconds.append(time.perf_counter() - started)
            return f"{count / min(seconds):,.0f}"

        with output_to(Path(os.devnull)), Cluster(0):
            rows = read_files(folder)
            shards = StoragePath.at(self.scratch / "rows")
            source = RayDataSource(RowStream.of(rows), collate, 4096, Ranks(torch.device("cpu")), keep=False)
            shuffled = {"batch_size": BATCH, "local_shuffle_buffer_size": 4096}
            rates = {
                "Ray Data's own iter_torch_batches": rate(lambda: rows.iter_torch_batches(**shuffled)),
                "ray_data: stream": rate(lambda: source.read(source.order(BATCH), even_partition(1), [0], 0)),
                "ray_data: shards, written once": rate(lambda: ray_materialize.write_rows(rows, shards), 1),
                "ray_data: shards, read": rate(lambda: Loader(ray_materialize.StoredRows(shards), BATCH)),
            }
        table(["Tokens from Parquet", "Samples a second"], [list(item) for item in rates.items()])


def table(head: list[str], rows: list[list[str]]) -> None:
    for cells in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def main() -> None:
    parts = "speed", "in_run", "start", "mixing", "ray_data"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="the Python that has mosaicml-streaming and litdata")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--repeats", type=int, default=1, help="further tries at the best worker count")
    options = parser.parse_args()
    if not options.peers and set(options.only) - {"in_run", "ray_data"}:
        parser.error("--peers is needed, except with --only in_run or ray_data")
    with tempfile.TemporaryDirectory(prefix="raywake-") as scratch:
        bench = Bench(options.peers, Path(scratch), options.repeats)
        for part in options.only:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
