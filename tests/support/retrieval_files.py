"""Small files for the retrieval recipe."""

import base64
import gzip

import numpy as np

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "black": (0, 0, 0)}
WORDS = [*COLOURS, "picture", "of", "in"]


def encoded(values):
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def line(name, features, boxes=None, count=None):
    boxes = [(0, 0, 10, 10)] * len(features) if boxes is None else boxes
    cells = (
        name,
        100,
        50,
        count or len(features),
        encoded(boxes),
        encoded(features),
        encoded([1] * len(features)),
    )
    return "\t".join(map(str, cells)) + "\n"


def write_split(folder, split, images, captions=2):
    """Image n has 1 to 3 regions, and is of colour n % 4."""
    chance = np.random.default_rng(images)
    lines = [
        line(f"{split}{n}", np.eye(6)[n % 4] + chance.normal(0, 0.05, (1 + n % 3, 6))) for n in range(images)
    ]
    (folder / f"{split}.features.tsv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    texts = [f"{split}{n}\t{'picture ' * k}{WORDS[n % 4]}\n" for k in range(captions) for n in range(images)]
    (folder / f"{split}.captions.tsv").write_text("".join(texts))
