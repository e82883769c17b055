"""Holds samples out for validation by a hash of their identity, so that other samples do not move them.

Stored runs rely on these hashes, so they must stay as they are.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from raywake import InputError
from raywake.streaming import StreamingDataset

MOST_BYTES = 4 * 2**30
RULE = {"hold_out": "identity"}  # in the assets of a run that follows this module


def follows_rule(asset: Mapping[str, Any]) -> bool:
    """If not, the run keeps to `released_holdout`."""
    return RULE.items() <= asset.items()


def hash_of(identity: str | bytes) -> int:
    data = identity.encode(errors="surrogatepass") if isinstance(identity, str) else identity
    return xxhash.xxh3_64_intdigest(data)


def hashes_of(identities: Iterable[str | bytes]) -> np.ndarray:
    return np.fromiter(map(hash_of, identities), np.uint64)


def row_hashes(file: str, rows: int) -> np.ndarray:
    """For rows that have no name: the outputs of SplitMix64, seeded with the hash of their file's name."""
    state = np.arange(1, rows + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(hash_of(file))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(31)


def usual_limit(fraction: float) -> np.uint64:
    """The rule: a sample is held out if its hash is below this."""
    return np.uint64(int(fraction * 2**64))


def limit_for(
    hashes: np.ndarray, fraction: float, where: str, key: str, fewest: int = 1, most: int | None = None
) -> np.uint64:
    """The usual limit, moved only as far as gives each side `fewest` identities and holds out `most`.

    An error names `where`, and advises to set `key`, for separate validation data.
    """
    ordered = np.sort(hashes)  # `np.unique` takes many times as long
    distinct = np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))
    if len(distinct) < 2 * fewest:
        raise InputError(
            f"{where} has too few different samples to hold some out: {len(distinct)}, where it takes "
            f"{2 * fewest}. Give it more, set {key}, or set task.val_fraction=0."
        )
    count = int(distinct.searchsorted(usual_limit(fraction)))
    return distinct[min(max(count, fewest), len(distinct) - fewest, most or len(distinct))]


def are_held_out(
    identities: Iterable[str], fraction: float, where: str, fewest: int = 1, most: int | None = None
) -> list[bool]:
    hashes = hashes_of(identities)
    return (hashes < limit_for(hashes, fraction, where, "task.val", fewest, most)).tolist()


def split_shards(
    shards: StreamingDataset, fraction: float, where: str, key: str, most: int | None = None
) -> tuple[StreamingDataset, StreamingDataset]:
    """The rest, and the held-out samples. Their identity is a tar's key, or else a file's name and a row."""
    require_small(shards, key)
    parts = [
        row_hashes(file.name, file.samples) if file.keys is None else hashes_of(file.keys)
        for file in shards.files()
    ]
    hashes = np.concatenate([np.empty(0, np.uint64), *parts])
    return shards.set_apart(np.flatnonzero(hashes < limit_for(hashes, fraction, where, key, most=most)))


def require_small(shards: StreamingDataset, key: str) -> None:
    if shards.nbytes > MOST_BYTES:
        raise InputError(
            f"The shards have {shards.nbytes / 2**30:,.0f} GB, and each validation would fetch them for its "
            f"held-out samples. Give {key} shards of its own, or set task.val_fraction=0."
        )
