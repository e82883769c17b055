"""Chooses an encoding for each column of some input files, and encodes their rows as records."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from PIL import Image

from raywake.data.ingest.column_type import ColumnType
from raywake.data.ingest.discovery import InputFile, Inputs
from raywake.data.ingest.ray_write import record_table
from raywake.data.ingest.readers import RowReader
from raywake.data.ingest.survey import OnProgress, Survey
from raywake.errors import InputError, suggest
from raywake.files.cell_types import to_number
from raywake.files.images import read_image
from raywake.streaming.mds import images
from raywake.streaming.mds.columns import encoding_of
from raywake.streaming.mds.packing import ShardEncoder

SKIP = "skip"
BATCH_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Conversion:
    """How rows become records: the encoding of each column that is kept, and what a user should know."""

    reader: RowReader
    columns: Mapping[str, str]
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls, inputs: Inputs, options: Sequence[str], progress: OnProgress = lambda rows, share: None
    ) -> "Conversion":
        """Choose the encodings that fit all rows. `options` are the values of --column, which win."""
        given = dict(map(_parse_option, options))
        survey = Survey.of(inputs, _reader(inputs, given), progress)
        _check_names(inputs.format, given, survey)
        return cls._of_survey(inputs, given, survey)

    @classmethod
    def of_start(cls, inputs: Inputs, options: Sequence[str], rows: int) -> "Conversion":
        """The same for the first rows only."""
        given = dict(map(_parse_option, options))
        survey = Survey.of_start(inputs, _reader(inputs, given), rows)
        if survey.rows < rows or (len(inputs.sources) == 1 and inputs.format != "jsonl"):
            _check_names(inputs.format, given, survey)
        return cls._of_survey(inputs, given, survey)

    @classmethod
    def _of_survey(cls, inputs: Inputs, given: Mapping[str, str], survey: Survey) -> "Conversion":
        if not survey.rows:
            raise InputError(f"{inputs.sources[0].file} has no rows.")
        kept = {name: column for name, column in survey.columns.items() if given.get(name) != SKIP}
        columns = {name: column.encoding() for name, column in kept.items()}
        columns |= {name: encoding for name, encoding in given.items() if name in kept or encoding == "json"}
        if inputs.format == "images" and "image" not in given and columns["image"] == "bytes":
            columns["image"] = "jpeg"  # readers tell a file's format from its bytes
        parsers = survey.cells.parsers() | {name: _cell_type(encoding) for name, encoding in given.items()}
        chosen = {name: column for name, column in kept.items() if name not in given}
        notes = [*survey.cells.notes(stated=given), *_json_notes(chosen)]
        return cls(replace(_reader(inputs, given), parsers=parsers), columns, notes)

    def batches(self, encoder: ShardEncoder, part: Sequence[InputFile]) -> Iterator[pa.Table]:
        """A part's records in tables for `write_records`. The work is counted in bytes of input."""
        records: list[bytes] = []
        size = 0
        for record in self.records(encoder, part):
            if size > BATCH_BYTES:
                yield record_table(records)
                records, size = [], 0
            records.append(record)
            size += len(record) + 100
        yield record_table(records, work=sum(source.size for source in part))

    def records(self, encoder: ShardEncoder, part: Sequence[InputFile]) -> Iterator[bytes]:
        as_json = [name for name, encoding in self.columns.items() if encoding == "json"]
        for row, where in self.reader.read(part):
            if self.reader.format == "images" and "image" in self.columns:
                _check_image(row["image"], self.columns["image"], where())
            if extra := row.keys() - self.columns.keys() - self.reader.skipped:
                raise InputError(f"{where()}: the column {min(extra)} is new. Has the file changed?")
            sample = {name: row.get(name) for name in self.columns}
            for name in as_json:
                if isinstance(value := sample[name], bytes):  # which a writer would take for JSON text
                    sample[name] = memoryview(value)
            try:
                yield encoder.record(sample)
            except ValueError as error:
                fix = "Correct it, or choose another encoding, as in --column NAME=json"
                raise InputError(f"{where()}: {error}. {fix}.") from None


def _check_image(data: bytes, encoding: str, where: str) -> None:
    """Refuse now what would stop a run: a damaged file, or a format that readers of shards do not decode."""
    read_image(data, where, min_size=1)
    if encoding != "bytes" and (format := Image.open(io.BytesIO(data)).format) not in (
        *images.FORMATS,
        "MPO",
    ):
        fix = "Save it as JPEG or PNG, or add --column image=bytes"
        raise InputError(f"{where} is an image in the format {format}, which shards do not decode. {fix}.")


def _reader(inputs: Inputs, given: Mapping[str, str]) -> RowReader:
    skipped = frozenset(name for name, encoding in given.items() if encoding == SKIP)
    return RowReader(inputs.format, inputs.classes, skipped=skipped)


def _json_notes(columns: Mapping[str, ColumnType]) -> Iterator[str]:
    """Why a column is json, where that may be a fault in the data or a surprise to its reader."""
    for name, column in columns.items():
        kinds = [kind for kind in column.kinds if kind != "null"]
        if column.encoding() != "json":
            continue
        if column.has_bytes:
            yield (
                f"The column {name} has bytes among nulls or other values, so it is stored as json. "
                "A sample has the bytes, and an image among them is not decoded."
            )
        elif len(kinds) > 1:
            yield f"The column {name} has several types ({', '.join(kinds)}), so it is stored as json."


def _check_names(format: str, given: Mapping[str, str], survey: Survey) -> None:
    for name in given:
        # One list of options may serve JSON files of which only some have a key.
        is_optional = format == "jsonl" and given[name] in ("json", SKIP)
        if survey.rows and name not in survey.columns and not is_optional:
            raise InputError(f"--column: the input has no column {name}. {suggest(name, survey.columns)}")


def _parse_option(option: str) -> tuple[str, str]:
    name, _, encoding = option.rpartition("=")
    if not name:
        raise InputError(f"--column takes NAME=ENCODING, such as tokens=ndarray:int32; got {option}.")
    if encoding != SKIP:
        encoding_of(name, encoding)
    return name, encoding


def _cell_type(encoding: str) -> Callable[[str], Any]:
    """How a CSV cell is read for an encoding that the user has chosen."""
    if encoding.startswith(("int", "uint", "str_int")):
        return int
    if encoding.startswith(("float", "str_float")):
        return to_number
    if encoding.startswith(("json", "ndarray")):
        return _json_cell
    return str.encode if encoding == "bytes" else str


def _json_cell(text: str) -> Any:
    """JSON; or an empty cell as null, and a boolean as pandas and Excel write it."""
    word = text.strip().lower()
    return json.loads(word or "null" if word in ("", "true", "false") else text)
