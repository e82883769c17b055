"""Which columns are read, and how a stored value is decoded. These rules are the same in every format."""

import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL import Image, ImageOps

from raywake.errors import InputError
from raywake.streaming.mds import images
from raywake.streaming.mds.columns import encoding_of
from raywake.streaming.mds.encodings import PICKLE, Encoding

Decoders = Mapping[str, str | Callable[[bytes], Any]]
IMAGE_FILES = "jpeg", "png"  # either encoding reads a file of any common format
# What bytes that are not a value of their encoding can raise.
UNDECODABLE = (
    *(ValueError, LookupError, ArithmeticError, OSError, EOFError, SyntaxError, RecursionError),
    *(struct.error, Image.DecompressionBombError),
)


@dataclass(frozen=True)
class Reading:
    """The arguments of a `StreamingDataset` that say what a sample holds."""

    columns: Sequence[str] | None = None
    decoders: Decoders = field(default_factory=dict)
    allow_pickle: bool = False
    min_image_size: int | None = None

    def wanted(self, stored: Collection[str]) -> list[str]:
        """The columns to read, of these stored ones."""
        for name in self.columns or ():
            if name not in stored:
                raise InputError(f"There is no column {name}. There are: {', '.join(stored)}.")
        return list(dict.fromkeys(stored if self.columns is None else self.columns))

    def is_image(self, column: str, stored: str) -> bool:
        """Whether a column whose own encoding is `stored` is decoded as an image file."""
        return self.decoders.get(column, stored) in IMAGE_FILES

    def encoding(self, column: str, stored: str, upright: bool = False) -> Encoding:
        """How to decode a column whose own encoding is `stored`.

        Args:
            upright: whether an image is turned as its EXIF tag says.
        """
        how = self.decoders.get(column, stored)
        if not isinstance(how, str):
            return Encoding(bytes, lambda data: how(data.tobytes()))
        if how == PICKLE and not self.allow_pickle:
            raise InputError(
                f"The column {column} is pickled, and unpickling can run any code. If you trust the data, "
                "pass allow_pickle=True; or choose the other columns."
            )
        encoding = encoding_of(column, how)
        if how in IMAGE_FILES:
            return replace(encoding, decode=partial(_decode_image, self.min_image_size, upright))
        return encoding


def _decode_image(min_size: int | None, upright: bool, data: memoryview) -> Image.Image:
    image = images.decode_file(data, min_size)
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def undecodable(column: str, error: Exception) -> ValueError:
    return ValueError(f"its column {column} does not decode ({error})")


@contextmanager
def errors_of(where: str) -> Iterator[None]:
    """Begin the message of an InputError with the file or folder that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
