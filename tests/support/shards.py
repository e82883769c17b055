"""What the tests of shards share: small datasets, a web server, and the original writers' files."""

import hashlib
import io
import json
import math
import os
import tarfile
import threading
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

from raywake.streaming import ShardWriter

FIXTURES = Path(__file__).parents[3] / "shared/data/mds"
COLUMNS = {"id": "int", "x": "ndarray:float32:4", "text": "str"}
SAMPLE_BYTES = 132  # with its offset
EMPTY_BYTES = 250  # at most, of a shard's own header


def sample(number):
    return {"id": number, "x": np.full(4, number, np.float32), "text": f"{number:0100}"}


def write(location, count, per_shard=10, first=0, **options):
    limit = EMPTY_BYTES + per_shard * SAMPLE_BYTES
    with ShardWriter(location, COLUMNS, size_limit=limit, **options) as writer:
        for number in range(first, first + count):
            writer.write(sample(number))
    return location


def write_parquet(folder, count, per_shard=10, first=0, per_file=30):
    """The samples that `write` writes."""
    import pyarrow as pa  # late: the peers' Python imports this module, and has no pyarrow
    import pyarrow.parquet as pq

    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, count, per_file):
        rows = [sample(first + number) for number in range(start, min(start + per_file, count))]
        path = folder / f"shard-{start // per_file:03}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=per_shard)
        aged(path, first)
    return folder


def write_tars(folder, count, per_shard=10, first=0, suffix=".tar"):
    """The samples that `write` writes, as `id`, `x.npy` and `text`."""
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, count, per_shard):
        members = []
        for item in map(sample, range(first + start, first + min(start + per_shard, count))):
            np.save(array := io.BytesIO(), item["x"])
            values = {"id": b"%d" % item["id"], "x.npy": array.getvalue(), "text": item["text"].encode()}
            members += [(f"{item['id']:06}.{column}", data) for column, data in values.items()]
        aged(write_tar(folder / f"shard-{start // per_shard:03}{suffix}", members), first)
    return folder


def write_tar(path, members):
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def aged(path, version):
    """A reader waits a second for a file that a web server says has only just changed."""
    os.utime(path, (10**9 + version,) * 2)


def ids(samples):
    return [item["id"] for item in samples]


def batch_ids(loader):
    """Without padding."""
    return [batch["id"].tolist()[: len(batch["id"]) - loader.padding] for batch in loader]


def flat(batches):
    return [item for batch in batches for item in batch]


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def flip(path, at=-3):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def cached_bytes(cache):
    """While files come and go."""
    while True:
        try:
            listed = sorted(cache.glob("shards-*/*"))
            sizes = [path.stat().st_size for path in listed]
            if listed == sorted(cache.glob("shards-*/*")):
                return sum(sizes)
        except FileNotFoundError:
            continue


def picture(colour, size=(6, 4), form="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), form)
    return file.getvalue()


def summary(value):
    """A value as the fixtures' expected.jsonl describes it."""

    def hashed(dtype, shape, data):
        return {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}

    if isinstance(value, bytes):
        return hashed("bytes", [len(value)], value)
    if isinstance(value, np.ndarray):
        return hashed(value.dtype.name, value.shape, value.tobytes())
    if isinstance(value, Image.Image):
        pixels = b"" if value.format == "JPEG" else value.tobytes()  # which vary with the decoder
        return hashed(f"image:{value.mode}", value.size[::-1], pixels)
    if isinstance(value, list | tuple):
        return list(map(summary, value))
    if isinstance(value, dict):
        return {key: summary(item) for key, item in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    as_text = isinstance(value, Decimal) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if as_text else value


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.gets[name] += 1
        if self.server.interfere(self, name):
            return
        if "Range" in self.headers and self.server.has_ranges:
            self.send_range()
        else:
            super().do_GET()

    def send_range(self):
        data = Path(self.translate_path(self.path)).read_bytes()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", last + 1 - first)
        self.end_headers()
        self.wfile.write(data[first : last + 1])

    def send_half(self):
        with self.send_head() as file:
            data = file.read()
        self.wfile.write(data[: len(data) // 2])
        self.wfile.flush()
        return True

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def served(folder):
    """A server with `url`, the count of `gets` by name, and `interfere`, which may answer in its place."""
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=str(folder))) as server:
        server.url, server.gets = f"http://127.0.0.1:{server.server_port}", Counter()
        server.interfere, server.handle_error = lambda handler, name: False, lambda *arguments: None
        server.has_ranges = True
        server.shard_gets = lambda: [count for name, count in server.gets.items() if "shard" in name]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
