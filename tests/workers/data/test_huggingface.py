"""Hugging Face's datasets, in memory and as the Parquet that they write."""

import random

import numpy as np
import pytest
from PIL import Image

from raywake.data import Loader
from raywake.streaming import StreamingDataset
from shards import summary

ROWS = [{"id": 2**60 + n, "text": str(n), "ids": [n] * (n % 3), "pair": [n, 0.5]} for n in range(40)]


class OneByOne:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def noisy(batch):
    return {"noise": [random.random() for _ in batch["id"]]}


@pytest.mark.parametrize(
    ("change", "batch_reads"),
    [
        (lambda dataset: dataset, 5),
        (lambda dataset: dataset.shuffle(seed=0).with_format("torch"), 5),
        (lambda dataset: dataset.with_format("numpy", ["ids"], output_all_columns=True), 5),
        (lambda dataset: dataset.add_item(ROWS[0] | {"id": None}).with_format("numpy"), 0),
        (lambda dataset: dataset.add_item(ROWS[0] | {"ids": [1, None]}).with_format("torch"), 0),
        (lambda dataset: dataset.with_transform(noisy), 0),
    ],
)
def test_a_dataset_is_read_by_the_batch_where_that_gives_the_same_samples(monkeypatch, change, batch_reads):
    from datasets import Dataset

    dataset, reads, read = change(Dataset.from_list(ROWS)), [], Dataset.__getitems__
    monkeypatch.setattr(Dataset, "__getitems__", lambda self, keys: reads.append(keys) or read(self, keys))
    found, expected = (list(Loader(item, 9, collate_fn=repr)) for item in (dataset, OneByOne(dataset)))
    assert (found, len(reads)) == (expected, batch_reads)


def test_its_parquet_gives_its_samples(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"]))
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
    theirs = datasets.Dataset.from_dict(
        {"image": list(map(Image.fromarray, pixels)), "label": [1, 0]}, features
    )
    theirs.to_parquet(tmp_path / "train.parquet")
    ours = StreamingDataset(tmp_path)
    assert (summary(list(ours)), ours.metadata) == (summary(list(theirs)), {"classes": ["a", "b"]})
