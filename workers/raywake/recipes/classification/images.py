"""Brings images of any form to one shape. It runs in Ray Data's tasks too, so it does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raywake.recipes.common.images import open_image, readable

CONVNET_LARGEST = 64  # pixels, unless `image_size` says otherwise


@dataclass(frozen=True)
class ImageFormat:
    """What the model is given: [channels, size, size] as uint8."""

    size: int
    channels: int
    white: float = 255.0  # the brightest value of images that are stored as numbers
    reduced: bool = False  # whether a large JPEG is decoded smaller, which changes its pixels a little

    @property
    def min_size(self) -> int | None:
        return self.size if self.reduced else None

    def __call__(self, value: Any, where: str) -> np.ndarray:
        image = open_image(value, where, self.min_size)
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
    for image in readable(images, lambda item: open_image(item[0], item[1], largest)):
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
