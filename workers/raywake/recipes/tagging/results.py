"""What becomes of predicted tags: scores, and files."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from raywake import InputError
from raywake.recipes.tagging.corpus import SUFFIXES
from raywake.recipes.tagging.sentences import Sentence
from raywake.recipes.tagging.tags import TagSet

Tagged = Iterable[tuple[Sentence, Sequence[str]]]


def scores(tags: TagSet, tagged: Tagged) -> dict[str, float]:
    """Token accuracy, and entity precision, recall and F1 over all types and for each. 0 / 0 counts as 0."""
    right = tokens = 0
    gold, found, hits = Counter[str](), Counter[str](), Counter[str]()
    for sentence, predicted in tagged:
        assert sentence.tags is not None
        right += sum(a == b for a, b in zip(sentence.tags, predicted, strict=True))
        tokens += len(predicted)
        wanted, given = set(tags.spans(sentence.tags)), set(tags.spans(predicted))
        for counter, spans in (gold, wanted), (found, given), (hits, wanted & given):
            counter.update(span.type for span in spans)
    metrics = _ratios(hits.total(), found.total(), gold.total()) | {"accuracy": right / tokens}
    if len(tags.types) > 1:
        for kind in tags.types:
            ratios = _ratios(hits[kind], found[kind], gold[kind])
            metrics |= {f"{name}/{kind}": value for name, value in ratios.items()}
    return metrics


def _ratios(hits: int, found: int, gold: int) -> dict[str, float]:
    return {
        "f1": 2 * hits / max(found + gold, 1),
        "precision": hits / max(found, 1),
        "recall": hits / max(gold, 1),
    }


def write(output: Path, tags: TagSet, tagged: Tagged, joiner: str) -> None:
    """Write tags in the format that the suffix names. `joiner` goes between the tokens of a span."""
    if (form := SUFFIXES.get(output.suffix.lower())) is None:
        raise InputError(f"{output.name}: the name of a file for tags must end in .conll or .jsonl.")
    with output.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for sentence, predicted in tagged:
            if form == "jsonl":
                print(json.dumps(_record(tags, sentence, predicted, joiner), ensure_ascii=False), file=file)
                continue
            tokens = [re.sub(r"\s", "_", token) or "_" for token in sentence.tokens]  # or columns would shift
            columns = [tokens, sentence.tags, predicted] if sentence.tags else [tokens, predicted]
            for row in zip(*columns, strict=True):
                print(*row, file=file)
            print(file=file)


def _record(tags: TagSet, sentence: Sentence, predicted: Sequence[str], joiner: str) -> dict[str, Any]:
    spans = []
    for span in tags.spans(predicted):
        fields = span._asdict() | {"text": joiner.join(sentence.tokens[span.start : span.end])}
        if sentence.raw is not None:
            start, end = sentence.offsets[span.start][0], sentence.offsets[span.end - 1][1]
            fields |= {"text": sentence.raw[start:end], "raw_start": start, "raw_end": end}
        spans.append(fields)
    given = {key: value for key, value in {"gold": sentence.tags, "raw": sentence.raw}.items() if value}
    return sentence.extra | {"text": sentence.tokens, "label": predicted, "spans": spans} | given
