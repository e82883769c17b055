"""`read_image`, against the formats' specifications and colour arithmetic."""

import io
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from image_files import (
    ADOBE_RGB,
    D50,
    SRGB,
    grey_inks_profile,
    grey_profile,
    png,
    rgb_profile,
    saved,
    srgb_levels,
    tiff,
    turned,
)
from raywake import InputError
from raywake.files.images import read_image

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
DEEP = GREY.astype(np.uint16) * 257
COLOUR = np.random.default_rng(0).integers(60, 200, (8, 32, 3), dtype=np.uint8)
ADOBE = rgb_profile(ADOBE_RGB, 563 / 256)


def shown(value, **options):
    image = read_image(value, "here", **options)
    assert image.mode in ("L", "RGB")
    assert np.array_equal(read_image(image, "again"), image)
    return np.asarray(image)


def assert_shows(value, expected, levels=0):
    found = shown(value)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=levels)


# What the file holds of an upright picture, by where EXIF says that its first row and first column are.
STORED = {
    1: COLOUR,
    2: COLOUR[:, ::-1],
    3: COLOUR[::-1, ::-1],
    4: COLOUR[::-1],
    5: COLOUR.swapaxes(0, 1),
    6: COLOUR[:, ::-1].swapaxes(0, 1),
    7: COLOUR[::-1, ::-1].swapaxes(0, 1),
    8: COLOUR[::-1].swapaxes(0, 1),
    0: COLOUR,
    9: COLOUR,
}


@pytest.mark.parametrize("orientation", STORED)
def test_each_orientation_is_turned_upright_once(orientation):
    stored, exif = STORED[orientation], turned(orientation)
    for data in (
        saved(stored, "PNG", exif=exif),
        saved(stored, "WEBP", exif=exif, lossless=True),
        tiff(stored, 2, extra={274: orientation}),
    ):
        assert_shows(data, COLOUR)
        assert_shows(Image.open(io.BytesIO(data)), COLOUR)
    assert_shows(saved(stored, "JPEG", exif=exif, quality=100, subsampling=0), COLOUR, 4)


def test_damaged_tags_are_passed_over():
    assert_shows(saved(COLOUR, "PNG", exif=b"Exif\0\0nonsense"), COLOUR)
    for profile in (b"nonsense", ADOBE[:200], grey_profile(1)):
        assert_shows(saved(COLOUR, "PNG", icc_profile=profile), COLOUR)


TWELVE_BITS = np.packbits((GREY.astype(int) * 16 + 7)[..., None] >> np.arange(11, -1, -1) & 1).tobytes()
GREYS = {
    "16-bit PNG": png((32, 8), 16, 0, [row.astype(">u2").tobytes() for row in DEEP]),
    "16-bit TIFF": tiff(DEEP),
    "big-endian TIFF": tiff(DEEP, order=">"),
    "12-bit TIFF": tiff(DEEP, bits=12, data=TWELVE_BITS),
    "white is zero": tiff(255 - GREY, 0),
    "white is zero, 16 bits": tiff(65535 - DEEP, 0),
    "white is zero, floats": tiff(1 - GREY / np.float32(255), 0),
    "floats to 1": tiff(GREY / np.float32(255)),
    "floats to 255": tiff(GREY.astype(np.float32)),
    "floats to 65,535": tiff(DEEP.astype(np.float32)),
    "floats from -1": tiff(GREY / np.float32(127.5) - 1),
    "heights in metres": tiff(GREY / np.float32(4) + 1200),
    "Hounsfield units": tiff(GREY.astype(np.int16) * 16 - 1024),
    "32 bits": tiff(GREY.astype(np.uint32) * 0x01010101),
    "32 bits that hold 8": Image.fromarray(GREY.astype(np.int32)),
    "32 bits that hold 16": Image.fromarray(DEEP.astype(np.int32)),
    "10-bit PGM": b"P5 32 8 1023\n" + (GREY * (1023 / 255)).round().astype(">u2").tobytes(),
    "a palette that was lost": Image.frombytes("P", (32, 8), GREY.tobytes()),
}


@pytest.mark.parametrize("kind", GREYS)
def test_grey_of_any_depth_keeps_all_its_levels(kind):
    assert_shows(GREYS[kind], GREY)


def test_a_dark_image_stays_dark_and_stray_floats_do_not_set_the_scale():
    assert_shows(tiff(np.float32([[0.2, 0.4]])), [[51, 102]])
    assert_shows(b"P5 2 1 65535\n" + struct.pack(">2H", 200, 600), [[0, 2]])
    assert_shows(tiff(np.float32([[-0.03, 0.2, 1.04, np.nan, np.inf]])), [[0, 51, 255, 0, 255]])
    assert_shows(tiff(np.float32([[np.nan, np.nan]])), [[0, 0]])


def test_one_bit_and_deep_colour():
    assert_shows(png((3, 1), 1, 0, [b"\xa0"]), [[255, 0, 255]])
    assert_shows(tiff(np.zeros((1, 3), np.uint8), 0, bits=1, data=b"\xa0\0"), [[0, 255, 0]])
    deep = COLOUR.astype(np.uint16) * 257
    assert_shows(tiff(deep, 2), COLOUR)
    assert_shows(png((32, 8), 16, 2, [row.astype(">u2").tobytes() for row in deep]), COLOUR)


def test_what_is_transparent_lies_on_white():
    opacity = GREY / 255
    on_white = COLOUR * opacity[..., None] + 255 * (1 - opacity[..., None])
    for format, options in {"PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}.items():
        assert_shows(saved(np.dstack([COLOUR, GREY]), format, **options), on_white, 1)
    multiplied = np.dstack([(COLOUR * opacity[..., None]).round(), GREY]).astype(np.uint8)
    assert_shows(tiff(multiplied, 2, extra={338: 1}), on_white, 2)
    assert_shows(Image.frombytes("RGBa", (32, 8), multiplied.tobytes()), on_white, 2)
    assert_shows(saved(np.dstack([0 * GREY, GREY]), "PNG"), 255 - GREY)


def test_transparent_palette_entries_and_colour_keys():
    palette = bytes([0, 0, 0, 200, 0, 0, 0, 0, 0])
    expected = [[[255, 255, 255], [244, 204, 204], [0, 0, 0]]]
    assert_shows(png((3, 1), 8, 3, [b"\0\1\2"], PLTE=palette, tRNS=bytes([0, 51])), expected)
    image = Image.frombytes("P", (3, 1), b"\0\1\2")
    image.putpalette(palette)
    assert_shows(saved(image, "GIF", transparency=0), [[[255, 255, 255], [200, 0, 0], [0, 0, 0]]])
    assert_shows(png((2, 1), 8, 0, [b"\7\10"], tRNS=b"\0\7"), [[255, 8]])
    assert_shows(png((2, 1), 16, 0, [b"\7\1\7\2"], tRNS=b"\7\1"), [[255, 7]])
    assert_shows(png((2, 1), 8, 2, [b"\1\2\3\1\2\4"], tRNS=b"\0\1\0\2\0\3"), [[[255] * 3, [1, 2, 4]]])


def test_a_drawing_that_is_all_white_lies_on_black():
    assert_shows(saved(np.dstack([np.full_like(GREY, 255), GREY]), "PNG"), GREY)
    assert_shows(Image.new("LA", (1, 1)), [[255]])


def test_colour_profiles_are_converted_to_srgb():
    expected = srgb_levels((COLOUR / 255) ** (563 / 256) @ (np.linalg.inv(SRGB) @ ADOBE_RGB).T)
    assert np.abs(expected - COLOUR).mean() > 5
    for format in ("PNG", "TIFF"):
        assert_shows(saved(COLOUR, format, icc_profile=ADOBE), expected, 2)
    palette = Image.fromarray(GREY)
    palette.putpalette(COLOUR.tobytes())
    assert_shows(saved(palette, "PNG", icc_profile=ADOBE), expected, 2)
    assert_shows(saved(GREY, "PNG", icc_profile=grey_profile(1)), srgb_levels(GREY / 255), 1)
    linear = png((32, 8), 8, 0, map(bytes, GREY), gAMA=struct.pack(">I", 100_000))
    assert_shows(linear, 255 * (GREY / 255) ** (1 / 2.2), 0.5)


def test_an_srgb_image_is_not_touched():
    usual = png((32, 8), 8, 2, [row.tobytes() for row in COLOUR], gAMA=struct.pack(">I", 45455))
    for data in (saved(COLOUR, "JPEG", icc_profile=rgb_profile(SRGB), exif=turned(1)), usual):
        image = Image.open(io.BytesIO(data))
        assert read_image(image, "here") is image


def test_inks_and_lab():
    inks = np.uint8([[[0, 0, 0, 0], [255, 0, 0, 0], [0, 0, 0, 255]]])
    assert_shows(tiff(inks, 5), [[[255, 255, 255], [0, 255, 255], [0, 0, 0]]])
    cyan = Image.new("CMYK", (1, 1), (255, 0, 0, 0))
    assert_shows(saved(cyan, "JPEG"), [[[0, 255, 255]]], 1)
    grey = srgb_levels(((40 + 16) / 116) ** 3)
    assert_shows(saved(cyan, "JPEG", icc_profile=grey_inks_profile()), [[[grey] * 3]], 2)
    lightness, a, b = 60, 30, -20
    xyz = ((lightness + 16) / 116 + np.array([a / 500, 0, -b / 200])) ** 3 * D50
    lab = np.uint8([[[lightness * 2.55 + 0.5, a, 256 + b]] * 2])
    assert_shows(tiff(lab, 8), [[srgb_levels(np.linalg.solve(SRGB, xyz))] * 2], 2)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_taken(format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert_shows(saved(red, format, save_all=True, append_images=[blue]), red, 2)
    if format == "PNG":
        assert_shows(saved(blue, format, save_all=True, append_images=[red, blue], default_image=True), red)


def test_each_form_of_value_gives_the_same_and_a_given_image_is_not_changed(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := saved(STORED[6], "PNG", exif=turned(6)))
    image = Image.open(io.BytesIO(data))
    for value in (path, str(path), path.as_uri(), memoryview(data), bytearray(data), image):
        assert_shows(value, COLOUR)
    assert_shows({"bytes": data, "path": "gone.png"}, COLOUR)
    assert_shows({"bytes": None, "path": str(path)}, COLOUR)
    assert (image.size, image.getexif()[0x0112]) == ((8, 32), 6)


@pytest.mark.parametrize(
    ("least", "shape"), [(None, (640, 480)), (60, (80, 60)), (61, (160, 120)), (999, (640, 480))]
)
def test_a_jpeg_is_decoded_smaller_but_not_below_the_size(least, shape):
    ramp = np.add.outer(np.arange(640) / 8, np.arange(480) / 3).astype(np.uint8)
    found = shown(saved(np.rot90(ramp), "JPEG", exif=turned(6), quality=95), min_size=least)
    scale = 640 // shape[0]
    np.testing.assert_allclose(found, ramp.reshape(shape[0], scale, shape[1], scale).mean((1, 3)), atol=2)


def test_threads_share_a_profile():
    files = [saved(np.roll(COLOUR, shift, 1), "PNG", icc_profile=ADOBE) for shift in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for shift, found in enumerate(pool.map(shown, files)):
            assert np.array_equal(found, np.roll(shown(files[0]), shift, 1))


REFUSED = {
    "not an image file": b"<html>404</html>",
    "image file is truncated": saved(COLOUR, "JPEG", quality=100)[:-50],
    "it has more than 178,956,970 pixels. Scale it down.": png((20_000, 9_000), 8, 2, []),
    "it is HEIC": b"\0\0\0\x18ftypheic" + bytes(40),
    "it is a damaged TIFF, or one that Pillow does not read": tiff(GREY.astype(np.float64)),
    "not an image file, but a drawing (EPS)": saved(COLOUR, "EPS"),
    "there is nothing": {"bytes": None, "path": None},
    "there is a value of type int": 7,
    "Cannot read gone.png": "gone.png",
}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_cannot_be_read_is_named(problem):
    with pytest.raises(InputError, match=re.escape(f"Cannot read the image in row 3: {problem}")):
        read_image(REFUSED[problem], "row 3")
