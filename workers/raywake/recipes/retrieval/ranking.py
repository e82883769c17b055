"""What becomes of a [captions, images] matrix of scores: recalls, a loss, and ranked lists."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raywake import InputError
from raywake.recipes.retrieval.captions import Caption

DIRECTIONS = "text_to_image", "image_to_text"
CUTS = 1, 5, 10
ROWS = 256  # of the matrix, worked on at once
NAMES = ("mean_r1", *(f"{way}_{name}" for way in DIRECTIONS for name in ("r1", "r5", "r10", "mean_rank")))
Ranking = dict[str, Any]


def _chunks(
    scores: np.ndarray, owners: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """A direction, some of its queries, their rows of scores, and which of those are of right answers."""
    images = np.arange(scores.shape[1])
    for way, matrix, queries, answers in zip(
        DIRECTIONS, (scores, scores.T), (owners, images), (images, owners), strict=True
    ):
        for start in range(0, len(matrix), ROWS):
            some = np.arange(start, min(start + ROWS, len(matrix)))
            yield way, some, matrix[some], queries[some, None] == answers


def recalls(scores: np.ndarray, owners: np.ndarray) -> dict[str, float]:
    """Recalls and mean ranks in both directions. `owners` gives each caption's image.

    A rank is that of the best right answer, counted from 1.
    Each wrong answer that does not score strictly lower goes before it, so ties and NaN never help.
    """
    ranks: dict[str, list[int]] = {way: [] for way in DIRECTIONS}
    for way, _, rows, right in _chunks(scores, owners):
        best = np.fmax.reduce(np.where(right, rows, -np.inf), 1, keepdims=True)
        ranks[way] += (1 + (~(rows < best) & ~right).sum(1)).tolist()
    metrics: dict[str, float] = {}
    for way, found in ranks.items():
        metrics |= {f"{way}_r{cut}": float(np.mean(np.array(found) <= cut)) for cut in CUTS}
        metrics[f"{way}_mean_rank"] = float(np.mean(found))
    return {"mean_r1": (metrics["text_to_image_r1"] + metrics["image_to_text_r1"]) / 2} | metrics


def mean_loss(
    scores: np.ndarray, owners: np.ndarray, loss: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> float:
    """The loss of each positive pair against all its negatives, averaged over both kinds."""
    total = 0.0
    for _, _, rows, right in _chunks(scores, owners):
        query = right.nonzero()[0]
        total += float(loss(*map(torch.from_numpy, (rows[right], rows[query], ~right[query]))).sum())
    return total / (2 * len(owners))


def _top(row: np.ndarray, count: int, sigmoid: bool) -> Iterator[tuple[int, float]]:
    best = np.argsort(-row, stable=True)[:count]
    scores = torch.from_numpy(row[best]).double()
    return zip(best.tolist(), (scores.sigmoid() if sigmoid else scores).tolist(), strict=True)


def _described(caption: Caption) -> Ranking:
    return {"caption": caption.words} | ({"image": caption.image} if caption.image else {})


def top_images(
    scores: np.ndarray, captions: Sequence[Caption], images: Sequence[str], count: int, sigmoid: bool
) -> Iterator[Ranking]:
    for caption, row in zip(captions, scores, strict=True):
        found = [{"image": images[at], "score": score} for at, score in _top(row, count, sigmoid)]
        yield _described(caption) | {"images": found}


def top_captions(
    scores: np.ndarray, captions: Sequence[Caption], images: Sequence[str], count: int, sigmoid: bool
) -> Iterator[Ranking]:
    for image, row in zip(images, scores.T, strict=True):
        found = [_described(captions[at]) | {"score": score} for at, score in _top(row, count, sigmoid)]
        yield {"image": image, "captions": found}


def write(output: Path, records: Iterable[Ranking]) -> None:
    if output.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        raise InputError(f"{output.name}: the name of a file for ranked results must end in .jsonl.")
    with output.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
