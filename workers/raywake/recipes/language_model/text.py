"""Finds text files, reads them as bytes, and serves them as windows."""

import math
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from raywake import InputError
from raywake.files import StoragePath, find_files, read_pieces
from raywake.recipes.common import released_holdout

IGNORED = -100  # the target after the end of the text
File = Path | StoragePath
# What Spark, Hadoop and their like leave beside their output. Other names with `_` may be source code.
_JOB_FILE = re.compile(r"_(SUCCESS|FAILURE|(common_)?metadata|(committed|started)_(vacuum)?\d+)")
_JOB_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "_change_data"}


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def text_files(patterns: Sequence[str], with_job_files: bool = False) -> list[File]:
    """The files that each file name, glob, folder or URI stands for, in turn. None is given twice."""
    files: dict[str, File] = {}
    for pattern in patterns:
        if pattern.startswith(("http://", "https://")):
            raise InputError(f"{pattern}: text is not read over HTTP. Download it, or make shards of tokens.")
        found = find_files(pattern)
        if not with_job_files:
            named = StoragePath.at(pattern).path
            found = [file for file in found if not _is_job_file(file, named)]
        if not found:
            raise InputError(f"{pattern} holds no files.")
        for file in sorted(found, key=lambda file: Path(file.path)):  # by folder, which stored runs rely on
            files.setdefault(str(file), Path(file.path) if file.is_local else file)
    return list(files.values())


def _is_job_file(file: StoragePath, named: str) -> bool:
    """The file or folder that the user `named` is taken, whatever it is called."""
    *folders, name = file.path.removeprefix(named).split("/")
    return bool(_JOB_FILE.fullmatch(name) or _JOB_FOLDERS.intersection(folders) - set(named.split("/")))


def text_chunks(file: File) -> Iterator[bytes]:
    """A file's text as UTF-8, with Unix line ends. Bytes that are not UTF-8 are learned as they are."""
    for number, piece in enumerate(read_pieces(file, errors="surrogateescape")):
        data = piece.encode(errors="surrogateescape")
        if number == 0 and b"\0" in data[:8192]:
            raise InputError(f"{file} is not text: it has NUL bytes. Leave it out, or save it as UTF-8.")
        yield data


def text_bytes(file: File) -> bytes:
    return b"".join(text_chunks(file))


def released_chunks(files: Sequence[File], fraction: float, held_out: bool) -> Iterator[bytes]:
    """A split of a run that Raywake 0.1 started: whole files if there are enough, else the end of each."""
    for file, is_held in zip(files, released_holdout.every_nth(len(files), fraction), strict=True):
        if fraction and len(files) * fraction < 1:
            yield from start_or_end(file, fraction, held_out)
        elif is_held == held_out:
            yield from text_chunks(file)


def start_or_end(file: File, fraction: float, end: bool) -> Iterator[bytes]:
    size = sum(map(len, text_chunks(file)))
    before_cut = size - math.ceil(size * fraction)
    for chunk in text_chunks(file):
        yield chunk[before_cut:] if end else chunk[:before_cut]
        before_cut = max(0, before_cut - len(chunk))


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Windows:
    """Consecutive windows of inputs and targets, in which each token but the first is a target once."""

    def __init__(self, tokens: bytes | Tokens, context: int) -> None:
        self._tokens = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else tokens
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
