"""Finds text files, reads them as bytes, and serves them as windows."""

import math
import sysconfig
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raywake import InputError
from raywake.files import find_files, read_text

IGNORED = -100  # the target after the end of the text


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def text_files(patterns: Sequence[str]) -> list[Path]:
    """The files that each file name, glob or folder stands for, in turn. None is given twice."""
    files: list[Path] = []
    for pattern in patterns:
        if "://" in pattern:
            raise InputError(f"{pattern}: there are no shards here, and text is read from local files only.")
        found = find_files(pattern)
        if not found:
            raise InputError(f"{pattern} holds no files.")
        files += sorted(Path(file.path) for file in found)  # folder by folder, which hold-outs depend on
    return list(dict.fromkeys(files))


def text_bytes(path: Path) -> bytes:
    """A file's text as UTF-8, with Unix line ends. Bytes that are not UTF-8 are learned as they are."""
    data = read_text(path, errors="surrogateescape").encode(errors="surrogateescape")
    if b"\0" in data[:8192]:
        raise InputError(f"{path} is not text: it has NUL bytes. Leave it out, or save it as UTF-8.")
    return data


def hold_out(files: Sequence[Path], fraction: float, split: str) -> bytes:
    """The "train" or "val" text. Whole files are held out if there are enough; else the end of each."""
    parts = []
    if fraction == 0 or len(files) * fraction >= 1:
        for index, path in enumerate(files):
            is_held_out = math.floor((index + 1) * fraction) > math.floor(index * fraction)
            if is_held_out == (split == "val"):
                parts.append(text_bytes(path))
    else:
        for text in map(text_bytes, files):
            cut = len(text) - math.ceil(len(text) * fraction)
            parts.append(text[cut:] if split == "val" else text[:cut])
    return b"".join(parts)


class Windows:
    """Consecutive windows of inputs and targets, in which each token but the first is a target once."""

    def __init__(self, tokens: bytes | array, context: int) -> None:
        self._tokens = np.asarray(memoryview(tokens))
        self._context = context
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
