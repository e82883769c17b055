"""Small files for the tagging recipe."""

import random

from encoders import HAN, tiny_encoder

NAMES = {HAN[0:2]: "PER", HAN[2:5]: "LOC", HAN[5]: "PER", HAN[6:8]: "ORG"}
OTHERS = HAN[10:30]


def sentence(chance, parts):
    pairs = []
    for _ in range(parts):
        pairs += [(token, "O") for token in chance.choices(OTHERS, k=chance.randint(1, 3))]
        name = chance.choice(list(NAMES))
        prefixes = "S" if len(name) == 1 else "B" + "I" * (len(name) - 2) + "E"
        pairs += [(token, f"{prefix}-{NAMES[name]}") for token, prefix in zip(name, prefixes, strict=True)]
    return pairs


def write_conll(path, sentences):
    path.write_text(
        "\n".join("".join(f"{token} {tag}\n" for token, tag in item) for item in sentences), "utf-8"
    )


def make_files(folder):
    """20 sentences to train on. The last of val is several windows long."""
    chance = random.Random(0)
    write_conll(folder / "train.conll", [sentence(chance, chance.randint(1, 4)) for _ in range(20)])
    write_conll(folder / "val.conll", [sentence(chance, parts) for parts in (1, 2, 3, 1, 2, 3, 30)])
    lines = (f"{word} {chance.random()} {chance.random()} -1\n" for word in [*NAMES, HAN[2:4], HAN[40:42]])
    (folder / "vectors.txt").write_text("".join(lines), "utf-8")
    names = {"train": "train.conll", "val": "val.conll", "vectors": "vectors.txt"}
    files = {key: str(folder / name) for key, name in names.items()}
    return files | {"encoder": str(tiny_encoder(folder / "encoder")), "max_length": 24}
