"""Samples of token shards, as the windows that the model learns from."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raywake import InputError
from raywake.recipes.language_model.text import IGNORED

COLUMNS = ("tokens", "input_ids")  # the usual names


def tokens_of(sample: Mapping[str, Any], dtype: str | None) -> np.ndarray:
    """The token ids in a sample's one column: an array, a list, or bytes that hold numbers of `dtype`."""
    ((name, value),) = sample.items()
    if isinstance(value, bytes):
        if dtype is None or len(value) % np.dtype(dtype).itemsize:
            raise InputError(
                f"The shards' column {name} is bytes. Set task.token_dtype to the type they hold."
            )
        value = np.frombuffer(value, dtype)
    tokens = np.asarray(value)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise InputError(
            f"The shards' column {name} must hold token ids; got {value!r:.60}. Check task.column."
        )
    return tokens


def fold(samples: Sequence[np.ndarray], context: int, vocabulary: int) -> np.ndarray:
    """Rows of at most `context + 1` tokens, padded. Each token of a sample but the first is a target once."""
    rows = [
        tokens[start : start + context + 1]
        for tokens in samples
        for start in range(0, max(1, len(tokens) - 1), context)
    ]
    batch = np.full((len(rows), max(2, *map(len, rows))), IGNORED, np.int64)
    for row, tokens in zip(batch, rows, strict=True):
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise InputError(
                f"The shards hold the token {tokens.min() if tokens.min() < 0 else tokens.max()}, but the "
                f"model has {vocabulary}. Set task.vocabulary, task.tokenizer or task.model to fit them."
            )
        row[: len(tokens)] = tokens
    return batch
