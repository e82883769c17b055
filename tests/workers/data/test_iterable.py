"""Torch's and Hugging Face's `IterableDataset` in a run."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import IterableDataset

from harness import assert_same_weights, train
from raywake import InputError
from raywake.data import Loader
from reference import assert_exact
from tasks import Counted, points

SETTINGS = "task.train=37", "train.batch_size=8", "data.shuffle_rows=16", "checkpoint.every=1"


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


class Sized(Stream):
    def __len__(self):
        return 37


class Streamed(Counted):
    """Notes the rows of each step in the folder `file`."""

    class Config(Counted.Config):
        kind: str = "augmented"

    def dataset(self, split):
        rows = super().dataset(split)
        if split != "train":
            return rows and Stream(lambda: rows)
        if self.config.kind == "huggingface":
            import datasets

            path = f"{self.config.file}/rows.parquet"
            return datasets.IterableDataset.from_parquet(path).shuffle(1, buffer_size=9).with_format("torch")

        def augmented():
            for row in random.sample(rows, len(rows)):
                yield row | {"x": row["x"] + torch.randn(4) / 10}

        own_order, generator = np.random.default_rng().permutation(37), np.random.default_rng(0)
        return {
            "augmented": Stream(augmented),
            "sized": Sized(augmented),
            "too short": Sized(lambda: rows[1:]),
            "too long": Sized(lambda: [*rows, rows[0]]),
            "endless": Stream(lambda: (rows[at % 37] | {"id": at} for at in itertools.count())),
            "unseeded": Stream(lambda: (rows[at] for at in np.random.default_rng().permutation(37))),
            "unseeded by rank": Stream(lambda: (rows[at] for at in own_order[self.context.rank :: 2])),
            "unseeded once": Stream(lambda: (rows[at] for at in own_order)),
            "own generator": Stream(lambda: (rows[at] for at in generator.permutation(37))),
            "own noise": Stream(lambda: (row | {"x": row["x"] + os.urandom(1)[0] / 2560} for row in rows)),
            "one buffer": Stream(lambda: (rows[0] | {"x": rows[0]["x"].copy_(row["x"])} for row in rows)),
            "by rank": Stream(lambda: rows[self.context.rank :: self.context.world_size]),
        }[self.config.kind]

    def loss(self, model, batch):
        if model.training:
            name = f"step-{self.context.step:02}-{self.context.rank}"
            Path(self.config.file, name).write_text(str(batch["id"].tolist()))
        return super().loss(model, batch)


def run(folder, kind, *settings, **options):
    """The run, and the rows that it has trained on, in order."""
    folder.mkdir(exist_ok=True)
    rows = [row | {"x": row["x"].tolist(), "y": row["y"].item()} for row in points("train", 37)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    own = f"task.file={folder}", f"task.kind={kind}"
    result = train(folder / "run", "test_iterable:Streamed", *SETTINGS, *own, *settings, **options)
    return result, [row for path in sorted(folder.glob("step-*")) for row in json.loads(path.read_text())]


@pytest.mark.parametrize("kind", ["augmented", "sized", "huggingface"])
def test_each_row_comes_once_an_epoch_and_a_resume_is_exact(tmp_path, kind, monkeypatch):
    if kind == "huggingface":  # it sleeps for seconds at the end of each shuffled pass over Parquet
        monkeypatch.setattr(pytest.importorskip("datasets").config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    length = "train.max_steps=null", "train.epochs=2"
    straight, rows = run(tmp_path / "straight", kind, *length)
    assert sorted(rows[:37]) == sorted(rows[37:]) == list(range(37))
    assert set(rows[:16]) != set(rows[37:53])  # the dataset's own shuffle is new in each epoch
    assert "Stream" not in straight.notes
    assert_exact(straight, straight.metrics[-1], "val", 11)
    for stop in (3, 7):
        run(tmp_path / "resumed", kind, *length, stop_at=stop)
    resumed, resumed_rows = run(tmp_path / "resumed", kind, *length)
    assert resumed_rows == rows
    assert_same_weights(resumed, straight)


@pytest.mark.slow
def test_a_resume_at_another_worker_count_has_the_same_batches(tmp_path):
    alone, rows = run(tmp_path / "alone", "augmented", "train.max_steps=9")
    run(tmp_path / "many", "augmented", "train.max_steps=9", workers=3, stop_at=3)
    many, many_rows = run(tmp_path / "many", "augmented", "train.max_steps=9", workers=2)
    assert many_rows == rows
    assert_same_weights(many, alone, rtol=1e-4, atol=1e-6)
    assert_exact(many, many.metrics[-1], "val", 11)


def test_an_endless_stream_never_starts_again_even_when_the_run_is_made_longer(tmp_path):
    run(tmp_path, "endless", "train.max_steps=4")
    _, rows = run(tmp_path, "endless", "train.max_steps=10")
    assert sorted(rows) == list(range(80))


def test_a_run_that_is_made_longer_than_its_stream_finds_the_end(tmp_path):
    run(tmp_path, "augmented", "train.max_steps=1")
    _, rows = run(tmp_path, "augmented", "train.max_steps=10")
    assert sorted(rows[:37]) == sorted(rows[37:]) == list(range(37))


@pytest.mark.parametrize(("kind", "found"), [("too short", "fewer"), ("too long", "more")])
def test_a_wrong_length_is_an_error(tmp_path, kind, found):
    with pytest.raises(InputError, match=f"Sized had 37 rows .* and {found} when read"):
        run(tmp_path, kind)


@pytest.mark.parametrize(
    ("kind", "warns"), [("unseeded", True), ("unseeded once", True), ("own noise", False)]
)
def test_an_order_that_cannot_be_repeated_is_warned_of(tmp_path, kind, warns):
    assert ("Stream begins with other rows each time" in run(tmp_path, kind)[0].notes) == warns


def test_a_stream_that_remembers_its_passes_resumes_exactly(tmp_path):
    straight, rows = run(tmp_path / "straight", "own generator", "train.max_steps=10")
    run(tmp_path / "resumed", "own generator", "train.max_steps=10", stop_at=7)
    assert run(tmp_path / "resumed", "own generator", "train.max_steps=10")[1] == rows
    assert sorted(rows[37:]) == list(range(37))
    assert "it is made anew for each" in straight.notes


def test_rows_that_share_one_buffer_are_refused(tmp_path):
    with pytest.raises(InputError, match="Stream overwrites a row after yielding it"):
        run(tmp_path, "one buffer")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("by rank", "gives other rows on other workers"),
        ("unseeded by rank", "split by rank would go unnoticed"),
    ],
)
def test_a_stream_that_splits_itself_by_rank_is_refused(tmp_path, kind, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, kind, workers=2)


def test_the_loader_refuses_one_even_if_it_has_a_length():
    with pytest.raises(InputError, match="Sized is an IterableDataset"):
        Loader(Sized(list), 4)
