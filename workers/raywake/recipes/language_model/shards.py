"""Opens token shards, with the columns that the recipe reads."""

from collections.abc import Sequence

from raywake import InputError
from raywake.recipes.language_model.tokens import COLUMNS, MASK
from raywake.streaming import StreamingDataset, has_index


def holds_shards(files: Sequence[str] | None, column: str | None) -> bool:
    return any(map(has_index, files or ()))


def open_shards(
    files: Sequence[str] | None, weights: Sequence[float] | None, column: str | None, label_column: str | None
) -> StreamingDataset | None:
    """None if the files are text."""
    if not (files and holds_shards(files, column)):
        return None
    each = [StreamingDataset(location, columns=[]).columns for location in files]
    stored = list(dict.fromkeys(name for columns in each for name in columns))
    if not stored:
        return StreamingDataset(files)
    column = column or next((name for name in COLUMNS if name in stored), None)
    if column is None:
        raise InputError(f"task.column: name the column of token ids. The shards have: {', '.join(stored)}.")
    extras = [name for name in stored if name in (label_column, MASK) and name != column]
    is_mixed = any(name not in columns for columns in each if columns for name in extras)
    if is_mixed and all(column in columns for columns in each if columns):
        # Each location gives the columns that it has. Those that are not needed stay undecoded.
        unread = {name: "bytes" for name in stored if name not in (column, *extras)}
        return StreamingDataset(files, weights=weights, decoders=unread)
    return StreamingDataset(files, weights=weights, columns=[column, *extras])
