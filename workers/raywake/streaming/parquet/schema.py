"""The columns of Parquet files that are read together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raywake.errors import InputError
from raywake.files.class_labels import features_of


def common_schema(schemas: Mapping[str, pa.Schema], partitions: Sequence[Mapping[str, Any]]) -> pa.Schema:
    """Every column of the files, which are given by name, and of their paths, in a type that holds all."""
    common = None
    for name, schema in _without_categories(schemas).items():
        for column, count in Counter(schema.names).items():
            if count > 1:
                raise InputError(f"{name} has {count} columns named {column}. Rename them.")
        try:
            common = pa.unify_schemas(
                [schema if common is None else common, schema], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise InputError(
                f"the columns of {name} do not go with those of {next(iter(schemas))}: {error}. Give each "
                "column one type, or choose the files with a glob."
            ) from None
    assert common is not None
    fields = [field.with_nullable(True) for field in common]
    for key in dict.fromkeys(key for partition in partitions for key in partition):
        if key not in common.names:
            fields.append(pa.field(key, pa.array([partition.get(key) for partition in partitions]).type))
    return pa.schema(fields, common.metadata)


def _without_categories(schemas: Mapping[str, pa.Schema]) -> dict[str, pa.Schema]:
    """A column that is categorical in some files and plain in others is plain in all."""
    fields = [field for schema in schemas.values() for field in schema]
    plain = {field.name for field in fields if not pa.types.is_dictionary(field.type)}

    def decoded(field: pa.Field) -> pa.Field:
        is_mixed = pa.types.is_dictionary(field.type) and field.name in plain
        return field.with_type(field.type.value_type) if is_mixed else field

    return {name: pa.schema(map(decoded, schema), schema.metadata) for name, schema in schemas.items()}


def image_columns(schema: pa.Schema) -> set[str]:
    return {name for name, feature in features_of(schema).items() if feature.get("_type") == "Image"}
