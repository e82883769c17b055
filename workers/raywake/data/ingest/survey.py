"""Goes through all rows of some input files once, to learn their columns before any row is converted."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raywake.data.ingest.column_type import ColumnType
from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.readers import RowReader
from raywake.files.cell_types import CellSurvey
from raywake.files.lines import Row
from raywake.tracebacks import as_raywake_error

CHUNK_ROWS = 256
TASKS_PER_CPU = 4
OnProgress = Callable[[int, float], None]  # gets the rows and the share that are done


@dataclass
class Survey:
    """The type of each column over some rows. A column that a row lacks is null there."""

    columns: dict[str, ColumnType] = field(default_factory=dict)
    rows: int = 0
    cells: CellSurvey = field(default_factory=CellSurvey)  # of CSV, whose cells have no type of their own

    @classmethod
    def of(
        cls, inputs: Inputs, reader: RowReader, progress: OnProgress = lambda rows, share: None
    ) -> "Survey":
        """The whole input. If Ray is running, its parts are read in parallel."""
        if inputs.format in ("text", "images") and not inputs.sources[0].partition:  # all rows are alike
            return cls.of_start(inputs, reader, 1)
        whole = cls()
        parts = inputs.parts()
        for done, survey in enumerate(_each(reader, parts), 1):
            whole._add(survey)
            progress(whole.rows, done / len(parts))
        return whole._with_cell_types()

    @classmethod
    def of_start(cls, inputs: Inputs, reader: RowReader, rows: int) -> "Survey":
        return _of_part(reader, rows, inputs.sources)._with_cell_types()

    @classmethod
    def _of_rows(cls, rows: Sequence[Row]) -> "Survey":
        names = dict.fromkeys(name for row in rows for name in row)
        return cls({name: ColumnType.of([row.get(name) for row in rows]) for name in names}, len(rows))

    def _add(self, later: "Survey") -> None:
        lacking = self.columns.keys() ^ later.columns.keys() if self.rows and later.rows else set()
        for name, column in later.columns.items():
            self.columns.setdefault(name, ColumnType()).add(column)
        for name in lacking:
            self.columns[name].add(ColumnType.of([None]))
        self.rows += later.rows
        self.cells.add(later.cells)

    def _with_cell_types(self) -> "Survey":
        for name, examples in self.cells.examples().items():
            self.columns[name].add(ColumnType.of(examples))
        return self


def _of_part(reader: RowReader, limit: int | None, part: Sequence[InputFile]) -> Survey:
    survey = Survey()
    if reader.format != "csv":
        rows = islice((row for row, _ in reader.read(part)), limit)
        while chunk := list(islice(rows, CHUNK_ROWS)):
            survey._add(Survey._of_rows(chunk))
        return survey
    for source in part:
        cells = CellSurvey.of(source.file, limit=limit and limit - survey.rows)
        if cells.rows:
            columns = {name: ColumnType() for name in cells.columns}
            for name, value in source.partition.items():
                columns.setdefault(name, ColumnType.of([value]))
            survey._add(Survey(columns, cells.rows, cells))
        if survey.rows == limit:
            break
    return survey


def _each(reader: RowReader, parts: Sequence[Sequence[InputFile]]) -> Iterator[Survey]:
    ray = sys.modules.get("ray")
    if len(parts) == 1 or ray is None or not ray.is_initialized():
        yield from (_of_part(reader, None, part) for part in parts)
        return
    task = ray.remote(scheduling_strategy="DEFAULT")(_of_part)  # and not within what a trial has reserved
    # Few tasks are started ahead, since after an error they are left to end: Ray 2.61 can abort this process
    # if a task is cancelled just as a worker takes it.
    ahead = TASKS_PER_CPU * int(ray.cluster_resources().get("CPU", 1))
    started: deque[Any] = deque()
    try:
        for part in parts:
            started.append(task.remote(reader, None, part))
            if len(started) > ahead:
                yield ray.get(started.popleft())
        yield from map(ray.get, started)
    except Exception as error:
        raise as_raywake_error(error, "to read the files") from None
