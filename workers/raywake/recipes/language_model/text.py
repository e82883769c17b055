"""Finds text files, reads them as bytes, and serves them as windows."""

import codecs
import glob
import gzip
import math
import sysconfig
import zlib
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raywake import InputError

IGNORED = -100  # the target after the end of the text
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Files, globs, and all that folders hold apart from hidden files."""
    files: list[Path] = []
    for pattern in patterns:
        if "://" in pattern:
            raise InputError(f"{pattern}: there are no shards here, and text is read from local files only.")
        paths = [Path(pattern)] if Path(pattern).exists() else map(Path, glob.glob(pattern, recursive=True))
        found = [item for path in paths for item in (_inside(path) if path.is_dir() else [path])]
        if not found:
            raise InputError(f"{pattern} holds no files.")
        files += sorted(found)
    return list(dict.fromkeys(files))


def _inside(folder: Path) -> list[Path]:
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


def read_text(path: Path) -> bytes:
    """With Unix line ends and no byte order mark. Gzip is unpacked, and UTF-16 becomes UTF-8."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data.startswith(_BYTE_ORDER_MARKS):
            data = data.decode("utf-16").encode()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if b"\0" in data[:8192]:
        raise InputError(f"{path} is not text: it has NUL bytes. Leave it out, or save it as UTF-8.")
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def hold_out(files: Sequence[Path], fraction: float, split: str) -> bytes:
    """The "train" or "val" text. Whole files are held out if there are enough; else the end of each."""
    if fraction == 0 or len(files) * fraction >= 1:
        held = [
            math.floor((index + 1) * fraction) > math.floor(index * fraction) for index in range(len(files))
        ]
        return b"".join(
            read_text(path) for path, out in zip(files, held, strict=True) if out == (split == "val")
        )
    parts = []
    for text in map(read_text, files):
        cut = len(text) - math.ceil(len(text) * fraction)
        parts.append(text[cut:] if split == "val" else text[:cut])
    return b"".join(parts)


class Windows:
    """Consecutive windows of inputs and targets, in which each token but the first is a target once."""

    def __init__(self, tokens: bytes | array, context: int) -> None:
        self._tokens, self._context = np.asarray(memoryview(tokens)), context
        # Samples stride through the text, so that the first few batches already span all of its files.
        self._stride = round(len(self) * 0.618)
        while math.gcd(self._stride, len(self)) != 1:
            self._stride += 1

    def __len__(self) -> int:
        return max(0, -(-(len(self._tokens) - 1) // self._context))

    def __getitem__(self, index: int) -> np.ndarray:
        """`context + 1` tokens, padded with `IGNORED`."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = index * self._stride % len(self) * self._context
        window = np.full(self._context + 1, IGNORED, np.int64)
        text = self._tokens[start : start + len(window)]
        window[: len(text)] = text
        return window
