"""From sentences to tensors: word pieces, windows, and the rows that the encoder reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywake.recipes.tagging.trie import Trie

OVERLAP = 0.25  # of a window, at least
MOST_CACHED = 2**18  # tokens


class Sample(NamedTuple):
    pieces: np.ndarray
    firsts: np.ndarray  # [tokens]: each one's first piece, where it gets its words and its tag
    words: np.ndarray  # [tokens, max_words]: 1 + a word's number, or 0
    tags: np.ndarray  # [tokens]


class SentenceBatch(NamedTuple):
    # [rows, width], for the encoder
    pieces: Tensor
    positions: Tensor  # within the window
    windows: Tensor  # 1 + the window's number, or 0 for padding
    matches: Tensor  # [rows, width, max_words]: places in `words`, or 0
    words: Tensor  # 0, then the batch's distinct words
    # [sentences, longest], for the head
    places: Tensor  # of each token, in the flattened rows
    tags: Tensor
    lengths: Tensor  # [sentences]


class Window(NamedTuple):
    sample: int
    start: int
    end: int
    owned: np.ndarray  # the tokens that are tagged from it


@dataclass
class Batcher:
    """Makes samples of sentences, and batches of samples.

    With `packs`, short sentences share a row of the encoder, which then spends little on padding.
    """

    tokenizer: Any
    trie: Trie
    max_words: int
    max_length: int
    packs: bool
    _pieces: dict[str, list[int]] = field(default_factory=dict)

    def sample(self, tokens: Sequence[str], tags: Sequence[int] | None = None) -> Sample:
        if len(self._pieces) > MOST_CACHED:
            self._pieces.clear()
        if new := sorted(set(tokens) - self._pieces.keys()):
            # Byte-level tokenizers know a word's start by the space. A "[SEP]" in the text stays text.
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            cut = self.tokenizer([f" {token}" for token in new], **options)["input_ids"]
            self._pieces |= {
                token: ids or [self.tokenizer.unk_token_id] for token, ids in zip(new, cut, strict=True)
            }
        pieces = [self._pieces[token] for token in tokens]
        words = np.zeros((len(tokens), self.max_words), np.int64)
        for row, found in zip(words, self.trie.covering(tokens, self.max_words), strict=True):
            row[: len(found)] = [word + 1 for word in found]
        firsts = np.cumsum([0, *map(len, pieces[:-1])])
        return Sample(np.concatenate(pieces), firsts, words, np.array(tags or [0] * len(tokens)))

    def collate(self, samples: Sequence[Sample]) -> SentenceBatch:
        windows = [window for pair in enumerate(samples) for window in _windows(*pair, self.max_length - 2)]
        sizes = [window.end - window.start + 2 for window in windows]
        width = max(sizes)
        lengths = [len(sample.firsts) for sample in samples]
        offsets = _first_fit(sizes) if self.packs else [row * width for row in range(len(sizes))]
        total = (max(offsets) // width + 1) * width
        pieces = np.full(total, self.tokenizer.pad_token_id or 0)
        positions, numbers = np.zeros((2, total), np.int64)
        words = np.zeros((total, self.max_words), np.int64)
        places, tags = np.zeros((2, len(samples), max(lengths)), np.int64)
        first, last = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        for number, (window, offset, size) in enumerate(zip(windows, offsets, sizes, strict=True), 1):
            sample = samples[window.sample]
            span = slice(offset, offset + size)
            pieces[span] = [first, *sample.pieces[window.start : window.end], last]
            positions[span] = range(size)
            numbers[span] = number
            inside = slice(*sample.firsts.searchsorted([window.start, window.end]))
            shift = offset + 1 - window.start
            words[sample.firsts[inside] + shift] = sample.words[inside]
            places[window.sample, window.owned] = sample.firsts[window.owned] + shift
            tags[window.sample, window.owned] = sample.tags[window.owned]
        distinct = np.union1d(words, [0])
        rows = (
            item.reshape(-1, width, *item.shape[1:])
            for item in (pieces, positions, numbers, distinct.searchsorted(words))
        )
        return SentenceBatch(*map(torch.as_tensor, (*rows, distinct, places, tags, lengths)))


def _windows(number: int, sample: Sample, room: int) -> list[Window]:
    """Cut a sample into evenly spaced windows of at most `room` pieces.

    Each token is tagged from the window whose middle is nearest, where it has most context.
    """
    beyond = max(0, len(sample.pieces) - room)
    count = 1 + -(-beyond // max(1, int(room * (1 - OVERLAP))))
    starts = np.arange(count) * beyond // max(1, count - 1)
    cuts = sample.firsts.searchsorted((starts[:-1] + starts[1:] + room) // 2)
    owned = np.split(np.arange(len(sample.firsts)), cuts)
    return [
        Window(number, start, min(start + room, len(sample.pieces)), tokens)
        for start, tokens in zip(starts.tolist(), owned, strict=True)
        if len(tokens)
    ]


def _first_fit(sizes: Sequence[int]) -> list[int]:
    """Where each size starts in flattened rows as wide as the largest. The large ones choose first."""
    width = max(sizes)
    offsets = [0] * len(sizes)
    used = np.zeros(len(sizes), np.int64)
    for index in np.argsort(np.negative(sizes), stable=True):
        row = int((used + sizes[index] <= width).argmax())
        offsets[index] = row * width + int(used[row])
        used[row] += sizes[index]
    return offsets
