"""Decides which columns of CSV files hold numbers, and parses their cells."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import islice
from typing import Any

from raywake.errors import InputError
from raywake.files.csv_rows import csv_rows
from raywake.files.lines import Row, Where
from raywake.storage.path import StoragePath

Parsers = Mapping[str, Callable[[str], Any]]  # by column; any other column is text
FIRST_ROWS = 1000  # in which a column must be mostly numbers for a later word to be an error
EXACT_IN_FLOAT = 2**53
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_NUMBER = re.compile(r"-?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|-?inf|nan|", re.ASCII | re.I)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_AS_WRITTEN = re.compile(r"-?(\d{1,3}([.,'\s]\d{3})+|\d+)([.,\uff0e]\d+)?")  # a number in some country's way
_FORMULA = re.compile(r'="((?:[^"]++|"")*+)"')  # how text is kept from Excel's own parsing
# A leading zero or plus, as in a postcode or a telephone number; more than an int holds; or a formula.
_CODE = re.compile(r'(\+|-?0)\d+|-?\d{19,}|=".*"')


class Seen(Flag):
    """What the cells of a column look like."""

    EMPTY = auto()
    WHOLE = auto()
    LARGE = auto()  # a whole number that a float may round
    GROUPED = auto()  # such as 1.200, which is 1200 in many countries
    FRACTION = auto()
    CODE = auto()
    WORD = auto()


_EXAMPLES = dict.fromkeys(Seen, "0.5") | {Seen.EMPTY: "", Seen.WHOLE: "1", Seen.LARGE: "9" * 18}


@dataclass
class CellSurvey:
    """What is in the cells of some files, from their first row to their last."""

    columns: dict[str, Seen] = field(default_factory=dict)
    first_rows: list[dict[str, str]] = field(default_factory=list)
    rows: int = 0
    reader_note: str | None = None

    @classmethod
    def of(
        cls, path: StoragePath, columns: Collection[str] | None = None, limit: int | None = None
    ) -> "CellSurvey":
        """Some or all of the columns of a file, in its first `limit` rows or in all."""
        survey = cls()
        rows = (row for row, _ in islice(csv_rows(path, survey._note), limit))
        while chunk := list(islice(rows, FIRST_ROWS)):
            names = [name for name in chunk[0] if columns is None or name in columns]
            seen = {name: _seen({row[name].strip() for row in chunk}) for name in names}
            first = [{name: row[name].strip()[:100] for name in names} for row in chunk[: survey._wanted]]
            survey.add(cls(seen, first, len(chunk)))
        return survey

    def add(self, later: "CellSurvey") -> None:
        for name, seen in later.columns.items():
            self.columns[name] = self.columns.get(name, seen) | seen
        self.first_rows += later.first_rows[: self._wanted]
        self.rows += later.rows
        self.reader_note = self.reader_note or later.reader_note

    def parsers(self) -> dict[str, Callable[[str], Any]]:
        """How to parse each column of numbers."""
        parsers: dict[str, Callable[[str], Any]] = {}
        for name, seen in self.columns.items():
            if seen == Seen.EMPTY or Seen.CODE in seen:
                continue
            if Seen.WORD in seen and not _are_numbers([row.get(name, "") for row in self.first_rows]):
                continue
            is_whole = seen & ~Seen.WORD == Seen.WHOLE
            parsers[name] = to_exact if is_whole or Seen.LARGE in seen else to_number
        return parsers

    def examples(self) -> dict[str, list[Any]]:
        """For each column, values of all the types that its cells are parsed as."""
        parsers = self.parsers()
        return {
            name: [parsers.get(name, str)(text) for kind, text in _EXAMPLES.items() if kind in seen]
            for name, seen in self.columns.items()
        }

    def notes(self, stated: Collection[str] = ()) -> list[str]:
        """What could have been read in another way. The user has `stated` the type of some columns."""
        return [
            *filter(None, [self.reader_note]),
            *(
                f"The column {name} is ambiguous: its dots are read as decimal points, so 1.200 is 1.2. "
                "If they divide thousands, save the file without them."
                for name, seen in self.columns.items()
                if seen & ~(Seen.EMPTY | Seen.WHOLE) == Seen.GROUPED and name not in stated
            ),
        ]

    @property
    def _wanted(self) -> int:
        return FIRST_ROWS - len(self.first_rows)

    def _note(self, text: str) -> None:
        self.reader_note = self.reader_note or text


def parse_row(row: Mapping[str, str], where: Where, parsers: Parsers) -> Row:
    values = {}
    for name, text in row.items():
        if text.startswith('="') and (formula := _FORMULA.fullmatch(text)):
            text = formula[1].replace('""', '"')
        try:
            values[name] = parsers[name](text) if name in parsers else text
        except (ValueError, RecursionError) as error:
            fix = f"Correct it; `raywake shard write` also takes --column {name}=str"
            raise InputError(f"{where()}: the column {name} has {text!r:.60}, but {error}. {fix}.") from None
    return values


def to_number(text: str) -> float:
    if not _NUMBER.fullmatch(text := text.strip()):
        raise ValueError("its type is a number")
    return float(text or "nan")


def to_exact(text: str) -> int | float | None:
    """A whole number as an int, and an empty cell as None."""
    if _INTEGER.fullmatch(text := text.strip()):
        return int(text)
    return to_number(text) if text else None


def _seen(texts: Iterable[str]) -> Seen:
    seen = Seen(0)
    for kind in set(map(_kind, texts)):
        seen |= kind
    return seen


def _kind(text: str) -> Seen:
    if not text:
        return Seen.EMPTY
    if _INTEGER.fullmatch(text):
        return Seen.WHOLE if abs(int(text)) <= EXACT_IN_FLOAT else Seen.LARGE
    if _CODE.fullmatch(text):
        return Seen.CODE
    if _NUMBER.fullmatch(text):
        if text[-1].isdigit() and math.isinf(float(text)):  # such as the hash 12e345
            return Seen.CODE
        return Seen.GROUPED if _GROUPED.fullmatch(text) else Seen.FRACTION
    return Seen.WORD


def _are_numbers(texts: Sequence[str]) -> bool:
    """Whether most cells look like numbers. Then "n/a" or "1,5" among them is an error, and not text."""
    filled = list(filter(None, texts))
    return 2 * sum(bool(_NUMBER.fullmatch(text) or _AS_WRITTEN.fullmatch(text)) for text in filled) > len(
        filled
    )
