"""From pairs to tensors. A caption or an image is embedded once, however many pairs of a batch it is in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywake.recipes.retrieval.captions import TokenIds
from raywake.recipes.retrieval.pairs import Positive, ScoringSample, Split
from raywake.recipes.retrieval.regions import Regions

# Training pairs are sorted by length and padded in this many groups. The count never varies, since under
# fsdp all workers must call the encoder equally often.
GROUPS = 3


class PairBatch(NamedTuple):
    texts: Tensor  # [1 or 3, texts, longest]
    words: Tensor  # [texts, longest]: false for padding
    features: Tensor  # [regions, width], of all images
    locations: Tensor
    streams: list[Tensor]  # each [pairs, longest]: 0 for padding, else 1 + a place in the tokens and regions
    places: Tensor  # of the scores that are wanted, among those of the streams
    counted: Tensor  # in training, which of the negatives in `places` are real

    def to(self, device: torch.device) -> "PairBatch":
        def moved(part: Any) -> Any:
            return list(map(moved, part)) if isinstance(part, list) else part.to(device)

        return PairBatch(*map(moved, self))


def pack(
    texts: Sequence[TokenIds], images: Sequence[Regions], pairs: np.ndarray, pad: int, groups: int = 1
) -> PairBatch:
    """Make a batch of `pairs`, [..., 2] numbers of a text and an image. `places` gets their leading shape.

    A stream is the global region, the text and then the other regions, with no padding between them.
    """
    words = np.array([len(text[0]) for text in texts])
    regions = np.array([len(image.features) for image in images])
    ids = np.zeros((len(texts[0]), len(texts), words.max()), np.int64)
    ids[0] = pad
    for number, text in enumerate(texts):
        ids[:, number, : words[number]] = text
    distinct, places = np.unique(pairs.reshape(-1, 2), axis=0, return_inverse=True)
    order = np.argsort(words[distinct[:, 0]] + regions[distinct[:, 1]], stable=True)
    starts = 1 + ids[0].size + regions.cumsum() - regions
    streams = []
    for group in np.array_split(distinct[np.resize(order, max(groups, len(order)))], groups):
        text_of, image_of = group[:, :1], group[:, 1:]
        lengths = words[text_of] + regions[image_of]
        at = np.arange(lengths.max())
        in_image = starts[image_of] + np.maximum(at - words[text_of], 0)
        stream = np.where((at > 0) & (at <= words[text_of]), text_of * words.max() + at, in_image)
        streams.append(torch.from_numpy(stream * (at < lengths)))
    features, locations = (torch.from_numpy(np.concatenate(part)) for part in zip(*images, strict=True))
    wanted = torch.from_numpy(order.argsort()[places].reshape(pairs.shape[:-1]))
    real = torch.from_numpy(np.arange(words.max()) < words[:, None])
    return PairBatch(torch.from_numpy(ids), real, features, locations, streams, wanted, torch.empty(0))


def _pack_split(
    split: Split, texts: Sequence[TokenIds], pairs: np.ndarray, pad: int, groups: int
) -> PairBatch:
    """As `pack`, where `pairs` numbers the images as the split does."""
    images, pairs[..., 1] = np.unique(pairs[..., 1], return_inverse=True)
    return pack(texts, [split.store[split.images[image]] for image in images], pairs, pad, groups)


def for_scoring(rows: Sequence[ScoringSample], pad: int) -> PairBatch:
    pairs = np.array([(number, image) for number, row in enumerate(rows) for image in row.images])
    return _pack_split(rows[0].split, [row.text for row in rows], pairs, pad, 1)


def for_training(samples: Sequence[Positive], in_batch: bool, pad: int) -> PairBatch:
    """A batch whose `places` is [samples, 2, 1 + negatives]: the positive, then images or captions."""
    split = samples[0].split
    if in_batch:
        captions = [sample.caption for sample in samples]
        images = list(dict.fromkeys(split.owners[captions]))
        samples = [sample._replace(other_images=images, other_captions=captions) for sample in samples]
    count = max(len(samples[0].other_images), len(samples[0].other_captions))
    pairs = np.empty((len(samples), 2, 1 + count, 2), np.int64)
    for rows, sample in zip(pairs, samples, strict=True):
        rows[:] = sample.caption, split.owners[sample.caption]
        rows[0, 1 : 1 + len(sample.other_images), 1] = sample.other_images
        rows[1, 1 : 1 + len(sample.other_captions), 0] = sample.other_captions
    counted = split.owners[pairs[:, :, 1:, 0]] != pairs[:, :, 1:, 1]
    used, pairs[..., 0] = np.unique(pairs[..., 0], return_inverse=True)
    batch = _pack_split(split, [split.captions[number].text for number in used], pairs, pad, GROUPS)
    return batch._replace(counted=torch.from_numpy(counted))
