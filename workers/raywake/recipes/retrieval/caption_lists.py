"""A table's cell that holds several captions, as JSON, Python or numpy prints a list of strings."""

import ast
import json
import re
import warnings
from contextlib import suppress

_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING.pattern})\s*+,?\s*+)*+\]")  # numpy prints no commas


def captions_in(cell: str) -> list[str]:
    """The items of a list, or else the cell itself. An empty list is one empty caption."""
    if not _LIST.fullmatch(cell):
        return [cell]
    try:
        return [_unescaped(item).strip() for item in _STRING.findall(cell)] or [""]
    except (ValueError, SyntaxError):
        return [cell]


def _unescaped(item: str) -> str:
    with suppress(ValueError):
        return json.loads(item)
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which stays as it is
        return ast.literal_eval(item)
