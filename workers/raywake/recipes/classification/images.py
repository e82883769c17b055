"""Brings images of any form to one shape. It runs in Ray Data's tasks too, so it does not import torch."""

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

    def __call__(self, value: Any, where: str) -> np.ndarray:
        image = open_image(value, where)
        if isinstance(image, np.ndarray):
            pixels = (image * (255 / self.white)).round().clip(0, 255).astype(np.uint8)
            image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        image = image.convert("L" if self.channels == 1 else "RGB")
        if image.size != (self.size, self.size):
            image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def guess_format(samples: list[Image.Image | np.ndarray], largest: int) -> ImageFormat:
    """The format that suits some of the training images."""
    arrays = [np.atleast_3d(np.asarray(sample)) for sample in samples]
    size = int(np.median([min(array.shape[:2]) for array in arrays]))
    brightest = max(
        (float(sample.max()) for sample in samples if isinstance(sample, np.ndarray)), default=255
    )
    white = next((limit for limit in (1.0, 255.0, 65535.0) if brightest <= limit), brightest)
    return ImageFormat(min(size, largest), max(array.shape[2] for array in arrays), white)
