"""Whatever is done to a file, its reader gives a result or an error of ours, within a cap on memory."""

import json
import random
import re
import resource
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from harness import PROCESSES, REPOSITORY, train
from raywake import InputError
from raywake.checkpoint import save_load
from raywake.recipes.retrieval import captions
from raywake.recipes.retrieval.regions import read_regions
from raywake.recipes.tagging.corpus import CorpusReader
from raywake.recipes.tagging.lexicon import LexiconFiles
from raywake.recipes.tagging.tags import TagSet
from raywake.streaming import ShardWriter, StreamingDataset
from raywake_service import Run
from raywake_service.config.compose import load_config
from raywake_service.pages.report import write_report
from shards import FIXTURES, picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
ROUNDS, CAP_BYTES = 300, 2**30
ODD_VALUES = (
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    1e308,
    0.5,
    float("nan"),
    "",
    "../x",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    {"a": 1},
)
ODD_BYTES = (
    b"\0",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\n",
    b"\t",
    b" ",
    b";",
    b'"',
    b"[" * 3000,
    b"9" * 5000,
    b"-",
    b"${",
)


def changed_json(value, chance):
    places, waiting = [], [root := [value]]
    while waiting:
        inner = waiting.pop()
        for key in inner if isinstance(inner, dict) else range(len(inner)):
            places.append((inner, key))
            waiting += [inner[key]] if isinstance(inner[key], dict | list) else []
    inner, key = chance.choice(places)
    inner[key] = chance.choice(ODD_VALUES)
    if inner is not root and chance.random() < 0.2:
        del inner[key]
    return json.dumps(root[0]).encode()


def changed(data, suffix, chance):
    if suffix in (".json", ".jsonl") and chance.random() < 0.7:
        lines = data.splitlines() if suffix == ".jsonl" else [data]
        at = chance.randrange(len(lines))
        return b"\n".join([*lines[:at], changed_json(json.loads(lines[at]), chance), *lines[at + 1 :]])
    at, odd = int(len(data) * chance.random() ** chance.choice([1, 4])), chance.choice(ODD_BYTES)
    head, rest = data[:at], data[at:]
    flipped = bytes([rest[0] ^ 1 << chance.randrange(8)]) + rest[1:]
    number = re.sub(rb"\d+", b"9" * chance.choice([9, 30]), rest, count=1)
    return head + chance.choice(
        [b"", flipped, number, odd + rest, odd + rest[len(odd) :], rest[chance.randint(1, 9) :]]
    )


def fuzz(read, source, path):
    """The count of refusals, and one traceback for each place that let another error out."""
    read(source)
    held = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (held + CAP_BYTES,) * 2)
    sound, chance, refused, leaks = path.read_bytes(), random.Random(0), 0, {}
    for _ in range(ROUNDS):
        path.write_bytes(changed(sound, path.suffix, chance))
        try:
            read(source)
        except InputError:
            refused += 1
        except Exception as error:
            leaks[str(traceback.extract_tb(error.__traceback__)[-1])] = traceback.format_exc(-4, chain=False)
    return refused, "\n".join(leaks.values())


def check(read, source, path=None):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        refused, leaks = pool.submit(fuzz, read, source, path or source).result()
    assert not leaks, leaks
    assert refused > ROUNDS // 20


def read_shards(folder):
    dataset = StreamingDataset(folder)
    return [dataset[number] for number in range(min(len(dataset), 20))]


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd", "gz"])
@pytest.mark.parametrize("name", ["index.json", "shard.*"])
def test_shards(tmp_path, compression, name):
    columns = {
        "n": "int",
        "text": "str",
        "any": "json",
        "array": "ndarray",
        "ids": "ndarray:int16",
        "image": "png",
    }
    with ShardWriter(tmp_path, columns, compression=compression, hashes=[]) as writer:
        for number in range(3):
            arrays = {"array": np.ones((2, number + 1)), "ids": np.arange(3)}
            writer.write({"n": number, "text": "é", "any": {"a": [1]}, "image": picture("red"), **arrays})
    check(read_shards, tmp_path, next(tmp_path.glob(name)))


@pytest.mark.parametrize("name", ["index.mds", "000000.mds"])
def test_shards_of_version_1(tmp_path, need, name):
    need(FIXTURES.exists(), f"needs the original writer's files in {FIXTURES}")
    shutil.copytree(min(FIXTURES.rglob("index.mds")).parent, tmp_path / "v1", copy_function=shutil.copyfile)
    check(read_shards, tmp_path / "v1", tmp_path / "v1" / name)


def read_run(folder):
    (run := Run(folder)).to_dict()
    write_report([run.path], f"{folder}/report.html")
    save_load.load_weights(run.checkpoint("last"), "ema")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "checkpoints/*/manifest.json", "metrics/*"])
def test_runs(tmp_path, name):
    train(tmp_path, "Regression", "train.max_steps=3", "task.test=3", "checkpoint.final=null")
    path = next(tmp_path.glob(name))
    if path.name == "manifest.json":  # without its own hash, which would catch every change
        path.write_text(
            json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in ("name", "sha256")})
        )
    check(read_run, tmp_path, path)


def read_tagged(path):
    sentences = CorpusReader().tagged(str(path))
    TagSet.of(str(path), sentences, None).check(str(path), sentences)
    CorpusReader().to_tag(str(path), "auto", "words", ["O"])


def read_vectors(path):
    LexiconFiles(None, str(path), None, True, "").build([list("abcd")])


def read_features(path):
    list(read_regions(str(path), 100))


def read_captions(path):
    def tokenizer(texts, **options):
        return {"input_ids": [list(text.encode()) for text in texts]}

    tokenizer.decode = lambda ids, **options: ""
    captions.CaptionReader(
        SimpleNamespace(vocab_size=99, type_vocab_size=2, max_position_embeddings=9), tokenizer, 8
    ).read(str(path))


BOX = "AAAAAAAAAAAAACBBAAAgQQ=="
TEXTS = {
    "job.yaml": (load_config, (REPOSITORY / "configs/lebert-weibo.yaml").read_text()),
    "tags.conll": (read_tagged, "Ann B-PER\nLee E-PER\nsat O\n\nRome S-LOC\n"),
    "tags.jsonl": (read_tagged, '{"text": ["a", "b"], "label": ["B-X", "I-X"]}\n' * 2),
    "vectors.txt": (read_vectors, "3 2\nab 0.5 1\nbc -1 2e-3\nzz 0 0\n"),
    "features.tsv": (read_features, "".join(f"{name}\t20\t10\t1\t{BOX}\t{BOX}\tAACAPw==\n" for name in "ab")),
    "captions.tsv": (read_captions, "a\ta cat\nb\ta dog\n"),
    "captions.jsonl": (read_captions, '{"image": "a", "text": ["a cat", "cat"]}\n' * 2),
    "captions.ids": (read_captions, "1 2 3;0 0 0;0 1 2;a;0\n" * 2),
}


@pytest.mark.parametrize("name", TEXTS)
def test_users_files(tmp_path, name):
    read, text = TEXTS[name]
    (tmp_path / name).write_text(text)
    check(read, tmp_path / name)
