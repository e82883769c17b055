"""The lines of a file, or of a span of its bytes, each with the means to name it in an error."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from raywake.files.streams import CHUNK_BYTES, open_bytes, unpacked_chunks
from raywake.files.text import decode_lines
from raywake.storage.path import StoragePath

Row = dict[str, Any]
Where = Callable[[], str]  # names a row's file and line, which are worked out only for an error


def text_rows(path: StoragePath, span: range | None = None) -> Iterator[tuple[Row, Where]]:
    return (
        ({"text": line.rstrip("\r\n")}, where) for line, where in located_lines(path, span) if line.strip()
    )


def located_lines(path: StoragePath, span: range | None = None) -> Iterator[tuple[str, Where]]:
    """The lines that start in the source's span, or in all of it, with their ends as they are."""
    with open_bytes(path) as file:
        start = _line_start(file, span) if span else 0
        chunks = _span_chunks(file, span.stop - start) if span else unpacked_chunks(file)
        where = partial(_name_line, path, start)
        lines = decode_lines(chunks, where, translate_ends=False)
        for number, line in enumerate(_split_old_mac_lines(lines), 1):
            # Files that were joined with `cat` have a byte order mark where each began.
            yield line.removeprefix("\ufeff"), partial(where, number)


def _line_start(file: io.BufferedReader, span: range) -> int:
    """Go to the first line that starts in the span, or else past the span, and return the offset."""
    if span.start:
        file.seek(span.start - 1)
        file.readline(len(span) + 1)
    return file.tell()


def _span_chunks(file: io.BufferedReader, size: int) -> Iterator[bytes]:
    """The next `size` bytes, and the rest of their last line."""
    chunk = b"\n"
    while size > 0 and (chunk := file.read(min(size, CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk
    while not chunk.endswith(b"\n") and (chunk := file.readline(CHUNK_BYTES)):
        yield chunk


def _split_old_mac_lines(lines: Iterator[str]) -> Iterator[str]:
    """Split a last line at its carriage returns: a file that has no other line ends comes as one line."""
    for line in lines:
        if line.endswith("\n"):
            yield line
        else:
            yield from io.StringIO(line, newline="")


def _name_line(path: StoragePath, start: int, number: int) -> str:
    """The file, and the line that is `number` when counted from the byte offset `start`."""
    if start:
        with open_bytes(path) as file:
            for offset in range(0, start, CHUNK_BYTES):
                number += file.read(min(CHUNK_BYTES, start - offset)).count(b"\n")
    return f"{path}, line {number}"
