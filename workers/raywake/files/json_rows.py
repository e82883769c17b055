"""The rows of a JSON file."""

import json
from collections.abc import Iterator

from raywake.errors import InputError
from raywake.files.lines import Row, Where, located_lines
from raywake.storage.path import StoragePath


def json_rows(path: StoragePath, span: range | None = None) -> Iterator[tuple[Row, Where]]:
    for line, where in located_lines(path, span):
        if line.strip():
            try:
                row = json.loads(line)
                if not isinstance(row, dict):
                    raise ValueError(f"it is a {type(row).__name__}")
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{where()}: expected one JSON object on each line ({reason}).") from None
            yield row, where
