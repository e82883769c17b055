"""Reads CoNLL-U, the format of Universal Dependencies, and CoNLL-U Plus, which names its own columns."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from raywake import InputError
from raywake.recipes.common.parsing import line_error
from raywake.recipes.tagging.sentences import Line, Sentence

COLUMNS = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
UNSPECIFIED = "_"
_DECLARATION = re.compile(r"# global\.columns = (ID .*)")
# A word has a whole number. "1-2" stands before the words of a contraction, and "8.1" is an elided word.
_ID = re.compile(r"[0-9]+([-.][0-9]+)?")


def is_conllu(lines: Sequence[Line]) -> bool:
    """Whether the file declares its columns, or its first word has ten, with numbers for ID and HEAD."""
    rows = (_cells(line) for _, line in lines if line.strip() and not line.startswith("#"))
    first = next((row for row in rows if not _is_no_word(row[0])), [])
    is_usual = len(first) == len(COLUMNS) and first[0] == "1" and re.fullmatch("[0-9]+|_", first[6])
    return bool(is_usual or _declared(lines))


def read_conllu(
    location: str, lines: Sequence[Line], token_column: int, tag_column: int, needs_tags: bool
) -> Iterator[Sentence]:
    """The words of each sentence. A sentence that is not annotated has no tags."""
    names = _declared(lines) or COLUMNS
    token, tag = _chosen(location, names, token_column, tag_column)
    for is_gap, block in groupby(lines, lambda item: not item[1].strip()):
        rows = {} if is_gap else dict(_words(location, list(block), len(names)))
        if not rows:
            continue
        tags = [row[tag] for row in rows.values()]
        is_annotated = set(tags) != {UNSPECIFIED}
        if needs_tags and not is_annotated and names[tag] == "UPOS":
            fix = "Annotate the sentence or remove it, or name another column with task.tag_column"
            raise line_error(location, min(rows), f"the sentence has no UPOS tags. {fix}")
        yield Sentence(
            [row[token] for row in rows.values()], tags if needs_tags or is_annotated else None, [*rows]
        )


def _declared(lines: Sequence[Line]) -> list[str] | None:
    found = _DECLARATION.fullmatch(lines[0][1]) if lines else None
    return found[1].split() if found else None


def _chosen(location: str, names: Sequence[str], token: int, tag: int) -> tuple[int, int]:
    """The columns to read. The keys' defaults, 0 and -1, stand for FORM and UPOS, since 0 is the ID."""
    if (token, tag) == (0, -1) and "UPOS" in names:
        tag = names.index("UPOS")
    if token == 0 and "FORM" in names:
        token = names.index("FORM")
    width = len(names)
    if not (-width <= token < width and -width <= tag < width and (token - tag) % width):
        listed = ", ".join(f"{number} {name}" for number, name in enumerate(names))
        raise InputError(
            f"{location} has the columns {listed}. Set task.token_column and task.tag_column to two."
        )
    return token, tag


def _words(location: str, block: Sequence[Line], width: int) -> Iterator[tuple[int, list[str]]]:
    expected = 1
    for number, line in block:
        cells = _cells(line)
        if line.startswith("#") or _is_no_word(cells[0]):
            continue
        if len(cells) != width or not all(cells):
            found = f"{line!r:.60} has {sum(map(bool, cells))} of CoNLL-U's {width} columns"
            raise line_error(location, number, f"{found}. Set them apart by tabs, with _ in an empty one")
        if cells[0] != str(expected):
            fix = "Number the words of a sentence from 1, and put a blank line after it"
            raise line_error(location, number, f"the ID is {cells[0]!r:.20}, where {expected} is due. {fix}")
        expected += 1
        yield number, cells


def _cells(line: str) -> list[str]:
    """A word may have a space in it, so spaces separate only in a line that has no tab."""
    line = line.strip(" \t")
    return [cell.strip(" ") or cell for cell in line.split("\t")] if "\t" in line else re.split(" +", line)


def _is_no_word(identifier: str) -> bool:
    found = _ID.fullmatch(identifier)
    return bool(found and found[1])
