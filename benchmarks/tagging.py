"""The CRF against pytorch-crf, and the memory that a lexicon of two million words takes.

python benchmarks/tagging.py    # it writes 1.7 GB to a temporary folder
"""

import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torchcrf

from raywake.recipes.tagging.crf import CRF
from raywake.recipes.tagging.lexicon import LexiconFiles

BATCH, LENGTH, TAGS, ROUNDS = 32, 128, 28, 30
WORDS, WIDTH, SENTENCES = 2_000_000, 200, 20_000


def compare(what: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for function, taken in zip((ours, theirs), times, strict=True):
            began = time.perf_counter()
            function()
            taken.append(time.perf_counter() - began)
    mine, peers = map(statistics.median, times)
    print(f"{what}: {mine * 1e3:.1f} ms, pytorch-crf {peers * 1e3:.1f} ms: {peers / mine:.1f}x")


def crf() -> None:
    warnings.simplefilter("ignore")
    emissions = torch.randn(BATCH, LENGTH, TAGS, requires_grad=True)
    tags, lengths = torch.randint(TAGS, (BATCH, LENGTH)), torch.full((BATCH,), LENGTH)
    ours, theirs = CRF(TAGS), torchcrf.CRF(TAGS, batch_first=True)
    compare(
        "loss + backward",
        lambda: ours(emissions, lengths, tags).sum().backward(),
        lambda: (-theirs(emissions, tags)).backward(),
    )
    with torch.no_grad():
        compare(
            "decoding", lambda: ours.decode(emissions, lengths).tolist(), lambda: theirs.decode(emissions)
        )


def lexicon(path: str, corpus: list[list[str]]) -> None:
    began = time.perf_counter()
    found = LexiconFiles(None, path, None, False, "").build(corpus)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    seconds = time.perf_counter() - began
    print(
        f"{len(found.words):,} of {WORDS:,} words matched in {seconds:.0f} s; peak {peak:.0f} MB with torch"
    )


def main() -> None:
    crf()
    chance, letters = random.Random(0), [chr(0x4E00 + number) for number in range(4000)]
    words = ["".join(chance.choices(letters, k=chance.randint(2, 6))) for _ in range(WORDS)]
    corpus = [list("".join(chance.choices(words[:100_000], k=12))) for _ in range(SENTENCES)]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(f"{word}{' 0.5' * WIDTH}\n" for word in words)
        file.flush()
        process = multiprocessing.get_context("spawn").Process(target=lexicon, args=(file.name, corpus))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
