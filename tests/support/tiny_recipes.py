"""Each recipe at a tiny size."""

import numpy as np
import transformers
from PIL import Image

from encoders import tiny_encoder
from harness import REPOSITORY
from retrieval_files import WORDS, write_split
from tagging_files import make_files

RECIPES = ["transformer", "gpt2", "convnet", "lebert", "bert_word_lstm", "retrieval"]


def recipe(name, folder, dropout):
    """The task's name and its keys, with the files that it needs."""
    text = {"files": REPOSITORY / "LICENSE", "context": 16}
    if name == "transformer":
        task, keys = "language_model", text | {"dropout": dropout}
    elif name == "gpt2":
        drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        sizes = {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
        transformers.GPT2Config(**sizes, **drops).save_pretrained(folder / "gpt2")
        task, keys = "language_model", text | {"model": folder / "gpt2", "pretrained": False}
    elif name == "convnet":
        for number in range(40):
            (place := folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(number).integers(0, 200, (12, 12, 3)) + 50 * (number % 2)
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
        task, keys = "classification", {"train": folder / "images", "dropout": dropout, "flip": dropout > 0}
    elif name == "retrieval":
        for split, images in {"train": 12, "dev": 4}.items():
            write_split(folder, split, images)
        encoder = tiny_encoder(folder / "encoder", words=WORDS, dropout=dropout)
        negatives = {"negative_images": 3, "negative_captions": 2}
        drops = {"dropout": dropout, "feature_dropout": dropout}
        task, keys = "retrieval", {"data": folder, "encoder": encoder} | negatives | drops
    else:
        task, keys = "tagging", make_files(folder) | {"model": name, "dropout": dropout}
        tiny_encoder(folder / "encoder", dropout=dropout)
    return task, *(f"task.{key}={value}" for key, value in keys.items())
