"""Reads an image as a viewer shows it: upright, opaque, in 8 bits and in sRGB."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from PIL import Image

from raywake.errors import BadSampleError
from raywake.files.pixels import as_shown
from raywake.files.streams import open_bytes
from raywake.storage.path import StoragePath

_DRAWN_BY_PROGRAMS = ("EPS", "WMF")  # Pillow would hand these to another program


def read_image(value: Any, where: str, min_size: int | None = None) -> Image.Image:
    """An image as a viewer shows it: loaded, upright, and of mode L or RGB. Threads may call it at once.

    Args:
        value: a file's bytes, a path or a URI, a PIL image, or Hugging Face's `{bytes, path}`. A PIL image
            is not changed, and may be returned as it is.
        where: names the image in an error.
        min_size: the image may be decoded smaller, down to this shorter side, where that is faster.

    Raises:
        BadSampleError: the image is missing or damaged, or has more pixels than Pillow's limit.
    """
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike | StoragePath):
        value = _file_bytes(value, where)
    if not isinstance(value, bytes | bytearray | memoryview | Image.Image):
        found = "nothing" if value is None else f"a value of type {type(value).__name__}"
        raise BadSampleError(
            f"Cannot read the image in {where}: there is {found}, and no file's bytes or path."
        )
    with _refusing(where):
        return as_shown(value if isinstance(value, Image.Image) else _opened(value, min_size))


def _file_bytes(location: str | os.PathLike[str] | StoragePath, where: str) -> bytes:
    try:
        with open_bytes(location) as file:
            return file.read()
    except ValueError as error:  # an InputError, or a name that no file can have
        if str(location) == where:
            raise BadSampleError(str(error)) from None
        raise BadSampleError(f"Cannot read the image in {where}: {error}") from None


def _opened(data: bytes | bytearray | memoryview, min_size: int | None) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError(_why_unknown(bytes(data[:12]))) from None
    if image.format in _DRAWN_BY_PROGRAMS:
        raise ValueError(f"not an image file, but a drawing ({image.format})")
    if min_size:
        image.draft(None, (min_size, min_size))
    if image.info.get("default_image"):  # an animated PNG's stand-in, for viewers that cannot play it
        image.seek(1)
    return image


def _why_unknown(start: bytes) -> str:
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "it is HEIC, which Pillow does not read (JPEG and PNG are read)"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "it is a damaged TIFF, or one that Pillow does not read, such as 64-bit or float colour"
    return "not an image file"


@contextmanager
def _refusing(where: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise BadSampleError(
            f"Cannot read the image in {where}: it has more than {most:,} pixels. Scale it down."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many types at a damaged file
        raise BadSampleError(
            f"Cannot read the image in {where}: {error}. Replace it with a sound one of the same name."
        ) from None
