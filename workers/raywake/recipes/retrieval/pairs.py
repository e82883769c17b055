"""A split as datasets of image-caption pairs: positives with their negatives, and all pairs for scoring."""

import posixpath
import random
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raywake import InputError
from raywake.files import IMAGE_SUFFIXES
from raywake.recipes.retrieval.captions import Caption, TokenIds
from raywake.recipes.retrieval.store import RegionStore

BLOCK = 16  # images that a caption meets in one sample of an evaluation


def match_images(captions: Sequence[Caption], known: Container[str], features: str) -> list[Caption]:
    """The captions, with the ids that the features have. Those of `7.jpg#0` may be under `7.jpg` or `7`."""
    matched = []
    for caption in captions:
        image = str(caption.image)
        stem, suffix = posixpath.splitext(image)
        names = [image + caption.number, image, *([stem] if suffix.lower() in IMAGE_SUFFIXES else [])]
        if (name := next((name for name in names if name in known), None)) is None:
            found = f"the image {image!r:.80} is not in {features}"
            raise InputError(f"{caption.where}: {found}. Correct its id, or add its features.")
        matched.append(caption._replace(image=name))
    return matched


class Texts:
    """Distinct texts, the shortest first. Equal captions are scored once, so they tie exactly."""

    def __init__(self, captions: Sequence[Caption]) -> None:
        self.distinct = sorted(dict.fromkeys(item.text for item in captions), key=lambda text: len(text[0]))
        numbers = {text: number for number, text in enumerate(self.distinct)}
        self.of_captions = np.array([numbers[item.text] for item in captions])


class Split:
    """Captions, and the images that they name. An image's captions lie side by side."""

    def __init__(self, captions: Sequence[Caption], store: RegionStore) -> None:
        numbers = {name: at for at, name in enumerate(dict.fromkeys(str(item.image) for item in captions))}
        self.images = list(numbers)
        self.store = store
        self.captions = sorted(captions, key=lambda item: numbers[str(item.image)])
        self.owners = np.array([numbers[str(item.image)] for item in self.captions])

    @cached_property
    def texts(self) -> Texts:
        return Texts(self.captions)

    @cached_property
    def first_equals(self) -> np.ndarray:
        """For each image, the first one with the same regions."""
        firsts: dict[str, int] = {}
        originals = (self.store.repeats.get(name, name) for name in self.images)
        return np.array([firsts.setdefault(name, at) for at, name in enumerate(originals)], np.int64)


class Positive(NamedTuple):
    split: Split
    caption: int
    other_images: list[int]
    other_captions: list[int]


@dataclass
class Positives:
    """The training samples: each caption with its image, and negatives drawn for it.

    The loop seeds `random` for each sample, so its negatives are the same after a resume.
    """

    split: Split
    negative_images: int
    negative_captions: int

    def __len__(self) -> int:
        return len(self.split.captions)

    def __getitem__(self, index: int) -> Positive:
        split = self.split
        image = int(split.owners[index])
        own = range(*split.owners.searchsorted([image, image + 1]))
        images = _outside(range(image, image + 1), len(split.images), self.negative_images)
        return Positive(split, index, images, _outside(own, len(self), self.negative_captions))


def _outside(own: range, total: int, count: int) -> list[int]:
    """Numbers below `total` and not in `own`. They repeat only if there are too few."""
    others = range(total - len(own))
    drawn = random.sample(others, count) if count <= len(others) else random.choices(others, k=count)
    return [number + len(own) if number >= own.start else number for number in drawn]


class ScoringSample(NamedTuple):
    """One text, to be scored against a block of images."""

    split: Split
    text: TokenIds
    images: range


@dataclass
class AllPairs:
    """Each distinct text against a block of images, then against the next block.

    So a batch reads few images, and its texts are of like length.
    """

    split: Split

    def __len__(self) -> int:
        return len(self.split.texts.distinct) * -(-len(self.split.images) // BLOCK)

    def __getitem__(self, index: int) -> ScoringSample:
        block, text = divmod(index, len(self.split.texts.distinct))
        images = range(len(self.split.images))[block * BLOCK :][:BLOCK]
        return ScoringSample(self.split, self.split.texts.distinct[text], images)

    def matrix(self, scores: np.ndarray) -> np.ndarray:
        """[captions, images], from the scores of all samples in order. Those that are missing are NaN.

        Equal images get the same scores. Their own can differ in rounding, which would break a tie.
        """
        texts = self.split.texts
        images = len(self.split.images)
        matrix = np.full((len(texts.distinct), images), np.nan, np.float32)
        for start in range(0, images, BLOCK):
            block = matrix[:, start : start + BLOCK]
            given = scores[start * len(matrix) :][: block.size].reshape(-1, block.shape[1])
            block[: len(given)] = given
        return matrix[np.ix_(texts.of_captions, self.split.first_equals)]
