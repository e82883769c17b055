"""Finds and opens images. It runs in Ray Data's tasks too, so it does not import torch."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from raywake import BadSampleError
from raywake.files import IMAGE_SUFFIXES, StoragePath, find_files, read_image

Item = TypeVar("Item")
Read = TypeVar("Read")


def image_files(folder: Path) -> list[Path]:
    """The images at any depth, sorted folder by folder. Stored runs depend on that order."""
    if not folder.is_dir():
        return []
    root = StoragePath.at(os.path.abspath(folder))
    return sorted(
        folder / file.path.removeprefix(root.path).lstrip("/") for file in find_files(root, IMAGE_SUFFIXES)
    )


def open_image(value: Any, where: str, min_size: int | None = None) -> Image.Image | np.ndarray:
    """Open anything that `read_image` takes. Pixels that are given as numbers become [H, W, C]."""
    if isinstance(value, Image.Image | bytes | memoryview | str | Path | dict):
        return read_image(value, where, min_size)
    return _as_array(value, where)


def readable(items: Iterable[Item], read: Callable[[Item], Read]) -> Iterator[Read]:
    """Read each item, and pass over the bad ones, unless all are. The run skips or reports them later."""
    problem, has_read = "", False
    for item in items:
        try:
            yield read(item)
            has_read = True
        except BadSampleError as error:
            problem = problem or str(error)
    if problem and not has_read:
        raise BadSampleError(problem)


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
        raise BadSampleError(
            f"An image in {where} is missing or has an unknown form. Store a file's bytes, or finite pixels "
            "as [H, W], [H, W, C], [C, H, W] or a flat square."
        )
    return pixels[:, :, :3]


def _nested(value: Any) -> Any:
    return [_nested(item) for item in value] if getattr(value, "dtype", None) == np.dtype(object) else value
