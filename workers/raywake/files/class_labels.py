"""What Hugging Face notes about the columns of a Parquet file, such as the names of a label's classes."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from raywake.errors import InputError
from raywake.files.parquet_rows import open_parquet
from raywake.files.streams import Location, as_storage_path

FOOTERS_AT_ONCE = 16


def read_class_names(files: Iterable[Location], column: str) -> list[str]:
    """The names that a `ClassLabel` column's numbers stand for in these Parquet files; else an empty list.

    Raises:
        InputError: a file is not Parquet, or two files number the classes differently.
    """
    return class_names(read_schemas(files), [column]).get(column, [])


def read_schemas(files: Iterable[Location]) -> dict[str, pa.Schema]:
    """The schema of each Parquet file, by the file's name."""
    with ThreadPoolExecutor(FOOTERS_AT_ONCE) as pool:
        return dict(pool.map(_named_schema, files))


def _named_schema(location: Location) -> tuple[str, pa.Schema]:
    with open_parquet(as_storage_path(location)) as file:
        return str(location), file.schema_arrow


def features_of(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}


def class_names(
    schemas: Mapping[str, pa.Schema], columns: Collection[str] | None = None
) -> dict[str, list[str]]:
    """By column, the names that its numbers stand for in all of these files, which are given by name."""
    found: dict[str, dict[str, list[str]]] = {}
    for file, schema in schemas.items():
        for column, feature in features_of(schema).items():
            if column in schema.names and (columns is None or column in columns):
                for path, names in _class_labels(column, feature):
                    found.setdefault(path, {})[file] = names
    return {column: shared_classes(column, by_file) for column, by_file in found.items()}


def shared_classes(column: str, by_file: Mapping[str, Sequence[str]]) -> list[str]:
    """The longest list of names. Refuses lists in which one number stands for two names."""
    first, longest = max(by_file.items(), key=lambda item: len(item[1]))
    for file, names in by_file.items():
        for number, (name, other) in enumerate(zip(longest, names, strict=False)):
            if name != other:
                raise InputError(
                    f"In the column {column}, {number} stands for {name!r} in {first}, and for {other!r} in "
                    f"{file}. Number the classes alike in all files."
                )
    return list(longest)


def _class_labels(path: str, feature: Any) -> Iterator[tuple[str, list[str]]]:
    """The names of each `ClassLabel` in a feature, which may be a list or a dict of others."""
    if not isinstance(feature, dict):
        return
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        yield path, feature["names"]
    for key, inner in feature.items():
        yield from _class_labels(f"{path}.{key}", inner)
