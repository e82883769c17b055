"""A split's tokens in the run, as shards of equal blocks, read in place or through the cache."""

from collections.abc import Iterable

import numpy as np
import xxhash

from raywake.files import StoragePath
from raywake.streaming import ShardWriter, StreamingDataset

RECORD, FORMAT, VERSION = "tokens.json", "raywake.tokens", 1
BLOCK = 4096  # tokens in each sample but the last
SHARD_BYTES = "16MB"


def store_tokens(location: str, arrays: Iterable[np.ndarray], vocabulary: int) -> str:
    """Write the tokens, and then their record. Returns their digest."""
    dtype = "uint16" if vocabulary <= 2**16 else "uint32"
    digest, count, left = xxhash.xxh3_128(), 0, np.empty(0, dtype)
    with ShardWriter(location, {"tokens": f"ndarray:{dtype}"}, size_limit=SHARD_BYTES) as writer:
        for tokens in arrays:
            digest.update(tokens.data)
            count += len(tokens)
            *blocks, left = _blocks(np.concatenate([left, tokens.astype(dtype)]))
            for block in blocks:
                writer.write({"tokens": block})
        if len(left):
            writer.write({"tokens": left})
    fields = {"tokens": count, "block": BLOCK, "digest": digest.hexdigest()}
    StoragePath.at(location).write_record(RECORD, FORMAT, VERSION, fields)
    return digest.hexdigest()


def _blocks(tokens: np.ndarray) -> list[np.ndarray]:
    """The full blocks, and what is left."""
    return np.split(tokens, range(BLOCK, len(tokens) + 1, BLOCK))


def open_tokens(location: str, digest: str) -> "StoredTokens | None":
    """None if these tokens have gone, as when an export's run was deleted or started anew."""
    folder = StoragePath.at(location)
    if not folder.has(RECORD):
        return None
    record = folder.read_record(RECORD, FORMAT, VERSION)
    if record.get("digest") != digest:
        return None
    return StoredTokens(StreamingDataset(location), record["tokens"], record["block"])


class StoredTokens:
    def __init__(self, blocks: StreamingDataset, count: int, block: int) -> None:
        self._blocks, self._count, self._block = blocks, count, block

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._count)
        first, offset = divmod(start, self._block)
        blocks = [self._blocks[number]["tokens"] for number in range(first, -(-stop // self._block))]
        return np.concatenate(blocks)[offset : offset + stop - start]
