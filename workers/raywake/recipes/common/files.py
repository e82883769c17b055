"""Opens the files that users give to recipes, from a path or a URI."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raywake import InputError

BUFFER_BYTES = 2**20
LONGEST_LINE = 2**26  # characters
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]+"\s*:')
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
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE:
                raise line_error(location, number, f"it has {LONGEST_LINE:,} characters or more. Split it")
            if not is_text(line):
                raise line_error(location, number, "it is not UTF-8 text. Save the file as UTF-8")
            yield number, line.removesuffix("\n")


def unquoted(cells: list[str]) -> list[str]:
    """A row of a TSV file, without the quotes that some writers put around every cell."""
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells):
        return [cell[1:-1].replace('""', '"') for cell in cells]
    return cells


def is_text(text: str) -> bool:
    return "\0" not in text if text.isascii() else not _NOT_TEXT.search(text)


def is_json_object(line: str) -> bool:
    """Whether it starts as one does."""
    return bool(_JSON_OBJECT.match(line))


def json_object(location: str, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(line), dict):
            return value
        problem = f"it holds a {type(value).__name__}"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({getattr(error, 'msg', error)})"
    raise line_error(location, number, f"{problem}. Each line must be one JSON object")


def read_asset(path: Path, version: int) -> dict[str, Any]:
    """A JSON file that the recipe wrote itself, with this format version or an earlier one."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] <= version:
            return fields
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"assets/{path.name} is missing or damaged ({error}). Restore it.") from None
    raise InputError(
        f"assets/{path.name} has format version {fields['version']}. Upgrade Raywake to read it."
    )


def line_error(location: str, number: int, problem: str) -> InputError:
    return InputError(f"{location}, line {number}: {problem}.")
