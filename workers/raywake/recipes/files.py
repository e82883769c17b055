"""Opens the files that users give to recipes, from a path or a URI."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raywake import InputError

BUFFER_BYTES = 2**20
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that does not decode is kept as a lone surrogate


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(location) if "://" in location else (fs.LocalFileSystem(), location)


@contextmanager
def open_bytes(location: str) -> Iterator[io.BufferedReader]:
    """The file as it is stored."""
    try:
        filesystem, path = resolve(location)
        with filesystem.open_input_stream(path, compression=None) as stream:
            yield io.BufferedReader(stream, BUFFER_BYTES)
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {location}: {error}") from None


def read_lines(location: str) -> Iterator[tuple[int, str]]:
    """Numbered lines without their ends, streamed. UTF-8, or UTF-16 with a byte order mark; gzip too."""
    with open_bytes(location) as stored:
        file: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")
        for number, line in enumerate(text, 1):
            if not is_text(line):
                raise line_error(location, number, "it is not UTF-8 text. Save the file as UTF-8")
            yield number, line.removesuffix("\n")


def is_text(text: str) -> bool:
    return "\0" not in text if text.isascii() else not _NOT_TEXT.search(text)


def json_object(location: str, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(line), dict):
            return value
        problem = f"it holds a {type(value).__name__}"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({getattr(error, 'msg', error)})"
    raise line_error(location, number, f"{problem}. Each line must be one JSON object")


def line_error(location: str, number: int, problem: str) -> InputError:
    return InputError(f"{location}, line {number}: {problem}.")
