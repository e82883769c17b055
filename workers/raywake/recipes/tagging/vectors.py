"""Streams word vectors in word2vec's text format, and plain word lists."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain, islice

import numpy as np

from raywake.recipes.common.parsing import line_error
from raywake.recipes.tagging.sentences import lines_of

_HEADER = re.compile(r"(\d{1,12}) +(\d{1,6})", re.ASCII)


def _entries(location: str, most: int | None, has_vectors: bool) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its word and the rest. A header is given as an empty word and the width."""
    with closing(lines_of(location)) as raw:
        # Only spaces and tabs separate: other white space occurs in words.
        stripped = ((number, line.replace("\t", " ").strip(" ")) for number, line in raw)
        lines: Iterator[tuple[int, str]] = ((number, line) for number, line in stripped if line)
        first = next(lines, None)
        if first is None:
            return
        if header := _HEADER.fullmatch(first[1]):
            yield first[0], "", header[2]
        else:
            lines = chain([first], lines)
        count = 0
        for number, line in islice(lines, most):
            word, _, rest = line.partition(" ")
            count += 1
            yield number, word, rest
        if has_vectors and header and count != most and count < int(header[1]):
            found = f"the header says {int(header[1]):,} words, and there are {count:,}"
            fix = "If the file was cut short, fetch it again; if that was meant, remove this line"
            raise line_error(location, first[0], f"{found}. {fix}")


def read_words(location: str, most: int | None, has_vectors: bool) -> Iterator[str]:
    """The first column of the first `most` lines."""
    return (word for _, word, _ in _entries(location, most, has_vectors) if word)


def read_vectors(location: str, most: int | None, rows: Mapping[str, int], lowercase: bool) -> np.ndarray:
    """[words, width] for the words in `rows`, with zeros for those that the first `most` lines lack.

    The first of a word's lines counts. A file of words alone gives a width of 0.
    """
    table = None
    left = dict(rows)
    origin = 0  # the line that gave the width
    for number, word, rest in _entries(location, most, has_vectors=True):
        values = rest.split()
        if table is None:
            table = np.zeros((len(rows), len(values) if word else int(rest)), np.float32)
            origin = number
        if not word or _has_spaces(values, table.shape[1]):
            continue
        if len(values) != table.shape[1]:
            found = f"{word!r:.40} has {len(values)} numbers, and line {origin} gives {table.shape[1]}"
            raise line_error(location, number, f"{found}. All vectors must have one width")
        if (row := left.pop(word.lower() if lowercase else word, None)) is not None:
            table[row] = _numbers(location, number, values)
    return np.zeros((len(rows), 0), np.float32) if table is None else table


def _has_spaces(values: list[str], width: int) -> bool:
    """Whether the line is that of a phrase, as GloVe's files have a few."""
    return len(values) > width > 0 and not _is_number(values[0])


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < 1e18  # not NaN, and its square fits in float32
    except ValueError:
        return False


def _numbers(location: str, number: int, values: list[str]) -> list[float]:
    if wrong := next((value for value in values if not _is_number(value)), None):
        fix = "Correct it; a list of words with other columns goes in task.words"
        raise line_error(location, number, f"{wrong!r:.40} is not a finite number. {fix}")
    return list(map(float, values))
