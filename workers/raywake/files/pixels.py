"""Turns a PIL image of any mode, depth and tags into the pixels that a viewer shows."""

import io
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_TAG = ExifTags.Base
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
_OVERSHOOT = 0.25  # of white: resampling and sharpening leave floats somewhat outside their range


def as_shown(image: Image.Image) -> Image.Image:
    """The image in mode L or RGB: itself if it needs nothing, or else a new one that has no tags."""
    image.load()  # turns a TIFF upright, and finds the tags that follow a PNG's pixels
    colours, alpha = _in_8_bits(image)
    shown = _in_srgb(colours, image.info)
    if alpha is not None and alpha.getextrema() != (255, 255):
        shown = _on_paper(shown, alpha)
    if orientation := orientation_of(image):
        shown = shown.transpose(_TURNS[orientation])
    if shown is not image:
        shown.info = {}
    return shown


def orientation_of(image: Image.Image) -> int | None:
    """A loaded image's EXIF orientation, unless it is upright. Viewers pass over damaged tags too."""
    try:
        orientation = image.getexif().get(_TAG.Orientation, 1)
        return int(orientation) if orientation in _TURNS else None
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def gamma_of(info: Mapping[Any, Any]) -> float | None:
    """A PNG's gamma, unless it is a screen's."""
    gamma = None if "srgb" in info else info.get("gamma")
    return gamma if gamma and abs(gamma * 2.2 - 1) > 0.05 else None


def _in_8_bits(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours as L, RGB or CMYK, and the opacity if there is one."""
    if image.mode.startswith(("I", "F")):
        key = image.info.get("transparency")
        alpha = None if key is None else Image.fromarray(np.asarray(image) != key).convert("L")
        return Image.fromarray(_grey_levels(image)), alpha
    if image.mode == "P" and not image.getpalette():  # it would be all black
        return Image.frombytes("L", image.size, image.tobytes()), None
    if image.mode in _STRAIGHT_ALPHA:
        image = image.convert(_STRAIGHT_ALPHA[image.mode])
    mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data and mode != "CMYK":
        image = image.convert(mode + "A")
        return image.convert(mode), image.getchannel("A")
    return image if image.mode == mode else image.convert(mode), None


def _grey_levels(image: Image.Image) -> np.ndarray:
    """Grey of more than 8 bits, which `convert` would clip."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_TAG.BitsPerSample, (16,))[0]
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        levels = (values >> (bits - 8)).astype(np.uint8)
    elif image.mode == "I" and bits == 32 and tags.get(_TAG.SampleFormat, (1,))[0] == 1:
        levels = _scaled(values.view(np.uint32))
    else:
        levels = _scaled(values)
    is_white_zero = tags.get(_TAG.PhotometricInterpretation) == 0  # Pillow applies it up to 8 bits
    return 255 - levels if is_white_zero else levels


def _scaled(values: np.ndarray) -> np.ndarray:
    """Floats and wide integers, whose files do not say what is white."""
    black, white = _range_of(values)
    levels = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).round().astype(np.uint8)


def _range_of(values: np.ndarray) -> tuple[float, float]:
    """0 to 1, 255 or 65,535 if the values fit that and use it, or else from the darkest to the brightest."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    slack = _OVERSHOOT if values.dtype.kind == "f" else 0
    for least, white in ((0, 1), (16, 255), (4096, 65535)):
        if least <= high <= white * (1 + slack) and low >= -high * slack:
            return 0, white
    return (low, high) if low < high else (0, 255)


def _in_srgb(colours: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    if isinstance(profile := info.get("icc_profile"), bytes) and profile:
        if convert := _from_profile(profile, colours.mode):
            return convert(colours)
    elif gamma := gamma_of(info):
        return colours.point(lambda level: round(255 * (level / 255) ** (1 / (gamma * 2.2))))
    return colours.convert("RGB") if colours.mode == "CMYK" else colours


@lru_cache(maxsize=32)
def _from_profile(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """What converts to sRGB. None for sRGB itself, and for a profile that is damaged or of another mode."""
    flags = ImageCms.Flags.BLACKPOINTCOMPENSATION | ImageCms.Flags.NOCACHE  # threads share the transform
    if mode == "L":
        flags |= ImageCms.Flags.NOOPTIMIZE  # or else the darkest levels are interpolated
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform.apply
    if mode == "L":
        probe = np.arange(256, dtype=np.uint8)[None]
        result = np.asarray(transform.apply(Image.fromarray(probe)))[:, :, 1]
        convert: Callable[[Image.Image], Image.Image] = partial(Image.Image.point, lut=result[0].tolist())
    else:
        probe = (17 * np.indices((16, 16, 16), np.uint8)).reshape(3, -1).T[None]
        result = np.asarray(transform.apply(Image.fromarray(probe)))
        convert = transform.apply
    # The many files that call themselves sRGB differ from each other by their rounding.
    return convert if np.abs(result.astype(int) - probe).mean() > 0.5 else None


def _on_paper(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, unless the drawing is all white and so would vanish. Then on black."""
    shown = Image.composite(colours, Image.new(colours.mode, colours.size, "white"), alpha)
    faintest, strongest = alpha.getextrema()
    if faintest != strongest and shown.convert("L").getextrema() == (255, 255):
        return Image.composite(colours, Image.new(colours.mode, colours.size, "black"), alpha)
    return shown
