"""The columns of Parquet files that are read together, and what Hugging Face notes about them."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raywake.errors import InputError


def common_schema(schemas: Mapping[str, pa.Schema], partitions: Sequence[Mapping[str, Any]]) -> pa.Schema:
    """Every column of the files, which are given by name, and of their paths, in a type that holds all."""
    common = None
    for name, schema in schemas.items():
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


def image_columns(schema: pa.Schema) -> set[str]:
    return {name for name, feature in _features(schema).items() if feature.get("_type") == "Image"}


def class_names(schema: pa.Schema) -> list[str] | None:
    """The names that the numbers in the column `label` stand for."""
    return _features(schema).get("label", {}).get("names")


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}
