"""Brings images of any form to one shape. It runs in Ray Data's tasks too, so it does not import torch."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raywake.recipes.common.images import open_image


@dataclass(frozen=True)
class ImageFormat:
    """What the model is given: [channels, size, size] as uint8."""

    size: int
    channels: int
    white: float = 255.0  # the brightest value of images that are stored as numbers
    reduced: bool = False  # whether a large JPEG is decoded smaller, which changes its pixels a little

    def __call__(self, value: Any, where: str) -> np.ndarray:
        image = open_image(value, where, self.size if self.reduced else None)
        if isinstance(image, np.ndarray):
            pixels = (image * (255 / self.white)).round().clip(0, 255).astype(np.uint8)
            image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        mode = "L" if self.channels == 1 else "RGB"
        if image.mode != mode:  # or else `convert` would copy it
            image = image.convert(mode)
        if image.size != (self.size, self.size):
            image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def guess_format(images: Iterable[tuple[Any, str]], largest: int) -> ImageFormat:
    """The format that suits some of the training images, each with its name. One is held at a time."""
    sides, channels, peaks = [], [], []
    for value, where in images:
        image = open_image(value, where, largest)
        if isinstance(image, np.ndarray):
            height, width, depth = image.shape
            peaks.append(float(image.max()))
        else:
            height, width, depth = image.height, image.width, len(image.getbands())
        sides.append(min(height, width))
        channels.append(depth)
    brightest = max(peaks, default=255)
    white = next((limit for limit in (1.0, 255.0, 65535.0) if brightest <= limit), brightest)
    return ImageFormat(min(int(np.median(sides)), largest), max(channels), white, reduced=True)


def first_version_pixels(value: Any, where: str, format: ImageFormat) -> np.ndarray:
    """The pixels without transparency or colour profile, by which runs of asset version 1 hold images out."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | str):
        with Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        value = image.convert("L" if image.mode in ("1", "L", "LA", "F") else "RGB")
        value.info = {}
    return format(value, where)
