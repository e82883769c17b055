"""`raywake shard cat`, `info` and `verify`. They leave nothing in a cache."""

import base64
import json
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from raywake.errors import DamageError, InputError
from raywake.sizes import format_size
from raywake.storage.retry import RetryPolicy
from raywake.streaming import StreamingDataset
from raywake.streaming.cache.disk import Cache
from raywake.streaming.cache.download import Fetcher
from raywake.streaming.mds.decoding import Decoder
from raywake.streaming.mds.encodings import PICKLE
from raywake.streaming.mds.index import Index, Shard, read_index
from raywake.streaming.remote import Remote, open_remote
from raywake_service.console.progress import Display

TIMEOUT, RETRY_SECONDS = 60.0, 10.0
THREADS = 4
PROBLEMS_SHOWN = 20


@contextmanager
def _opened(location: str) -> Iterator[tuple[Remote, Index, Cache]]:
    """With a temporary cache, just large enough for a shard in each thread."""
    remote = open_remote(location, TIMEOUT)
    index = read_index(remote, RetryPolicy())
    limit = THREADS * max((shard.size for shard in index.shards), default=1)
    with TemporaryDirectory(prefix="raywake-") as directory:
        yield remote, index, Cache(directory, max(1, limit), 2 * TIMEOUT)


def json_lines(
    location: str, start: int, limit: int | None, columns: Sequence[str] | None, allow_pickle: bool
) -> Iterator[str]:
    with _opened(location) as (remote, index, cache):
        in_place = remote.directory and not any(shard.packed for shard in index.shards)
        dataset = StreamingDataset(
            location,
            None if in_place else cache.directory,
            cache.limit,
            columns=columns,
            allow_pickle=allow_pickle,
        )
        for number in range(len(dataset))[start:][:limit]:
            yield json.dumps(_plain(dataset[number]), ensure_ascii=False, default=repr)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.dtype.kind == "f" else value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Image.Image):
        return {
            "image": value.format or "pixels",
            "mode": value.mode,
            "width": value.width,
            "height": value.height,
        }
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def describe(location: str) -> dict[str, Any]:
    remote = open_remote(location, TIMEOUT)
    name, shards, metadata = read_index(remote, RetryPolicy())
    columns: dict[str, dict[str, None]] = {}
    for layout in dict.fromkeys(shard.columns for shard in shards):
        for column, encoding in zip(layout.names, layout.encodings, strict=True):
            columns.setdefault(column, {})[encoding] = None
    stored = [(shard.packed or shard.raw).size for shard in shards]
    return {
        "index": remote.where(name),
        "version": 2 if name.endswith(".json") else 1,
        "samples": sum(shard.samples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "stored_bytes": None if None in stored else sum(filter(None, stored)),
        "largest_shard_bytes": max((shard.size for shard in shards), default=0),
        "compression": sorted({shard.compression for shard in shards if shard.compression}),
        "hashed_shards": sum(map(_has_hash, shards)),
        "columns": {column: " or ".join(encodings) for column, encodings in columns.items()},
        "metadata": metadata,
    }


def as_text(facts: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}={item!s:.200}" for key, item in value.items())
        if isinstance(value, list):
            return ", ".join(value)
        return (
            format_size(value)
            if name.endswith("bytes")
            else f"{value:,}"
            if isinstance(value, int)
            else value
        )

    lines = {name.replace("_", " "): shown(name, value) for name, value in facts.items() if value is not None}
    return "\n".join(f"{name:21}{text or 'none'}" for name, text in lines.items())


def _has_hash(shard: Shard) -> bool:
    return bool(shard.raw.digest or (shard.packed and shard.packed.digest))


def verify(location: str) -> str:
    """Raises for all that is wrong, and not only the first."""
    with _opened(location) as (remote, index, cache), Display(sys.stderr) as display:
        fetcher = Fetcher(remote, cache, remote.directory is not None, True, RETRY_SECONDS)
        shards, problems, samples = [shard for shard in index.shards if shard.samples], [], 0
        pool = ThreadPoolExecutor(THREADS)
        try:
            for done, problem in enumerate(pool.map(lambda shard: _check(fetcher, shard), shards), 1):
                problems += [problem] if problem else []
                samples += shards[done - 1].samples
                display.counted("Verifying", samples, done / len(shards))
        finally:
            pool.shutdown(cancel_futures=True)
    if problems:
        count = f"{len(problems):,} of {len(shards):,} shards are not sound."
        raise DamageError("\n".join([count, *problems[:PROBLEMS_SHOWN]]))
    bare = sum(not _has_hash(shard) for shard in shards)
    caveat = (
        f" {bare:,} have no hash in the index, so an altered value in them would not show." if bare else ""
    )
    return f"{samples:,} samples in {len(shards):,} shards are sound.{caveat}"


def _check(fetcher: Fetcher, shard: Shard) -> str | None:
    columns = shard.columns
    safe = [name for name, how in zip(columns.names, columns.encodings, strict=True) if how != PICKLE]
    decoder = Decoder(columns, safe, {}, allow_pickle=False)
    try:
        data, offsets, _ = fetcher.map(shard, fetcher.entry(shard))
    except InputError as error:
        return str(error)
    for row in range(shard.samples):
        try:
            decoder.sample(data[offsets[row] : offsets[row + 1]])
        except ValueError as error:
            return f"Sample {row} of {fetcher.where(shard)} is damaged: {error}."
    return None
