"""Reads a dataset's index, of either MDS version, and refuses one that cannot be true."""

import gzip
import json
import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from raywake.errors import DamageError, InputError
from raywake.files.streams import Location, as_storage_path
from raywake.storage.retry import RetryPolicy
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.compression import CHUNK_BYTES, parse_compression
from raywake.streaming.mds.encodings import find_encoding
from raywake.streaming.mds.hashes import fastest
from raywake.streaming.remote import HttpRefusedError, Readable, Remote, is_url

INDEX, V1_INDEX, V1_GZIP_INDEX = INDEXES = "index.json", "index.mds", "index.mds.gz"
V1_MAGIC = 0xDA7AD06E
V1_HEADER = struct.Struct("<IIIqq")  # magic, version, shards, samples, bytes
MOST_BYTES = 2**32 - 1  # of a version 2 shard, whose offsets have 32 bits
V1_MOST_BYTES = 2**40
METADATA, METADATA_VERSION = "raywake", 1  # our key at the top of index.json, which other readers ignore


class ShardFile(NamedTuple):
    name: str
    size: int | None  # version 1 does not give a compressed file's
    digest: str | None = None


class Shard(NamedTuple):
    """A shard's entry. `raw` is the uncompressed file. Only the `compressed` one, if any, is stored."""

    samples: int
    columns: Columns
    raw: ShardFile
    compressed: ShardFile | None = None
    compression: str | None = None

    @property
    def size(self) -> int:
        return self.raw.size or 0

    @property
    def digest(self) -> str | None:
        return self.raw.digest


OTHER_FORMATS = (
    "Nor is there a Parquet or tar file. Give the folder that holds the index or the files, or convert other "
    "files with `raywake shard write`."
)


class Index(NamedTuple):
    name: str
    shards: list[Shard]
    metadata: dict[str, Any]


def read_index(remote: Remote, retry: RetryPolicy, others: str = OTHER_FORMATS) -> Index:
    """`others` is what the error for a missing index says about other formats."""
    refusal = None
    for name in INDEXES:
        try:
            return retry.attempt(partial(_read, remote, name), f"read {remote.where(name)}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except HttpRefusedError as error:
            refusal = refusal or error
        except (PermissionError, IsADirectoryError) as error:
            raise InputError(f"Cannot read {remote.where(name)}: {error.strerror or error}.") from None
    raise refusal or InputError(
        f"There is no {remote.where(INDEX)} and no {V1_INDEX}. {others} "
        "If the writer of shards did not finish, write them again."
    )


def has_index(location: Location) -> bool:
    """Whether a directory or URI holds shards. Always true of a URL: only shards are read from one."""
    if is_url(location):
        return True
    folder = as_storage_path(location)
    if folder.info().is_file:
        return False
    found = next(filter(folder.has, INDEXES), None)
    if found == INDEX:  # other tools name their files index.json too
        return folder.consume(INDEX, lambda chunks: b'"shards"' in next(chunks, b""))
    return found is not None


def _read(remote: Remote, name: str) -> Index:
    with remote.open(name) as file:
        try:
            if name == INDEX:
                return _parse_v2(json.loads(b"".join(iter(partial(file.read, CHUNK_BYTES), b""))))
            compressed = name == V1_GZIP_INDEX
            plain = gzip.GzipFile(fileobj=file, mode="rb") if compressed else file  # type: ignore[call-overload]
            return Index(name, _parse_v1(plain, compressed), {})
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (ValueError, TypeError, EOFError, RecursionError, zlib.error, gzip.BadGzipFile) as error:
            problem = str(error).rstrip(".")
    raise DamageError(f"{remote.where(name)} is not a sound MDS index: {problem}. Write the shards again.")


def _parse_v2(index: Any) -> Index:
    if not isinstance(index, dict) or index.get("version") != 2 or not isinstance(index["shards"], list):
        raise ValueError('expected an object with "version": 2 and a list of "shards"')
    layouts: dict[Any, Columns] = {}  # shared, since there may be a million shards

    def shard(entry: Any) -> Shard:
        if entry["format"] != "mds":
            raise ValueError(f"it has shards of the format {entry['format']!r:.40}")
        layout = tuple(tuple(entry[f"column_{key}"]) for key in ("names", "encodings", "sizes"))
        if layout not in layouts:
            layouts[layout] = _columns(*layout)
        raw = _file(entry["raw_data"], MOST_BYTES)
        compression = entry["compression"] or None
        compressed = None
        if compression:
            parse_compression(str(compression))
            compressed = _file(entry["zip_data"], 2 * MOST_BYTES)
        parsed = Shard(entry["samples"], layouts[layout], raw, compressed, compression)
        return _plausible(parsed, 4, MOST_BYTES)

    shards = list(map(shard, index["shards"]))
    ours = index.get(METADATA)
    if isinstance(ours, dict) and ours.get("version") == METADATA_VERSION:
        return Index(INDEX, shards, dict(ours["metadata"]))
    return Index(INDEX, shards, {})


def _columns(names: Any, encodings: Any, sizes: Any) -> Columns:
    if not 0 < len(set(names)) == len(names) == len(encodings) == len(sizes):
        raise ValueError("its columns' names, encodings and sizes do not match")
    for name, encoding, size in zip(names, encodings, sizes, strict=True):
        if not (isinstance(name, str) and isinstance(encoding, str)):
            raise ValueError("its columns' names and encodings are not text")
        expected = find_encoding(encoding).size
        if type(size) is not type(expected) or size != expected:
            raise ValueError(f"the column {name} is {encoding}, and so cannot have the size {size}")
    return Columns(names, encodings, sizes)


def _file(fields: Any, most: int) -> ShardFile:
    name, size = fields["basename"], fields["bytes"]
    if not isinstance(name, str) or {"", ".."} & set(name.split("/")) or {"\\", "\0"} & set(name):
        raise ValueError(f"the name {name!r:.200} is not a path inside the dataset's directory")
    if type(size) is not int or not 0 < size <= most:
        raise ValueError(f"{name} cannot have {size!r:.40} bytes")
    return ShardFile(name, size, fastest(fields["hashes"]))


def _plausible(shard: Shard, overhead: int, most: int) -> Shard:
    """Return the shard if its size can hold its samples, each with `overhead` more bytes."""
    samples = shard.samples
    each = shard.columns.least_bytes + overhead
    if type(samples) is not int or not 0 <= samples * each <= shard.size <= most:
        raise ValueError(f"{shard.raw.name} cannot have {samples!r:.40} samples in {shard.size} bytes")
    return shard


def v1_name(number: int) -> str:
    return f"{number:06}.mds"


def _parse_v1(file: Readable, compressed: bool) -> list[Shard]:
    """Read a version 1 index, but skip its long list of sample sizes: a shard's records give those too."""
    magic, version, count, samples, total = V1_HEADER.unpack(_take(file, V1_HEADER.size))
    if (magic, version) != (V1_MAGIC, 1):
        raise ValueError("it does not start as one of version 1 does")

    def numbers(code: str, count: int) -> tuple[int, ...]:
        data = _take(file, count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    counts = numbers("q", count)
    sizes = numbers("q", count)
    (width,) = numbers("I", 1)
    if (sum(counts), sum(sizes)) != (samples, total) or width not in (0, 1, 2, 4, 8):
        raise ValueError("its totals do not add up")
    _consume(file, samples * width if width else 8, len)
    (fields,) = numbers("I", 1)
    names = tuple(_take(file, length).decode() for length in numbers("I", fields))
    if file.read(1) or not names:
        raise ValueError("it does not end with the names of the fields")
    columns = Columns(names, ("bytes",) * len(names), (None,) * len(names), 1)
    shards = []
    for number, (held, size) in enumerate(zip(counts, sizes, strict=True)):
        shard = _plausible(Shard(held, columns, ShardFile(v1_name(number), size)), 0, V1_MOST_BYTES)
        if compressed:
            shard = shard._replace(compressed=ShardFile(f"{shard.raw.name}.gz", None), compression="gz")
        shards.append(shard)
    return shards


def _consume(file: Readable, size: int, use: Callable[[bytes], object]) -> None:
    """Pass the next `size` bytes to `use` in chunks, since a corrupt index may give an absurd size."""
    while size > 0:
        if not (chunk := file.read(min(size, CHUNK_BYTES))):
            raise ValueError("it ends early")
        use(chunk)
        size -= len(chunk)


def _take(file: Readable, size: int) -> bytes:
    chunks: list[bytes] = []
    _consume(file, size, chunks.append)
    return b"".join(chunks)
