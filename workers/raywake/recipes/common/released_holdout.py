"""The hold-outs of runs that Raywake 0.1 started, whose assets name no rule. No new run uses them."""

import io
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raywake.recipes.common.holdout import require_small
from raywake.streaming import StreamingDataset


def every_nth(total: int, fraction: float) -> list[bool]:
    """For a folder's images and for text files, in their sorted order."""
    return [int((index + 1) * fraction) > int(index * fraction) for index in range(total)]


def evenly(total: int, fraction: float, fewest: int = 1, most: int | None = None) -> list[bool]:
    """For sentences, and for retrieval's images."""
    count = max(fewest, round(total * fraction))
    count = min(count, most or count)
    held = {(index + 1) * total // count - 1 for index in range(count)}
    return [index in held for index in range(total)]


def split_shards(
    shards: StreamingDataset, fraction: float, key: str, most: int | None = None
) -> tuple[StreamingDataset, StreamingDataset]:
    require_small(shards, key)
    if most and fraction * len(shards) > most:
        fraction = max(most / len(shards), 1e-6)
    return shards.split(fraction)


def by_pixels(value: Any, fraction: float, pixels_of: Callable[[Any], np.ndarray]) -> bool:
    """For an image in Parquet. The pixels are those without transparency or colour profile."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | str):
        with Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        value = image.convert("L" if image.mode in ("1", "L", "LA", "F") else "RGB")
        value.info = {}
    return zlib.crc32(pixels_of(value).tobytes()) < fraction * 2**32
