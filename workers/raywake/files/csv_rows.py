"""The rows of a CSV or TSV file, with each cell as text."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from raywake.errors import InputError, counted
from raywake.files import text
from raywake.files.formats import suffix_of
from raywake.files.lines import Where, located_lines
from raywake.files.tsv import tsv_records
from raywake.storage.path import StoragePath

_DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.I)  # Excel's
TELLING_LINES = 20  # that decide between two delimiters which the first line has


def csv_rows(
    path: StoragePath, note: Callable[[str], object] = lambda text: None
) -> Iterator[tuple[dict[str, str], Where]]:
    """The rows under the line that names the columns. `note` is told of what can be read in two ways."""

    def where(line: int) -> str:
        return f"{path}, line {line}"

    names: list[str] = []
    for line, cells in _records(path, where, note):
        if _is_blank(cells) and not (len(names) == 1 and cells == [""]):  # a lone empty cell is written ""
            continue
        if not names:
            names = _names(cells, where(line))
        elif len(cells) < len(names) or not _is_blank(cells[len(names) :]):
            problem = f"it has {len(cells)} cells, and the first line names {counted(len(names), 'column')}"
            fix = "Give each row a cell for each column, and put no title above the names"
            raise InputError(f"{where(line)}: {problem}. {fix}.")
        else:
            yield dict(zip(names, cells, strict=False)), partial(where, line)


def _records(
    path: StoragePath, where: Callable[[int], str], note: Callable[[str], object]
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, and the line on which it starts."""
    lines: Iterator[str] = (line for line, _ in located_lines(path))
    delimiter = "\t" if suffix_of(path.name) == ".tsv" else None
    start = 1
    for first in lines:
        if stated := _DELIMITER_LINE.fullmatch(first):
            delimiter = stated[1]
        elif first.strip():
            break
        start += 1
    else:
        return iter([])
    if not delimiter:
        following = list(islice(lines, TELLING_LINES))
        lines = chain(following, lines)
        delimiter = _delimiter(first, following, lambda said: note(f"{where(start)}: {said}"))
    if delimiter == "\t" and "\t" not in first and (other := re.search("[,;]", first)):
        fix = f"If {other[0]!r} divides its cells, end the file's name in .csv"
        note(f"{where(start)}: it has no tab, so the file is read as one column. {fix}.")
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    csv.field_size_limit(max(csv.field_size_limit(), text.LONGEST_LINE))
    rest = chain([first], lines)
    if delimiter == "\t":
        return tsv_records(rest, start, is_spaced, lambda line, said: note(f"{where(line)}: {said}"))
    return _quoted_records(rest, start, delimiter, is_spaced, where)


def _delimiter(first: str, following: list[str], note: Callable[[str], object]) -> str:
    """Of those in the first line, one that gives each line as many cells; and of those, the most frequent."""
    count = re.sub('"[^"]*"', "", first).count

    def fits(delimiter: str) -> bool:
        with suppress(csv.Error):
            names, *rows = filter(None, csv.reader([first, *following], delimiter=delimiter))
            whole = rows[:-1] if len(following) == TELLING_LINES else rows  # the last may go on
            return all(len(row) == len(names) for row in whole)
        return False

    # In a tie the comma comes last, since names and numbers hold commas more often than the others.
    present = [delimiter for delimiter in "\t;," if count(delimiter)] or [","]
    fitting = list(filter(fits, present)) if len(present) > 1 else []
    chosen = max(fitting or present, key=count)
    if len(fitting) > 1:
        other = next(delimiter for delimiter in fitting if delimiter != chosen)
        note(f"{chosen!r} is taken to divide the cells. If {other!r} does, put the line sep={other} first.")
    return chosen


def _quoted_records(
    lines: Iterator[str], start: int, delimiter: str, is_spaced: bool, where: Callable[[int], str]
) -> Iterator[tuple[int, list[str]]]:
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start
    try:
        for cells in table:
            yield line, cells
            line = start + table.line_num
    except csv.Error as error:
        fix = 'A cell that starts with a quote must end with one, and a quote within it is written ""'
        if "new-line" in str(error):
            fix = "Put a cell that has a carriage return in quotes"
        raise InputError(f"{where(line)}: not valid CSV ({str(error).partition(' - ')[0]}). {fix}.") from None


def _names(cells: Sequence[str], where: str) -> list[str]:
    """The columns' names. One that has none, such as pandas' index, gets the name that pandas gives it."""
    names = [cell.strip() for cell in cells]
    while not names[-1]:  # after a delimiter at the line's end
        names.pop()
    for place, name in enumerate(names):
        if not name:
            free = (f"Unnamed: {place}{f'.{count}' if count else ''}" for count in range(len(names)))
            names[place] = next(item for item in free if item not in names)
    if len(set(names)) < len(names):
        raise InputError(f"{where}: the first line must give each column a name of its own; got {names}.")
    return names


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))
