"""Tells token shards from text, and opens them with the columns that the recipe reads."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

from raywake import InputError
from raywake.recipes.language_model.tokens import COLUMNS, MASK, find_column
from raywake.streaming import StreamingDataset, format_of


class TokenShards:
    """MDS always holds tokens. Parquet files and tars do if they have such a column, and else documents."""

    def __init__(self, column: str | None, target_columns: Sequence[str]) -> None:
        self._column, self._target_columns = column, target_columns
        self._known: dict[str, Mapping[str, str] | None] = {}  # each location's columns; None for text

    def are_in(self, files: Sequence[str] | None) -> bool:
        kinds = {self._columns(location) is not None: location for location in files or ()}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} holds tokens, and {kinds[False]} does not. Give a split one kind."
            )
        return True in kinds

    def open(self, files: Sequence[str] | None, weights: Sequence[float] | None) -> StreamingDataset | None:
        """None if the files are text."""
        if not (files and self.are_in(files)):
            return None
        stored = {location: columns for location in files if (columns := self._columns(location))}
        if not stored:
            return StreamingDataset(files)
        wanted = [self._wanted(location, columns) for location, columns in stored.items()]
        if all(names == wanted[0] for names in wanted):
            return StreamingDataset(files, weights=weights, columns=wanted[0])
        # Only some locations have labels, say, so each gives all that it has. Pickles stay bytes.
        pickled = {name: "bytes" for columns in stored.values() for name in columns if columns[name] == "pkl"}
        keep = partial(_only, {name for names in wanted for name in names})
        return StreamingDataset(files, weights=weights, decoders=pickled, transform=keep)

    def _columns(self, location: str) -> Mapping[str, str] | None:
        if location not in self._known:
            form = format_of(location)
            columns = StreamingDataset(location, columns=[]).columns if form else {}
            self._known[location] = columns if form == "mds" or self._token_column(columns) else None
        return self._known[location]

    def _token_column(self, columns: Mapping[str, str]) -> str | None:
        not_text = [name for name, kind in columns.items() if "string" not in kind and kind != "text"]
        return find_column(not_text, [self._column] if self._column else COLUMNS)

    def _wanted(self, location: str, columns: Mapping[str, str]) -> list[str]:
        if (tokens := self._token_column(columns)) is None:
            raise InputError(
                f"task.column: name the column of token ids. {location} has: {', '.join(columns)}."
            )
        extras = (find_column(columns, [name]) for name in (*self._target_columns, MASK))
        return list(dict.fromkeys([tokens, *filter(None, extras)]))


def _only(names: Container[str], sample: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sample.items() if name in names}
