"""Images in a column: as bare pixels, or as whole files."""

import io
import struct
from typing import Any

from PIL import Image

# Writers store a file's bytes as they are, whatever the column's name. Formats that Pillow hands to
# another program, such as EPS, are left out.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_HEADER = struct.Struct("<3I")  # width, height, and the length of the mode's name


def _checked(value: Any) -> Image.Image:
    if not isinstance(value, Image.Image):
        raise TypeError(f"expected a PIL image or a file's bytes; got {type(value).__name__}")
    return value


def encode_pixels(value: Any) -> bytes:
    image = _checked(value)
    return _HEADER.pack(*image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


def decode_pixels(data: memoryview) -> Image.Image:
    width, height, length = _HEADER.unpack_from(data)
    mode, pixels = data[_HEADER.size : _HEADER.size + length], data[_HEADER.size + length :]
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels)} bytes cannot hold {width} x {height} pixels")
    return Image.frombytes(str(mode, "ascii"), (width, height), pixels.tobytes())


def encode_file(value: Any, **options: Any) -> bytes:
    file = io.BytesIO()
    _checked(value).save(file, **options)
    return file.getvalue()


def decode_file(data: bytes | memoryview) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image file") from None
    image.load()  # now, while it is known where a broken one came from
    return image
