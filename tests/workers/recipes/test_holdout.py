"""Which samples new runs hold out, against hashes that are worked out here."""

import io
import pickle
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from encoders import HAN, tiny_encoder
from image_files import saved
from raywake import Context, InputError
from raywake.recipes.classification import locations
from raywake.recipes.classification.task import Classification
from raywake.recipes.common import holdout
from raywake.recipes.language_model import task as language_model
from raywake.recipes.language_model.corpus import Corpus
from raywake.recipes.language_model.passages import passages
from raywake.recipes.retrieval.task import Retrieval
from raywake.recipes.tagging.task import Tagging
from raywake.streaming import ShardWriter, StreamingDataset
from raywake.streaming.dataset import reader_of
from retrieval_files import WORDS, write_split
from tagging_files import write_conll


def rank(identity):
    return xxhash.xxh3_64_intdigest(identity.encode()) / 2**64


def splitmix(seed, count):
    for _ in range(count):
        value = seed = (seed + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        yield value ^ value >> 31


def row_ranks(file, rows):
    return [value / 2**64 for value in splitmix(xxhash.xxh3_64_intdigest(file.encode()), rows)]


def started(kind, folder, **keys):
    """The task as a worker has it."""
    folder.mkdir()
    config, context = kind.Config(**keys), Context(work_dir=str(folder / "work"))
    (task := kind(config, context)).prepare()
    task.save_assets(folder)
    (task := kind(config, context)).load_assets(folder)
    return task


def test_the_hashes_are_pinned():
    assert next(splitmix(0, 1)) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert holdout.hash_of("") == 0x2D06800538D394C2  # XXH3's
    assert (holdout.row_hashes("a.parquet", 50) / 2**64).tolist() == row_ranks("a.parquet", 50)


@pytest.mark.parametrize(
    ("fraction", "bounds", "count"),
    [(1e-9, (1,), 1), (1e-9, (2,), 2), (1 - 1e-9, (2,), 18), (0.9, (1, 5), 5)],
)
def test_the_lowest_hashes_fill_each_side(fraction, bounds, count):
    names = [f"name {number}" for number in range(20)]
    lowest = sorted(names, key=rank)[:count]
    assert holdout.are_held_out(names * 2, fraction, "x", *bounds) == [name in lowest for name in names] * 2


def test_copies_of_one_sample_cannot_be_split():
    with pytest.raises(InputError, match=r"^a\.conll has too few different samples .* set task\.val,"):
        holdout.are_held_out(["same"] * 9, 0.1, "a.conll")


def numbered(number):
    return saved(np.full((2, 2), number, np.uint8), "PNG")


def sides(task, rows=list):
    return [[int(row["image"][0, 0, 0]) for row in rows(task.dataset(split))] for split in ("train", "val")]


def expected(ranks, fraction=0.2):
    return [[number for number in ranks if (ranks[number] < fraction) == held] for held in (False, True)]


@pytest.mark.parametrize("numbers", [range(100), range(200, 30, -3)], ids=["some", "others"])
@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_an_image_goes_by_its_path_or_key(tmp_path, kind, numbers):
    names = {number: f"{number % 2}/{number:03}" for number in numbers}
    (data := tmp_path / "data").mkdir()
    if kind == "folder":
        names = {number: f"{names[number]}.png" for number in sorted(names, key=names.get)}
        for number, name in names.items():
            (data / name).parent.mkdir(exist_ok=True)
            (data / name).write_bytes(numbered(number))
    else:
        with tarfile.open(data / f"{len(numbers)}.tar", "w") as tar:
            for number, name in names.items():
                for ending, value in {"png": numbered(number), "cls": b"%d" % (number % 2)}.items():
                    (member := tarfile.TarInfo(f"{name}.{ending}")).size = len(value)
                    tar.addfile(member, io.BytesIO(value))
    task = started(Classification, tmp_path / "assets", train=str(data), val_fraction=0.2)
    assert sides(task) == expected({number: rank(name) for number, name in names.items()})


@pytest.mark.parametrize("in_place", [True, pytest.param(False, marks=pytest.mark.ray)])
def test_a_row_of_parquet_goes_by_its_files_name_and_its_number(request, monkeypatch, tmp_path, in_place):
    if not in_place:
        request.getfixturevalue("cluster")
        monkeypatch.setattr(locations, "MOST_BYTES", 0)
    (data := tmp_path / "data").mkdir()
    ranks = {}
    for name, numbers in {"a.parquet": range(60), "b.parquet": range(60, 100)}.items():
        table = pa.table({"image": [*map(numbered, numbers)], "label": [number % 2 for number in numbers]})
        pq.write_table(table, data / name, row_group_size=7)
        ranks |= dict(zip(numbers, row_ranks(name, len(numbers)), strict=True))
    task = started(Classification, tmp_path / "assets", train=str(data), val_fraction=0.2)
    found = sides(task) if in_place else [*map(sorted, sides(task, lambda rows: rows.take_all()))]
    assert found == expected(ranks)


def write_numbers(folder, numbers, **options):
    with ShardWriter(folder, {"tokens": "ndarray:uint8"}, **options) as writer:
        for number in numbers:
            writer.write({"tokens": np.array([number, 0], np.uint8)})
    return str(folder)


def test_token_shards_hold_out_so_many_unless_the_fraction_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(language_model, "MOST_HELD_OUT", 4)
    files = [write_numbers(tmp_path / "s", range(200))]
    ranks = dict(enumerate(row_ranks("shard.00000.mds", 200)))
    for name, keys, fraction in ("a", {"val_fraction": 0.1}, 0.1), ("b", {}, sorted(ranks.values())[4]):
        task = started(language_model.LanguageModel, tmp_path / name, files=files, **keys)
        found = [[row["tokens"][0] for row in task.dataset(split)] for split in ("train", "val")]
        assert found == expected(ranks, fraction)


@pytest.mark.parametrize("indices", [[], [0], [29], [7, 3, 4, 4, 28, 29], range(30)])
def test_a_dataset_sets_any_samples_apart(tmp_path, indices):
    whole = StreamingDataset(write_numbers(tmp_path, range(30), size_limit=300))
    assert len(files := list(whole.files())) > 1
    assert sum(file.samples for file in files) == 30
    parts = pickle.loads(pickle.dumps(whole.set_apart(indices)))
    for part, wanted in zip(parts, ({*range(30)} - {*indices}, {*indices}), strict=True):
        assert [row["tokens"][0] for row in part] == sorted(wanted)
        if wanted:
            batch = reader_of(part).read_columns(np.arange(len(part)))
            assert [tokens[0] for tokens in batch["tokens"]] == sorted(wanted)
    assert (
        reader_of(whole.set_apart([1])[0]).fingerprint() != reader_of(whole.set_apart([2])[0]).fingerprint()
    )
    for dataset, wrong in (whole, [30]), (whole, [-1]), (whole, [0.5]), (whole, [True]), (parts[0], []):
        with pytest.raises(InputError, match="A dataset splits once"):
            dataset.set_apart(wrong)


def test_a_sentence_goes_by_its_tokens(tmp_path):
    sentences = [(HAN[at % 40], HAN[at % 7]) for at in range(80)] * 2
    write_conll(tmp_path / "a.conll", [[(a, "O"), (b, f"S-{at % 3}")] for at, (a, b) in enumerate(sentences)])
    keys = {"train": str(tmp_path / "a.conll"), "encoder": str(tiny_encoder(tmp_path / "encoder"))}
    task = started(Tagging, tmp_path / "assets", **keys, model="bert", val_fraction=0.2)
    for split in ("train", "val"):
        wanted = [item for item in sentences if (rank(" ".join(item)) < 0.2) == (split == "val")]
        assert [tuple(item.tokens) for item in task.dataset(split).sentences] == wanted


def test_a_retrieval_image_goes_by_its_name(tmp_path):
    write_split(tmp_path, "train", 40)
    encoder = str(tiny_encoder(tmp_path / "encoder", words=WORDS))
    task = started(Retrieval, tmp_path / "assets", data=str(tmp_path), encoder=encoder, val_fraction=0.2)
    found = [task.dataset(split).split.images for split in ("train", "val")]
    assert found == expected({f"train{number}": rank(f"train{number}") for number in range(40)})


def lines(count, seed=0):
    chance = random.Random(seed)
    return [f"{seed} {number} {'é' * chance.randrange(40)}\n".encode() for number in range(count)]


@pytest.mark.parametrize(
    "text", [b"".join(lines(2000)), "没".encode() * 30000, b"\n" * 200000], ids=["lines", "one", "empty"]
)
def test_passages_are_whole_characters_wherever_chunks_end(text):
    found = list(passages([text]))
    assert "".join(passage.decode() for passage in found) == text.decode()
    assert len(found) > 3
    assert all(1024 <= len(passage) < 70000 for passage in found[:-1])
    for size in (1001, 4097):
        assert list(passages(text[at : at + size] for at in range(0, len(text), size))) == found


def test_passages_are_pinned():
    assert [len(passage) for passage in passages(lines(400))] == [3756, 1451, 2755, 3508, 3915, 1300, 1117]


def held_lines(folder, fraction=0.2):
    train, val = (b"".join(Corpus([str(folder)], None, fraction, held).stream()) for held in (False, True))
    whole = b"".join(file.read_bytes() for file in folder.iterdir())
    assert sorted((train + val).splitlines()) == sorted(whole.splitlines())
    return set(val.splitlines(keepends=True))


def test_text_keeps_its_side_when_other_text_comes_or_goes(tmp_path):
    text = lines(20000)
    (tmp_path / "m.txt").write_bytes(b"".join(text))
    held = held_lines(tmp_path)
    chosen = [passage for passage in passages(text) if rank(passage.decode()) < 0.2]
    assert held == set(b"".join(chosen).splitlines(keepends=True))
    assert 0.1 < len(held) / len(text) < 0.3
    (tmp_path / "m.txt").unlink()
    (tmp_path / "a.txt").write_bytes(b"".join(lines(3000, seed=1)))
    (tmp_path / "z.txt").write_bytes(b"".join([*text[:9000], *text[11000:]]))
    far = {*text[:8500], *text[11500:]}
    assert held_lines(tmp_path) & far == held & far


def test_of_few_passages_the_lowest_is_held_out(tmp_path):
    for number, line in enumerate(text := lines(10)):
        (tmp_path / f"{number}.txt").write_bytes(line)
    assert held_lines(tmp_path, 1e-6) == {min(text, key=lambda line: rank(line.decode()))}
