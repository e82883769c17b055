"""A checkpoint's weights as one safetensors file."""

from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO

from raywake.checkpoint.manifest import Checkpoint
from raywake.inference.export import encode_weights
from raywake.storage.transfer import COPY_BYTES, Bytes


def weights_of(checkpoint: Checkpoint, weights: str) -> tuple[int, Iterator[Bytes]]:
    """Its size and its chunks. Damage is found before the first is sent."""
    if not checkpoint.is_plain:
        chunks = encode_weights(checkpoint, weights)
        return sum(map(len, chunks)), iter(chunks)
    with checkpoint.verified(checkpoint.weights_file(weights)) as path:
        return path.stat().st_size, _read(path.open("rb"))  # once open, it outlasts being pruned


def _read(file: BinaryIO) -> Iterator[bytes]:
    with closing(file):
        while chunk := file.read(COPY_BYTES):
            yield chunk
