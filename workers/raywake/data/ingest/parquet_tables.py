"""Reads Parquet files as Arrow tables of one schema, although their columns differ or lie in folder names."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from raywake.data.ingest.discovery import InputFile
from raywake.errors import InputError
from raywake.files.class_labels import FOOTERS_AT_ONCE
from raywake.files.parquet_rows import BATCH_ROWS, int96_columns, open_parquet

_PICKLED = "ray.data.arrow_pickled_object"


@dataclass(frozen=True)
class ParquetTables:
    """`are_alike` says that any reader gets `schema` from each file as it is."""

    schema: pa.Schema
    are_alike: bool

    @classmethod
    def of(cls, sources: Sequence[InputFile]) -> "ParquetTables":
        with ThreadPoolExecutor(FOOTERS_AT_ONCE) as pool:
            schemas, have_int96 = zip(*pool.map(_schema, sources), strict=True)
        fields: dict[str, pa.Field] = {}
        origins: dict[str, InputFile] = {}
        for source, schema in zip(sources, schemas, strict=True):
            for field in schema:
                known = fields.setdefault(field.name, field.with_nullable(True))
                if pa.types.is_null(known.type) or field.name not in origins:
                    origins[field.name] = source
                if known.type != field.type:
                    fields[field.name] = _common(known, origins[field.name], field, source)
        from_folders = {
            name: pa.field(name, pa.array([source.partition[name] for source in sources]).type)
            for name in sources[0].partition
            if name not in fields
        }
        are_alike = not (sources[0].partition or any(have_int96)) and all(map(schemas[0].equals, schemas))
        return cls(pa.schema([*fields.values(), *from_folders.values()]), are_alike)

    def read(self, part: Sequence[InputFile]) -> Iterator[pa.Table]:
        for source in part:
            with open_parquet(source.file) as file:
                for group in source.span or range(file.num_row_groups):
                    for batch in file.iter_batches(BATCH_ROWS, [group], use_threads=False):
                        columns = [_column(batch, field, source) for field in self.schema]
                        yield pa.table(columns, schema=self.schema)


def _schema(source: InputFile) -> tuple[pa.Schema, bool]:
    with open_parquet(source.file) as file:
        schema, has_int96 = file.schema_arrow, bool(int96_columns(file))
    for field in schema:
        if _is_pickled(field.type):
            problem = f"the column {field.name} is pickled, and unpickling can run any code"
            raise InputError(f"{source.file}: {problem}. Save the file without it.")
    return schema, has_int96


def _is_pickled(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name == _PICKLED or _is_pickled(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _is_pickled(kind.value_type)
    return any(_is_pickled(kind.field(place).type) for place in range(kind.num_fields))


def _common(known: pa.Field, origin: InputFile, field: pa.Field, source: InputFile) -> pa.Field:
    """The field whose type holds the values of both."""
    kinds = [
        item.type.value_type if pa.types.is_dictionary(item.type) else item.type for item in (known, field)
    ]
    try:
        both = [pa.schema({known.name: kind}) for kind in kinds]
        return pa.unify_schemas(both, promote_options="permissive").field(0)
    except pa.ArrowException:
        problem = (
            f"The column {field.name} is {known.type} in {origin.file}, and {field.type} in {source.file}"
        )
        raise InputError(f"{problem}. Give it one type.") from None


def _column(batch: pa.RecordBatch, field: pa.Field, source: InputFile) -> pa.Array:
    if field.name in batch.schema.names:
        column = batch[field.name]
    elif (value := source.partition.get(field.name)) is not None:
        column = pa.repeat(value, batch.num_rows)
    else:
        return pa.nulls(batch.num_rows, field.type)
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        problem = f"the column {field.name} does not fit {field.type}, as other files have it ({error})"
        raise InputError(f"{source.file}: {problem}. Give it one type.") from None
