"""Image files and colour profiles, written from their specifications where Pillow would not write them."""

import io
import itertools
import struct
import zlib

import numpy as np
from PIL import Image

# From linear red, green and blue to XYZ under D50, as ICC profiles have them.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
ADOBE_RGB = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
D50 = 0.9642, 1.0, 0.8249


def saved(image, format, **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def tiff(pixels, photometric=1, order="<", bits=None, data=None, extra=()):
    """An uncompressed TIFF of [H, W] or [H, W, C], of the array's own type."""
    height, width, channels = np.atleast_3d(pixels).shape
    data = data or pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    tags = {256: width, 257: height, 258: bits or 8 * pixels.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {277: channels, 278: height, 279: len(data), 339: 1 + "uif".index(pixels.dtype.kind)}
    tags |= dict(extra)
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return b"".join([head, data, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])


def png(size, depth, kind, rows, **chunks):
    """A PNG of these rows of bytes, with further chunks by name."""
    chunks = {"IHDR": struct.pack(">2I5B", *size, depth, kind, 0, 0, 0), **chunks}
    chunks |= {"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    bodies = (name.encode() + data for name, data in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


def srgb_levels(linear):
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def rgb_profile(matrix, gamma=None):
    """With a plain gamma, or else with sRGB's curve as a table, as cameras embed it."""
    tags = {f"{name}XYZ": b"XYZ " + bytes(4) + _fixed(*matrix[:, at]) for at, name in enumerate("rgb")}
    return _profile(b"mntrRGB XYZ ", tags | {f"{name}TRC": _curve(gamma) for name in "rgb"})


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {"kTRC": _curve(gamma)})


def grey_inks_profile():
    """A press on which cyan prints a grey of L* = 40, black prints black, and the other inks nothing."""
    corners = [
        (0 if k else 102 if c else 255, 128, 128) for c, _, _, k in itertools.product((0, 1), repeat=4)
    ]
    ramp = bytes(range(256))
    head = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + _fixed(*np.eye(3).ravel())
    return _profile(b"scnrCMYKLab ", {"A2B0": head + 4 * ramp + np.uint8(corners).tobytes() + 3 * ramp})


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _curve(gamma):
    x = np.linspace(0, 1, 1024)
    table = (
        [256 * gamma] if gamma else 65535 * np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    )
    return b"curv" + struct.pack(">4xI", len(table)) + np.round(table).astype(">u2").tobytes()


def _profile(kinds, tags):
    tags = {"wtpt": b"XYZ " + bytes(4) + _fixed(*D50), **tags}
    start, table, body = 132 + 12 * len(tags), struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name.encode() + struct.pack(">2I", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    head = struct.pack(">I4xI", start + len(body), 0x02100000) + kinds + bytes(12) + b"acsp" + bytes(28)
    return (head + _fixed(*D50)).ljust(128, b"\0") + table + body
