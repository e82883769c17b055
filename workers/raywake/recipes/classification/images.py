"""Brings images of any form to one shape. It runs in Ray Data's tasks too, so it does not import torch."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raywake import InputError

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B")


def open_image(value: Any, where: str) -> Image.Image | np.ndarray:
    """From an image, a file's path or bytes, or Hugging Face's {bytes, path}. Numbers give [H, W, C]."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        return _plain(ImageOps.exif_transpose(value))
    if not isinstance(value, bytes | str | Path):
        return _as_array(value, where)
    try:
        with Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as image:
            upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image in {where}: {reason}. Remove or replace it.") from None
    return _plain(upright)


def _plain(upright: Image.Image) -> Image.Image:
    if upright.mode.startswith("I"):  # 16 bits, which convert() would clip
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright.convert("L" if upright.mode in GREY_MODES else "RGB")


def _as_array(value: Any, where: str) -> np.ndarray:
    try:
        pixels = np.asarray(_nested(value), np.float32)
    except (TypeError, ValueError):
        pixels = np.empty(0, np.float32)
    if pixels.ndim == 1 and (side := round(pixels.size**0.5)) ** 2 == pixels.size:
        pixels = pixels.reshape(side, side)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if (
        pixels.ndim != 3
        or pixels.shape[2] not in (1, 3, 4)
        or not pixels.size
        or not np.isfinite(pixels).all()
    ):
        raise InputError(
            f"An image in {where} is missing or has an unknown form. Store a file's bytes, or finite pixels "
            "as [H, W], [H, W, C], [C, H, W] or a flat square."
        )
    return pixels[:, :, :3]


def _nested(value: Any) -> Any:
    return [_nested(item) for item in value] if getattr(value, "dtype", None) == np.dtype(object) else value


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
