"""Samples of token shards, as the windows that the model learns from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raywake import InputError
from raywake.recipes.language_model.text import IGNORED

COLUMNS = ("tokens", "input_ids", "npy")  # the usual names
MASK = "attention_mask"
LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL's, with 1 for each token that is a target


def find_column(names: Collection[str], wanted: Sequence[str | None]) -> str | None:
    """The first wanted one that is there. In a tar it has an ending, as `input_ids.npy` does."""
    for name in wanted:
        if name in names:
            return name
        if found := next((other for other in names if other.partition(".")[0] == name), None):
            return found
    return None


class Sample(NamedTuple):
    """A sample's sequences, without padding."""

    tokens: list[np.ndarray]
    learned: list[np.ndarray] | None  # for each token, whether it is a target; None if all are


@dataclass(frozen=True)
class SampleReader:
    """`is_strict` refuses labels that are not the tokens'. Otherwise they are passed over."""

    column: str | None
    label_column: str | None
    dtype: str | None
    is_strict: bool = True
    loss_masks: Sequence[str] = ()

    def tokens(self, sample: Mapping[str, Any]) -> np.ndarray:
        """The token ids as they are stored: an array, a list, or bytes that hold numbers of `dtype`."""
        name = find_column(sample, [self.column, *COLUMNS]) or next(iter(sample))
        value = sample[name]
        if isinstance(value, bytes):
            if self.dtype is None or len(value) % np.dtype(self.dtype).itemsize:
                raise InputError(
                    f"The shards' column {name} is bytes. Set task.token_dtype to the type they hold."
                )
            value = np.frombuffer(value, self.dtype)
        tokens = np.asarray(value)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise InputError(
                f"The shards' column {name} must hold token ids; got {value!r:.60}. Check task.column."
            )
        return tokens

    def read(self, sample: Mapping[str, Any]) -> Sample:
        tokens = self.tokens(sample)
        mask, labels = (sample.get(find_column(sample, [name]) or "") for name in (MASK, self.label_column))
        kept = _kept(mask, tokens)
        learned = None if self.label_column in self.loss_masks else self._learned(labels, tokens, kept)
        for name in self.loss_masks:
            if (value := sample.get(find_column(sample, [name]) or "")) is not None:
                flags = _flags(name, value, tokens)
                learned = flags if learned is None else learned & flags
        return Sample(
            [tokens[part] for part in kept], None if learned is None else [learned[part] for part in kept]
        )

    def _learned(self, value: Any, tokens: np.ndarray, kept: Sequence[Any]) -> np.ndarray | None:
        """Labels are the tokens, with a negative number for each that is no target. They may be shifted."""
        labels = _numbers(value, tokens)
        if labels.ndim == 0:  # none, or the class of the whole text
            return None
        if labels.shape == tokens.shape and (labels.dtype.kind in "iu" or not labels.size):
            own = labels.astype(np.int64)
            for found in (own, np.concatenate([[IGNORED], own])[:-1]):
                fits = (found == tokens) | (found < 0)
                if all(fits[part].all() for part in kept):
                    return found >= 0
        if not self.is_strict:
            return None
        raise InputError(
            f"The shards' column {self.label_column} must hold each token, or -100 for one that is not to be "
            f"learned; got {labels[:8].tolist()!r:.60} for {tokens[:8].tolist()}, in a sample with "
            f"{len(labels)} labels and {len(tokens)} tokens. To learn them all, set task.label_column=null."
        )


def _numbers(value: Any, tokens: np.ndarray) -> np.ndarray:
    """A column beside the tokens. In bytes, its numbers are as wide as gives one for each token."""
    if isinstance(value, bytes) and len(tokens) and len(value) / len(tokens) in (1, 2, 4, 8):
        width = len(value) // len(tokens)
        return np.frombuffer(value, tokens.dtype if width == tokens.itemsize else f"i{width}")
    return np.asarray(value)


def _flags(name: str, value: Any, tokens: np.ndarray) -> np.ndarray:
    mask = _numbers(value, tokens)
    if mask.shape != tokens.shape or mask.dtype.kind not in "biuf" or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"The shards' column {name} must have a 0 or a 1 for each of a sample's {len(tokens)} tokens; "
            f"got {value!r:.60}. To learn all tokens, set task.label_column=null."
        )
    return mask == 1


def _kept(value: Any, tokens: np.ndarray) -> list[Any]:
    """An index of the tokens for each sequence. A mask is 0 for padding, and may number packed sequences."""
    if value is None or not len(tokens):
        return [slice(None)]
    mask = _numbers(value, tokens)
    if mask.shape != tokens.shape or mask.dtype.kind not in "biuf" or not mask.min() >= 0:
        raise InputError(
            f"The shards' column {MASK} must have a 0 or a 1 for each of a sample's {len(tokens)} tokens; "
            f"got {value!r:.60}. Write the shards with such a mask, or with none."
        )
    return [mask == number for number in np.unique(mask[mask > 0])] or [slice(0)]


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


def fold_samples(
    samples: Sequence[Sample], context: int, vocabulary: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows, and if there are labels, the same with `IGNORED` for each token that is no target."""
    rows = fold([tokens for sample in samples for tokens in sample.tokens], context, vocabulary)
    if all(sample.learned is None for sample in samples):
        return rows, None
    flags = [
        learned
        for sample in samples
        for learned in sample.learned or [np.ones(len(tokens), bool) for tokens in sample.tokens]
    ]
    is_target = fold(flags, context, vocabulary=2) == 1
    return rows, np.where(is_target, rows, IGNORED)
