"""Images in a column: as bare pixels, or as whole files. Either keeps the tags that say how they look."""

import io
import json
import struct
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from raywake.files.pixels import as_shown, gamma_of, orientation_of

# Writers store a file's bytes as they are, whatever the column's name. Formats that Pillow hands to
# another program, such as EPS, are left out.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
FORMATS += ("AVIF",) if find_spec("PIL.AvifImagePlugin") else ()  # since Pillow 11.2
_HEADER = struct.Struct("<3I")  # width, height, and the length of the mode's name
# In `pil`, this and JSON may follow the pixels. Other readers of MDS stop at the last pixel.
_TAGS_MARK = b"raywake tags 1\n"
_KEYED_MODES = ("1", "L", "I", "I;16", "P", "RGB")  # in which one value can stand for "transparent"
_MODES = {
    "JPEG": ("1", "L", "RGB", "RGBX", "CMYK", "YCbCr"),
    "PNG": ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA"),
}


def _checked(value: Any) -> Image.Image:
    if not isinstance(value, Image.Image):
        raise TypeError(f"expected a PIL image or a file's bytes; got {type(value).__name__}")
    value.load()
    return value


def _tags(image: Image.Image) -> dict[str, Any]:
    """What changes how the pixels look, by its keys in `info`. Of EXIF, that is only the orientation."""
    tags = {
        "icc_profile": image.info.get("icc_profile") or None,
        "transparency": image.info.get("transparency") if image.mode in _KEYED_MODES else None,
        "gamma": gamma_of(image.info),
    }
    if orientation := orientation_of(image):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        tags["exif"] = exif.tobytes()
    return {key: value for key, value in tags.items() if value is not None}


def encode_pixels(value: Any) -> bytes:
    image = _checked(value)
    parts = [_HEADER.pack(*image.size, len(image.mode)), image.mode.encode(), image.tobytes()]
    tags = _tags(image)
    if image.palette and (colours := image.getpalette(image.palette.mode)):
        tags["palette"] = {"data": colours, "mode": image.palette.mode}
    if tags:
        parts += _TAGS_MARK, json.dumps(tags, default=bytes.hex, separators=(",", ":")).encode()
    return b"".join(parts)


def decode_pixels(data: memoryview) -> Image.Image:
    width, height, length = _HEADER.unpack_from(data)
    mode, pixels = data[_HEADER.size : _HEADER.size + length], data[_HEADER.size + length :]
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels)} bytes cannot hold {width} x {height} pixels")
    image = Image.frombytes(str(mode, "ascii"), (width, height), pixels.tobytes())
    rest = pixels[height * len(Image.new(image.mode, (width, min(height, 1))).tobytes()) :]
    if rest[: len(_TAGS_MARK)] == _TAGS_MARK:
        _put_tags(image, rest[len(_TAGS_MARK) :].tobytes())
    return image


def _put_tags(image: Image.Image, text: bytes) -> None:
    try:
        tags = json.loads(text)
        if palette := tags.pop("palette", None):
            image.putpalette(palette["data"], palette["mode"])
        for key, value in tags.items():
            if isinstance(value, str):
                image.info[key] = bytes.fromhex(value)
            else:
                image.info[key] = tuple(value) if isinstance(value, list) else value
    except (TypeError, AttributeError):
        raise ValueError("its tags are damaged") from None


def encode_file(value: Any, format: str, **options: Any) -> bytes:
    image = _checked(value)
    if format == "PNG" and image.mode == "I" and not (np.asarray(image) >> 16).any():
        image = image.convert("I;16")
    if image.mode not in _MODES[format]:
        raise ValueError(
            f"{format} cannot hold an image of mode {image.mode}. Use the encoding pil, or convert the image "
            "with raywake.files.read_image"
        )
    tags = _tags(image)
    # JPEG has no place for these tags. What is no file any more has them left over from `convert`.
    if format == "JPEG" and image.format and tags.keys() & {"transparency", "gamma"}:
        image, tags = as_shown(image), {}
    if gamma := tags.pop("gamma", None):
        tags["pnginfo"] = PngImagePlugin.PngInfo()
        tags["pnginfo"].add(b"gAMA", struct.pack(">I", round(gamma * 100_000)))
    file = io.BytesIO()
    image.save(file, format, **tags, **options)
    return file.getvalue()


def decode_file(data: bytes | memoryview, min_size: int | None = None) -> Image.Image:
    """With `min_size`, a JPEG may be decoded smaller, down to that shorter side."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image file") from None
    if min_size:
        image.draft(None, (min_size, min_size))
    image.load()  # now, while it is known where a broken one came from
    return image
