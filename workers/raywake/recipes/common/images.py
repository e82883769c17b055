"""Finds and opens images. It runs in Ray Data's tasks too, so it does not import torch."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raywake import InputError
from raywake.files import IMAGE_SUFFIXES, StoragePath, find_files

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B")


def image_files(folder: Path) -> list[Path]:
    """The images at any depth, sorted folder by folder. Hold-outs depend on that order."""
    if not folder.is_dir():
        return []
    root = StoragePath.at(os.path.abspath(folder))
    return sorted(
        folder / file.path.removeprefix(root.path).lstrip("/") for file in find_files(root, IMAGE_SUFFIXES)
    )


def open_image(value: Any, where: str) -> Image.Image | np.ndarray:
    """Open an image, a file's path or bytes, or Hugging Face's {bytes, path}. Numbers become [H, W, C]."""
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
    side = round(pixels.size**0.5)
    if pixels.ndim == 1 and side**2 == pixels.size:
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
