"""The hashes that an MDS index may give for a file."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import xxhash

Chunk = TypeVar("Chunk", bound=bytes | bytearray | memoryview)
# The fastest first.
HASHES = (
    *("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "sha224", "blake2b", "sha512"),
    *("sha384", "md5", "blake2s", "sha3_224", "sha3_256", "sha3_384", "sha3_512"),
)


def _new(name: str) -> Any:
    return getattr(xxhash, name)() if name.startswith("xxh") else hashlib.new(name, usedforsecurity=False)


def digests(data: bytes | memoryview, names: Iterable[str]) -> dict[str, str]:
    found = {name: _new(name) for name in names}
    for state in found.values():
        state.update(data)
    return {name: state.hexdigest() for name, state in found.items()}


def fastest(hashes: Mapping[str, Any]) -> str | None:
    """Of the hashes that an index gives for a file, the fastest to check, as NAME:DIGEST."""
    return next((f"{name}:{hashes[name]}".lower() for name in HASHES if name in hashes), None)


def checked(chunks: Iterable[Chunk], size: int, digest: str | None) -> Iterator[Chunk]:
    """Yield the chunks, up to `size` bytes. Raises ValueError unless they have this size and digest."""
    name, _, expected = (digest or "").partition(":")
    state = _new(name) if name else None
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > size:
            raise ValueError(f"it has more than the {size} bytes that the index gives")
        if state:
            state.update(chunk)
        yield chunk
    if total != size:
        raise ValueError(f"it has {total} bytes, and the index gives {size}")
    if state and state.hexdigest() != expected:
        raise ValueError(f"its {name} hash is not the one in the index")
