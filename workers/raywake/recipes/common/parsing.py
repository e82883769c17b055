"""Helps to parse the lines that `raywake.files.read_lines` gives."""

import json
import re
from typing import Any

from raywake import InputError

_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]+"\s*:')
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a JSON escape or a file's name can hold a lone surrogate


def unquoted(cells: list[str]) -> list[str]:
    """A row of a TSV file, without the quotes around its cells.

    As in `read_rows`, a quote is text unless it closes its own cell. Some writers put quotes around every
    cell and do not double those within.
    """
    are_all = all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells)
    return [cell[1:-1].replace('""', '"') if are_all or _QUOTED.fullmatch(cell) else cell for cell in cells]


def is_text(text: str) -> bool:
    return "\0" not in text if text.isascii() else not _NOT_TEXT.search(text)


def is_json_object(line: str) -> bool:
    """Whether the line starts as a JSON object does."""
    return bool(_JSON_OBJECT.match(line))


def json_object(location: str, number: int, line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
        if isinstance(value, dict):
            return value
        problem = f"it holds a {type(value).__name__}"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({getattr(error, 'msg', error)})"
    raise line_error(location, number, f"{problem}. Each line must be one JSON object")


def line_error(location: str, number: int, problem: str) -> InputError:
    return InputError(f"{location}, line {number}: {problem}.")
