"""Reads sentences from CoNLL columns, CoNLL-U, JSON lines or plain text."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

from raywake import InputError
from raywake.recipes.common.parsing import is_json_object, is_text, json_object, line_error
from raywake.recipes.tagging.columns import COLUMN, read_columns
from raywake.recipes.tagging.conllu import is_conllu, read_conllu
from raywake.recipes.tagging.sentences import Line, Sentence, lines_of

Format = Literal["auto", "conll", "jsonl", "text"]
Unit = Literal["characters", "words"]

SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".conll", ".bmes", ".bio", ".bioes", ".iob", ".iob2", ".tsv"), "conll"),
}
_TOKENS = {
    "characters": re.compile(r"\S"),
    "words": re.compile(r"\w+(?:[-'\u2019]\w+|(?<=\d)[.,]\d+)*|\S"),
}


@dataclass(frozen=True)
class CorpusReader:
    token_column: int = 0
    tag_column: int = -1

    def tagged(self, location: str) -> list[Sentence]:
        lines = list(lines_of(location))
        if _format_of(location, lines) == "jsonl":
            sentences = list(_json_lines(location, lines, None))
        else:
            sentences = self._columns(location, lines, needs_tags=True)
        if not sentences:
            raise InputError(f"{location} holds no sentence.")
        return sentences

    def to_tag(self, location: str, form: Format, unit: Unit, known: Container[str]) -> list[Sentence]:
        """Sentences with or without tags. A file is read as columns if most lines have a `known` tag."""
        lines = list(lines_of(location))
        if form == "auto":
            form = _format_of(location, lines)
        if form == "auto":
            rows = [COLUMN.findall(line) for _, line in lines if line.strip()]
            tagged = sum(
                len(row) > 1 and any(item in known for item in row[self.tag_column :][:1]) for row in rows
            )
            form = "conll" if 2 * tagged > len(rows) else "text"
        if form == "jsonl":
            return list(_json_lines(location, lines, unit))
        if form == "conll":
            return self._columns(location, lines, needs_tags=False)
        return [_split(line, number, unit) for number, line in lines]

    def _columns(self, location: str, lines: Sequence[Line], needs_tags: bool) -> list[Sentence]:
        read = read_conllu if _is_conllu(location, lines) else read_columns
        return list(read(location, lines, self.token_column, self.tag_column, needs_tags))


def _suffix(location: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|zst)$", "", location.lower())).suffix


def _is_conllu(location: str, lines: Sequence[Line]) -> bool:
    """Other columns go by that suffix too, so it counts only with a line of ten columns."""
    is_named = _suffix(location) == ".conllu"
    return is_conllu(lines) or (
        is_named and any(re.match(r"[0-9]+(\t[^\t]*){9}$", line) for _, line in lines)
    )


def _format_of(location: str, lines: Sequence[Line]) -> Format:
    if is_json_object(next((line for _, line in lines if line.strip()), "")):
        return "jsonl"
    return "conll" if _is_conllu(location, lines) else SUFFIXES.get(_suffix(location), "auto")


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
