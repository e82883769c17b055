"""Splits tab-separated lines into cells.

Spreadsheets and pandas quote a cell as in CSV. Most corpora do not quote at all, and their cells may start
with a quotation mark. So a quote is text unless it closes its own cell, and a quoted cell goes on over a
tab or a line end only where the lines are not rows without that.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from raywake.files import text

_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')
_TWO_READINGS = (
    "a quote opens here, and one closes on line {}. Each line is read as a row, with the quotes as text. "
    "If they are one cell, save the file with commas."
)


def tsv_records(
    lines: Iterator[str], start: int, is_spaced: bool, note: Callable[[int, str], object]
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, and its first line. `is_spaced` says that a space follows each tab."""
    ahead: deque[str] = deque()  # the lines that are read, from the current one on
    header: list[str] = []
    number, width = start, 0  # the header's, with any empty cells at its end

    def following() -> Iterator[str]:
        yield from ahead
        size = sum(map(len, ahead))
        while size < text.LONGEST_LINE and (line := next(lines, "")):
            ahead.append(line)
            size += len(line)
            yield line

    while line := ahead[0] if ahead else next(lines, ""):
        if not ahead:
            ahead.append(line)
        cells, is_open = _cells(line, is_spaced)
        used = 1
        if is_open and (record := _as_csv(following(), is_spaced)):
            quoted, count = record
            plain = [_cells(item, is_spaced)[0] for item in islice(ahead, count)]
            are_rows = all(_fits(item, header) for item in plain if any(map(str.strip, item)))
            if not header or not are_rows or len(quoted) == width < len(cells):
                if not header or _fits(quoted, header):
                    cells, used = quoted, count
            elif count > 1 and _fits(quoted, header):
                note(number, _TWO_READINGS.format(number + count - 1))
        if not header:
            header, width = list(cells), len(cells)
            while header and not header[-1].strip():
                header.pop()
        yield number, cells if line.strip("\r\n") else []
        number += used
        for _ in range(used):
            ahead.popleft()


def _cells(line: str, is_spaced: bool) -> tuple[list[str], bool]:
    """What is between a line's tabs, and whether a cell has an opening quote that it does not close."""
    cells = line.rstrip("\r\n").split("\t")
    if is_spaced:
        cells = [cell.lstrip(" ") for cell in cells]
    is_open = False
    if '"' in line:
        for place, cell in enumerate(cells):
            if quoted := _QUOTED.fullmatch(cell):
                cells[place] = quoted[1].replace('""', '"')
            elif cell.startswith('"'):
                is_open = True
    return cells, is_open


def _as_csv(lines: Iterator[str], is_spaced: bool) -> tuple[list[str], int] | None:
    """The first record by CSV's rules, and how many lines it takes. None if it breaks those rules."""
    table = csv.reader(lines, delimiter="\t", skipinitialspace=is_spaced, strict=True)
    try:
        return next(table), table.line_num
    except csv.Error:
        return None


def _fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) >= len(header) and not any(map(str.strip, cells[len(header) :]))
