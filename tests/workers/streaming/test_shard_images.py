"""A PIL image comes back from a shard with its mode and its numbers, and looks as it did."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from image_files import ADOBE_RGB, png, rgb_profile, saved, turned
from raywake import InputError
from raywake.files.images import read_image
from raywake.streaming import ShardWriter, StreamingDataset

GREY = np.arange(60, 90, dtype=np.uint8).reshape(3, 10)
COLOUR = np.dstack([GREY + 100, GREY, GREY + 50])
ROWS = list(map(bytes, GREY))
PALETTE = np.random.default_rng(0).bytes(768)
FOR_ANY = {
    "orientation": saved(COLOUR, "JPEG", exif=turned(6)),
    "a TIFF's orientation": saved(COLOUR, "TIFF", exif=turned(6)),
    "profile": saved(COLOUR, "JPEG", icc_profile=rgb_profile(ADOBE_RGB, 2.2)),
    "gamma": png((10, 3), 8, 0, ROWS, gAMA=struct.pack(">I", 100_000)),
    "colour key": saved(COLOUR[:1, :1], "PNG", transparency=(160, 60, 110)),
}
NOT_FOR_JPEG = {
    "palette": png((10, 3), 8, 3, ROWS, PLTE=PALETTE),
    "transparent entry": png((10, 3), 8, 3, ROWS, PLTE=PALETTE, tRNS=b"\xff" * 61 + b"\0"),
    "translucent entries": png((10, 3), 8, 3, ROWS, PLTE=PALETTE, tRNS=bytes(range(256))),
    "alpha": saved(np.dstack([COLOUR, GREY]), "PNG"),
    "16 bits": saved(GREY.astype(np.uint16) * 300, "PNG"),
    "1 bit": saved(GREY % 3 == 0, "PNG", exif=turned(3)),
}


def stored(folder, encoding, value, **options):
    with ShardWriter(folder, {"image": encoding}) as writer:
        writer.write({"image": value})
    return StreamingDataset(folder, **options)[0]["image"]


def opened(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("encoding", ["pil", "png"])
def test_lossless_encodings_keep_the_numbers_and_the_look(tmp_path, encoding):
    files = FOR_ANY | NOT_FOR_JPEG
    images = [*map(opened, files.values()), Image.fromarray(np.dstack([COLOUR, GREY])).quantize(9)]
    found = stored(tmp_path, f"list[{encoding}]", images)
    for name, image, back in zip([*files, "quantized"], images, found, strict=True):
        assert (back.mode, back.tobytes()) == (image.mode, image.tobytes()), name
        assert np.array_equal(read_image(back, name), read_image(files.get(name, image), name)), name


def test_jpeg_keeps_the_look(tmp_path):
    found = stored(tmp_path, "list[jpeg]", list(map(opened, FOR_ANY.values())))
    for (name, data), back in zip(FOR_ANY.items(), found, strict=True):
        np.testing.assert_allclose(read_image(back, name), read_image(data, name), atol=4, err_msg=name)


def test_of_exif_only_the_orientation_is_kept(tmp_path):
    (exif := turned(8))[0x013B] = "an artist"
    assert dict(stored(tmp_path, "jpeg", opened(saved(COLOUR, "JPEG", exif=exif))).getexif()) == {0x0112: 8}


def test_pil_is_what_other_readers_of_mds_expect(tmp_path):
    options = {"decoders": {"image": bytes}}
    plain = stored(tmp_path / "plain", "pil", Image.fromarray(GREY), **options)
    assert plain == struct.pack("<3I", 10, 3, 1) + b"L" + GREY.tobytes()
    tagged = stored(tmp_path / "tagged", "pil", opened(NOT_FOR_JPEG["palette"]), **options)
    assert tagged[:13] == struct.pack("<3I", 10, 3, 1) + b"P"
    assert np.array_equal(Image.frombytes("P", (10, 3), tagged[13:]), GREY)  # as mosaicml-streaming does
    with pytest.raises(InputError, match="its column image does not decode"):
        stored(tmp_path / "cut", "pil", tagged[:-9])


def test_a_mode_that_the_format_cannot_hold_is_refused_with_the_fix(tmp_path):
    wide = GREY.astype(np.int32) * 700
    assert np.array_equal(stored(tmp_path / "fits", "png", Image.fromarray(wide)), wide)
    cases = ("png", wide * 2), ("png", -wide), ("png", np.float32(GREY)), ("jpeg", np.dstack([COLOUR, GREY]))
    for number, (encoding, pixels) in enumerate(cases):
        with pytest.raises(InputError, match=r"cannot hold an image of mode \w+\. Use the encoding pil"):
            stored(tmp_path / str(number), encoding, Image.fromarray(pixels))
