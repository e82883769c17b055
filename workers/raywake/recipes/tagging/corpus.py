"""Reads sentences from CoNLL columns, JSON lines or plain text."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath
from typing import Any, Literal

from raywake import InputError
from raywake.files import read_lines
from raywake.recipes.common.parsing import is_json_object, is_text, json_object, line_error

Format = Literal["auto", "conll", "jsonl", "text"]
Unit = Literal["characters", "words"]
Line = tuple[int, str]

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".conll", ".bmes", ".bio", ".bioes", ".iob", ".iob2", ".tsv"), "conll"),
}
_TOKENS = {
    "characters": re.compile(r"\S"),
    "words": re.compile(r"\w+(?:[-'\u2019]\w+|(?<=\d)[.,]\d+)*|\S"),
}
_COLUMN = re.compile(r"[^ \t]+")  # other white space, such as U+3000, may be a token
_NO_TOKEN = re.compile(r"[ \t]*(-DOCSTART-.*|# \S+ = .*)?")


@dataclass
class Sentence:
    tokens: list[str]
    tags: list[str] | None
    lines: Sequence[int]  # of each token, in its file
    raw: str | None = None  # the text, if it did not come as tokens
    offsets: Sequence[tuple[int, int]] = ()  # of each token in `raw`
    extra: dict[str, Any] = field(default_factory=dict)  # a JSON line's other keys


@dataclass(frozen=True)
class CorpusReader:
    token_column: int = 0
    tag_column: int = -1

    def tagged(self, location: str) -> list[Sentence]:
        lines = list(read_lines(location))
        if _format_of(location, lines) == "jsonl":
            sentences = list(_json_lines(location, lines, None))
        else:
            sentences = list(self._columns(location, lines, needs_tags=True))
        if not sentences:
            raise InputError(f"{location} holds no sentence.")
        return sentences

    def to_tag(self, location: str, form: Format, unit: Unit, known: Container[str]) -> list[Sentence]:
        """Sentences with or without tags. A file is read as columns if most lines have a `known` tag."""
        lines = list(read_lines(location))
        if form == "auto":
            form = _format_of(location, lines)
        if form == "auto":
            rows = [_COLUMN.findall(line) for _, line in lines if line.strip()]
            tagged = sum(
                len(row) > 1 and any(item in known for item in row[self.tag_column :][:1]) for row in rows
            )
            form = "conll" if 2 * tagged > len(rows) else "text"
        if form == "jsonl":
            return list(_json_lines(location, lines, unit))
        if form == "conll":
            return list(self._columns(location, lines, needs_tags=False))
        return [_split(line, number, unit) for number, line in lines]

    def _columns(self, location: str, lines: Sequence[Line], needs_tags: bool) -> Iterator[Sentence]:
        widths = Counter(len(_COLUMN.findall(line)) for _, line in lines if not _NO_TOKEN.fullmatch(line))
        if not widths:
            return
        # A line that has lost its tag is far likelier than one that has gained a column.
        width = max(widths, key=lambda count: (count > 1 or not needs_tags, widths[count]))
        has_tags = needs_tags or width > 1
        for is_gap, block in groupby(lines, lambda item: bool(_NO_TOKEN.fullmatch(item[1]))):
            if not is_gap:
                rows = {number: _cells(location, number, line, width) for number, line in block}
                self._check_columns(location, min(rows), width, has_tags)
                tags = [row[self.tag_column] for row in rows.values()] if has_tags else None
                yield Sentence(
                    [row[self.token_column if has_tags else 0] for row in rows.values()], tags, [*rows]
                )

    def _check_columns(self, location: str, number: int, width: int, has_tags: bool) -> None:
        columns = self.token_column, self.tag_column
        fit = all(-width <= column < width for column in columns) and (columns[0] - columns[1]) % width
        if has_tags and not fit:
            found = f"lines have {_count_columns(width)}"
            fix = "Put a space or tab between token and tag, or set task.token_column and task.tag_column"
            raise line_error(location, number, f"{found}. {fix}")


def _count_columns(count: int) -> str:
    return f"{count} columns" if count > 1 else f"{count} column"


def _format_of(location: str, lines: Sequence[Line]) -> Format:
    if is_json_object(next((line for _, line in lines if line.strip()), "")):
        return "jsonl"
    return SUFFIXES.get(PurePath(location.lower().removesuffix(".gz")).suffix, "auto")


def _cells(location: str, number: int, line: str, width: int) -> list[str]:
    cells = _COLUMN.findall(line)
    if len(cells) == width:
        return cells
    if len(cells) == width - 1 and line.startswith(("  ", " \t")):  # the token is a space
        return [" ", *cells]
    by_tabs = [cell.strip(" ") for cell in line.strip(" \t").split("\t")]
    if len(by_tabs) == width > 1 and all(by_tabs) and " " not in by_tabs[-1]:  # the token has a space in it
        return by_tabs
    found = f"{line!r:.60} has {_count_columns(len(cells))}, and most lines have {width}"
    raise line_error(location, number, f"{found}. Give each token one line, with all the columns")


def _json_lines(location: str, lines: Sequence[Line], unit: Unit | None) -> Iterator[Sentence]:
    """A sentence for each line. With a `unit`, tags are optional, and a string is split into such tokens."""
    for number, line in lines:
        if not line.strip():
            continue
        record = json_object(location, number, line)
        text, tags = record.pop("text", None), record.pop("label", None)
        if not (isinstance(text, str | list) and _all_text(text)):
            raise line_error(location, number, '"text" must be a list of tokens as strings, or a string')
        if unit and tags is None:
            if isinstance(text, str):
                sentence = _split(text, number, unit)
            else:
                sentence = Sentence(text, None, [number] * len(text))
        elif not (isinstance(tags, list) and _all_text(tags) and all(tag.split() == [tag] for tag in tags)):
            raise line_error(location, number, '"label" must be a list of tags, as strings without spaces')
        elif len(tags) != len(text):
            found = f"it has {len(text)} tokens and {len(tags)} tags"
            raise line_error(location, number, f"{found}. Give each token one tag")
        else:
            sentence = Sentence(list(text), tags, [number] * len(text))
        sentence.extra = record
        if sentence.tokens or unit:  # in prediction, an empty sentence keeps its place
            yield sentence


def _all_text(items: Sequence[Any]) -> bool:
    return all(isinstance(item, str) and is_text(item) for item in items)


def _split(text: str, number: int, unit: Unit) -> Sentence:
    offsets = [match.span() for match in _TOKENS[unit].finditer(text)]
    return Sentence([text[start:end] for start, end in offsets], None, [number] * len(offsets), text, offsets)


def unit_of(sentences: Sequence[Sentence]) -> Unit:
    single = Counter(len(token) == 1 for sentence in sentences for token in sentence.tokens)
    return "characters" if single[True] >= 9 * single[False] else "words"
