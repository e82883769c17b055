"""A sentence, and the lines of the files that the recipe reads."""

import re
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from raywake.files import read_lines

Line = tuple[int, str]
_LEADING_MARKS = re.compile("\ufeff+(?![ \t\ufeff])")  # before a space or a tab, the mark is a token


@dataclass
class Sentence:
    tokens: list[str]
    tags: list[str] | None
    lines: Sequence[int]  # of each token, in its file
    raw: str | None = None  # the text, if it did not come as tokens
    offsets: Sequence[tuple[int, int]] = ()  # of each token in `raw`
    extra: dict[str, Any] = field(default_factory=dict)  # a JSON line's other keys


def lines_of(location: str) -> Generator[Line, None, None]:
    """A file's numbered lines, without the byte order marks that remain where files were joined."""
    with closing(read_lines(location)) as lines:
        for number, line in lines:
            marks = _LEADING_MARKS.match(line)
            yield number, line[marks.end() :] if marks else line
