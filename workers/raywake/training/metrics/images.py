"""The images that a task logs, as PNG files in the run."""

import hashlib
import io
import re
from collections import deque
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin
from torch import Tensor

from raywake.errors import InputError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FILE_PATTERNS, IMAGES

NAME_BYTES = 150  # a file's name may have 255
_PLAIN_NAME = re.compile(r"[a-z0-9_/-]+")


class ImageWriter:
    """`add` touches no storage, and may run while another thread is in `flush`."""

    def __init__(self, run: StoragePath, resumed_from: int) -> None:
        self._folder = run / IMAGES
        self._unwritten: deque[tuple[int, str, np.ndarray]] = deque()
        names = self._folder.entries()
        self._folder.clear_partial_files(names)
        for name, info in names.items():
            found = re.fullmatch(FILE_PATTERNS[IMAGES], name)
            if found and info.is_file and int(found["step"]) > resumed_from:  # that step was lost
                self._folder.delete(name)

    def add(self, name: str, pixels: np.ndarray, step: int) -> None:
        self._unwritten.append((step, name, pixels))

    def flush(self) -> None:
        for _ in range(len(self._unwritten)):
            step, name, pixels = self._unwritten[0]
            self._folder.write(file_name(step, name), _png(name, pixels))
            self._unwritten.popleft()  # only now, so that a failed write is tried again


def file_name(step: int, name: str) -> str:
    """Slashes become dots. A hash keeps apart the names that differ only in case, or in what is replaced."""
    text = re.sub(r"[^\w/-]", "_", name).replace("/", ".")
    if len(name) > NAME_BYTES or not _PLAIN_NAME.fullmatch(name):
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
        text = f"{text.encode()[:NAME_BYTES].decode(errors='ignore')}~{digest}"
    return f"step-{step:08d}-{text}.png"


def pixels_of(name: str, image: Any) -> np.ndarray:
    """A copy, as [3, H, W] in uint8."""
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).cpu().numpy()
    pixels = np.array(image)
    if not pixels.size or (pixels.ndim != 2 and (pixels.ndim != 3 or len(pixels) not in (1, 3))):
        raise InputError(
            f"log_image({name!r}) got shape {pixels.shape}; it takes [H, W], [1, H, W] or [3, H, W]."
        )
    if pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
    return np.broadcast_to(pixels, (3, *pixels.shape[-2:]))


def image_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.transpose(1, 2, 0))


def _png(name: str, pixels: np.ndarray) -> bytes:
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_itxt("Title", name.encode(errors="backslashreplace"))
    image_of(pixels).save(file, "PNG", pnginfo=notes)
    return file.getvalue()
