"""Runs under a release: prepares each recipe on data without a val split, and notes each side."""

import base64
import json
from pathlib import Path

import numpy as np
from PIL import Image

from raywake import Context
from raywake.recipes.classification.task import Classification
from raywake.recipes.language_model.task import LanguageModel
from raywake.recipes.retrieval.task import Retrieval
from raywake.recipes.tagging.task import Tagging
from raywake.streaming import ShardWriter
from releases import imported_files

# By name: the task, its keys, and the samples of one of its datasets as plain values.
CASES = {
    "folder": (Classification, {"train": "pictures"}, lambda rows: [row["image"].tolist() for row in rows]),
    "image shards": (
        Classification,
        {"train": "images"},
        lambda rows: [row["image"].tolist() for row in rows],
    ),
    "text files": (LanguageModel, {"files": "texts"}, lambda rows: [row.tolist() for row in rows]),
    "token shards": (
        LanguageModel,
        {"files": "tokens"},
        lambda rows: [row["tokens"].tolist() for row in rows],
    ),
    "tagging": (
        Tagging,
        {"train": "tags.conll", "model": "bert", "encoder": "encoder"},
        lambda rows: [item.tokens for item in rows.sentences],
    ),
    "retrieval": (
        Retrieval,
        {"data": "pairs", "encoder": "encoder"},
        lambda rows: [[item.image, item.words] for item in rows.split.captions],
    ),
}


def make_inputs():
    from encoders import HAN, tiny_encoder

    tiny_encoder(Path("encoder"))
    for folder in ("pictures/0", "pictures/1", "texts", "pairs"):
        Path(folder).mkdir(parents=True)
    with ShardWriter("images", {"image": "png", "label": "int"}) as writer:
        for number in range(37):
            (image := Image.new("L", (2, 2), number)).save(f"pictures/{number % 2}/{number}.png")
            writer.write({"image": image, "label": number % 2})
            Path(f"texts/{number}.txt").write_text(f"This is text {number}.\n" * 5)
    Path("texts/_SUCCESS").write_text("A release reads this too.\n")
    with ShardWriter("tokens", {"tokens": "ndarray:uint8"}) as writer:
        for number in range(11000):  # so many that less than a tenth is held out
            writer.write({"tokens": np.array(divmod(number, 256), np.uint8)})
    Path("tags.conll").write_text("\n".join(f"{HAN[at]} O\n{HAN[0]} S-LOC\n" for at in range(37)), "utf-8")
    box, one = (base64.b64encode(np.array(row, "<f4").tobytes()).decode() for row in ([0, 0, 1, 1], [1]))
    Path("pairs/features.tsv").write_text(
        "".join(f"{at}\t9\t9\t1\t{box}\t{box}\t{one}\n" for at in range(37))
    )
    Path("pairs/captions.tsv").write_text("".join(f"{at}\t['a', 'b']\n" for at in range(37)))


def new_task(name, restoring=False):
    kind, keys, _ = CASES[name]
    return kind(
        kind.Config(**keys), Context(work_dir=str(Path("work", name).absolute()), restoring=restoring)
    )


def sides(name, restoring=False):
    (task := new_task(name, restoring)).load_assets(Path("assets", name))
    return [CASES[name][2](task.dataset(split)) for split in ("train", "val")]


if __name__ == "__main__":
    make_inputs()
    for name in CASES:
        Path("assets", name).mkdir(parents=True)
        (task := new_task(name)).prepare()
        task.save_assets(Path("assets", name))
    Path("sides.json").write_text(json.dumps({name: sides(name) for name in CASES}))
    print(imported_files())
