"""The rows of a JSON file: an object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from raywake.errors import InputError
from raywake.files import text
from raywake.files.formats import suffix_of
from raywake.files.lines import Row, Where, located_lines
from raywake.files.streams import open_bytes, unpacked_chunks
from raywake.storage.path import StoragePath

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_LONGEST_TOKEN = len("-Infinity")


def json_rows(path: StoragePath, span: range | None = None) -> Iterator[tuple[Row, Where]]:
    """The rows of the file, or of the lines that start in a span of its bytes. An array has no spans."""
    if span is None and is_array(path):
        return _array_rows(path)
    rows = _line_rows(path, span)
    if span is None and suffix_of(path.name) == ".json":
        first = list(islice(rows, 2))
        if len(first) == 1 and _is_data_frame(first[0][0]):
            fix = 'Save it with pandas\' to_json(orient="records"), or name it .jsonl if it is one row'
            raise InputError(f"{path} holds a whole table in one object. {fix}.")
        return chain(first, rows)
    return rows


def is_array(path: StoragePath) -> bool:
    with open_bytes(path) as file:
        start = text.decode_text([next(unpacked_chunks(file), b"")[:4096]], str(path), errors="replace")
    return start.lstrip().startswith("[")


def _is_data_frame(row: Row) -> bool:
    """Whether this is what pandas' `to_json` writes with any `orient` that gives an object."""
    if row.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return True
    if not row or not all(isinstance(value, dict) and value for value in row.values()):
        return False
    inner = next(iter(row.values())).keys()
    is_numbered = all(map(str.isdigit, row)) or all(map(str.isdigit, inner))
    return is_numbered and all(value.keys() == inner for value in row.values())


def _line_rows(path: StoragePath, span: range | None) -> Iterator[tuple[Row, Where]]:
    for line, where in located_lines(path, span):
        if line.strip():
            try:
                row = json.loads(line)
                if not isinstance(row, dict):
                    raise ValueError(f"it is a {type(row).__name__}")
            except (ValueError, RecursionError) as error:
                expected = "expected one JSON object on each line, or one array of objects"
                raise InputError(f"{where()}: {expected} ({getattr(error, 'msg', error)}).") from None
            yield row, where


def _array_rows(path: StoragePath) -> Iterator[tuple[Row, Where]]:
    def where(line: int, item: int) -> str:
        return f"{path}, line {line}, item {item}"

    with open_bytes(path) as file:
        scanner = _Scanner(text.decode_pieces(unpacked_chunks(file), str(path)))
        item = 1
        try:
            scanner.take("[")
            while scanner.peek() != "]":
                if item > 1:
                    scanner.take(",")
                if scanner.peek() != "{":
                    raise ValueError("expected one JSON object for each row")
                line = scanner.line
                yield scanner.take_object(), partial(where, line, item)
                item += 1
            scanner.take("]")
            if scanner.peek():
                raise ValueError("more follows the array. Give each array a file of its own")
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where(scanner.line, item)}: {error}.") from None


class _Scanner:
    """Steps through JSON text that comes in pieces, and holds little more of it than one object."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and give the next character; at the end, none."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def take(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise ValueError(f"not valid JSON: expected {mark!r}" if found else "the array is cut off")
        self._move(self._at + 1)

    def take_object(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if is_cut and len(self._text) - self._at >= text.LONGEST_LINE:
                    raise ValueError(f"it has {text.LONGEST_LINE:,} characters or more. Split it") from None
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise ValueError(f"not valid JSON ({error.msg})") from None
            else:
                self._move(end)
                return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the text that is left, so that a long object is parsed only a few times."""
        rest = self._text[self._at :]
        added, size = [], 0
        for piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size > len(rest) or size + len(rest) > text.LONGEST_LINE:
                break
        if size:
            self._text, self._at = "".join([rest, *added]), 0
        return size > 0
