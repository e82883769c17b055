"""A list or a dict is laid out in the same way in every batch."""

import json
import random
from collections import deque

import numpy as np
import pytest
import torch
from pydantic import BaseModel
from torch.utils.data import default_collate

import raywake
from harness import make_job, on_ranks, train
from raywake import InputError
from raywake.data import Loader
from raywake.data.batch_layout import PROBE_ROWS
from raywake.data.collate import collate
from raywake.data.sources.map_style import spread_indices
from raywake.distributed import Ranks
from raywake.inference.weights import WeightsSpec
from raywake.streaming import ShardWriter, StreamingDataset
from raywake.streaming.mds.decoding import RecordDecoder
from raywake.training.splits import Splits
from raywake_service.inference.evaluate import evaluate
from raywake_service.inference.saved import open_saved

RAGGED = [[1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11], [12, 13, 14]]
CHATS = [
    [{"role": "user", "text": f"q{n}"}, {"role": "assistant", "text": f"a{n}"}][: 1 if n == 0 else 2]
    for n in range(6)
]


def in_order(dataset, size=2, **options):
    return list(Loader(dataset, size, shuffle=False, **options))


def chunks(items, size=2):
    return [items[at : at + size] for at in range(0, len(items), size)]


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda row: {"ids": row}, lambda batch: batch["ids"]),
        (lambda row: {"a": {"ids": tuple(row)}}, lambda batch: batch["a"]["ids"]),
        (lambda row: (torch.ones(1), row), lambda batch: batch[1]),
        (lambda row: {"ids": deque(row)}, lambda batch: batch["ids"]),
        (list, list),
    ],
)
def test_lists_of_several_lengths_stay_whole_in_every_batch(size, wrap, pick):
    batches = in_order(list(map(wrap, RAGGED)), size)
    assert [list(map(list, pick(batch))) for batch in batches] == chunks(RAGGED, size)


@pytest.mark.parametrize("values", [[None, [1], [2], [3]], [{"a": 1}, {"b": 2}, {"a": 3}, {"a": 4}]])
def test_optional_lists_and_dicts_of_other_keys_stay_whole(values):
    assert [batch["x"] for batch in in_order([{"x": value} for value in values])] == chunks(values)


def test_lists_of_one_length_are_batched_as_torch_does():
    rows = [{"box": [n, n + 1], "views": (torch.ones(2) * n, [n]), "meta": {"n": n}} for n in range(5)]
    assert repr(in_order(rows)) == repr(list(map(default_collate, chunks(rows))))


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (4, 0), (4, 1)])
@pytest.mark.parametrize(("odd", "problem"), [([1], "a length of 1"), (None, "no list or dict")])
def test_a_later_row_that_disagrees_is_named(size, workers, odd, problem):
    rows = [{"a": {"ids": [1, 2]}} for _ in range(300)]
    rows[min(set(range(300)) - set(spread_indices(300)))] = {"a": {"ids": odd}}
    if odd is None:
        size = 4  # a batch with no list at all is left as it is
    with pytest.raises(InputError, match=rf"sample\['a'\]\['ids'\] has {problem} .* a length of 2"):
        in_order(rows, size, num_workers=workers)


def test_the_rows_that_decide_are_pinned_and_miss_no_simple_pattern():
    indices = spread_indices(10**6)
    assert (len(indices), indices[0], indices[-1], sum(indices)) == (PROBE_ROWS, 0, 10**6 - 1, 65516792)
    assert all({index % period for index in indices} == set(range(period)) for period in range(2, 11))


class Counted:
    """Notes each read in a file, which loader workers share."""

    def __init__(self, path, make):
        self.path, self.make = path, make

    def __len__(self):
        return 6

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(".")
        return self.make(index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("make", "extra"),
    [(lambda n: {"x": np.ones(2)}, 0), (lambda n: (torch.ones(2), n), 0), (lambda n: {"x": [n]}, 6)],
)
def test_more_rows_are_read_only_for_a_list_and_only_once(tmp_path, workers, make, extra):
    loader = Loader(Counted(tmp_path / "reads", make), 2, num_workers=workers)
    assert len([*loader, *loader]) == 6
    assert len((tmp_path / "reads").read_text()) == 12 + extra


def test_deciding_changes_no_draw_and_no_row(tmp_path):
    def noisy(samples):
        return collate(samples)["x"], random.random()

    drawn = Counted(tmp_path / "reads", lambda n: {"x": [random.random()] * (1 + n % 2)})
    plain = in_order(drawn, collate_fn=lambda samples: ([row["x"] for row in samples], random.random()))
    assert in_order(drawn, collate_fn=noisy) == plain


def test_a_function_that_pads_before_the_default_keeps_torchs_layout():
    def padded(samples):
        longest = max(len(row["ids"]) for row in samples)
        for row in samples:
            row["ids"] += [0] * (longest - len(row["ids"]))
        return torch.stack(collate(samples)["ids"], 1).tolist()

    rows = [{"ids": [1] * length} for length in (1, 2, 3, 3, 4)]
    assert in_order(rows, collate_fn=padded) == [[[1, 0], [1, 1]], [[1] * 3] * 2, [[1] * 4]]


def test_lists_that_a_function_makes_have_one_layout_in_each_of_its_calls():
    def tokenized(texts):
        return collate([text.split() for text in texts]), collate([[len(text), 0] for text in texts])

    texts = ["a b", "c d", "e", "f g"]
    words, sizes = zip(*in_order(texts, collate_fn=tokenized), strict=True)
    assert list(words) == chunks([text.split() for text in texts])
    assert [first.tolist() for first, _ in sizes] == [[3, 3], [1, 3]]


@pytest.fixture
def chats(tmp_path):
    columns = {"chat": "json", "meta": "json", "pair": "pkl", "n": "int"}
    with ShardWriter(tmp_path / "chats", columns) as writer:
        for n, chat in enumerate(CHATS):
            writer.write({"chat": chat, "meta": {"n": n}, "pair": (np.float32(n), n), "n": n})
    return tmp_path / "chats"


class Subclass(StreamingDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("kind", "options", "function"),
    [
        (StreamingDataset, {}, collate),
        (StreamingDataset, {"transform": dict}, collate),
        (StreamingDataset, {"decoders": {"chat": json.loads}}, collate),
        (StreamingDataset, {}, lambda samples: collate(samples)),
        (Subclass, {}, collate),
    ],
)
def test_a_shards_values_stay_whole_however_they_are_read(chats, kind, options, function):
    batch = in_order(kind(chats, allow_pickle=True, **options), 3, collate_fn=function)[1]
    assert batch.pop("n").tolist() == [3, 4, 5]
    assert batch == {
        "chat": CHATS[3:],
        "meta": [{"n": n} for n in (3, 4, 5)],
        "pair": [(n, n) for n in (3, 4, 5)],
    }


def test_a_transforms_lists_stay_whole_and_its_tensors_stack(chats):
    def transform(row):
        views = [torch.full((2,), row["n"]), torch.zeros(1)]
        return {"ids": [row["n"]] * 2, "turns": row["chat"], "views": views}, {"label": row["n"]}

    inputs, targets = in_order(StreamingDataset(chats, allow_pickle=True, transform=transform), 3)[1]
    assert (inputs["ids"], inputs["turns"]) == ([[3, 3], [4, 4], [5, 5]], CHATS[3:])
    assert [view.shape for view in inputs["views"]] == [(3, 2), (3, 1)]
    assert targets["label"].tolist() == [3, 4, 5]


class Lists(raywake.Task):
    """The lengths differ in training, and agree in validation."""

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        rows = {"train": RAGGED, "val": RAGGED[1:]}.get(split)
        return rows and [{"ids": row} for row in rows]

    def loss(self, model, batch):
        assert all(row in RAGGED for row in map(list, batch["ids"]))
        return model(torch.tensor([[float(row[0])] for row in batch["ids"]])).square().mean()

    def evaluate(self, model, batch):
        return {"first": torch.tensor([float(row[0]) for row in batch["ids"]])}


class Extended(Lists):
    def collate(self, samples):
        return super().collate(samples) | {"size": len(samples)}


@pytest.mark.parametrize(("task", "workers"), [("Lists", 1), ("Extended", 2)])
def test_validation_and_eval_get_the_layout_of_training(tmp_path, task, workers):
    run = train(tmp_path, f"test_batch_layout:{task}", "train.batch_size=2", workers=workers)
    assert run.checkpoint().metrics["val/base/first"] == 7.5
    assert (
        evaluate(open_saved(run.path, "last"), "val", {WeightsSpec("base"): None}, None)["val/base/first"]
        == 7.5
    )


class FromShards(Lists):
    class Config(BaseModel):
        folder: str

    def dataset(self, split):
        return StreamingDataset(self.config.folder, columns=["chat", "n"])

    def loss(self, model, batch):
        assert batch["chat"] == [CHATS[n] for n in batch["n"]]
        return model(batch["n"][:, None].float()).square().mean()

    def evaluate(self, model, batch):
        return {}


class ExtendedFromShards(FromShards, Extended):
    pass


@pytest.mark.parametrize("task", ["FromShards", "ExtendedFromShards"])
def test_a_run_decodes_shards_by_column(chats, monkeypatch, task):
    monkeypatch.setattr(RecordDecoder, "sample", lambda *_: pytest.fail("a sample was decoded alone"))
    run = train(chats.parent / "run", f"test_batch_layout:{task}", f"task.folder={chats}")
    assert run.checkpoint("last").step == 6


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ({"x": row} for row in self.rows)


class Streamed(Extended):
    def dataset(self, split):
        return Rows(super().dataset(split))


def streamed_batches(folder):
    job = make_job(
        folder, "test_batch_layout:Streamed", "train.batch_size=2", "eval.batch_size=2", "data.shuffle=false"
    )
    splits = Splits(job.config, job.new_task(), Ranks(torch.device("cpu")))
    splits.train_order()
    rounds = splits.eval_rounds("val", None)
    val = [micro_batch.batch["x"]["ids"] for micro_batches in rounds for micro_batch in micro_batches]
    return val, next(splits.train_batches(1))[0].batch["x"]["ids"]


def test_every_rank_lays_out_a_stream_by_its_first_rows_even_after_a_resume(tmp_path):
    first, second = on_ranks(2, streamed_batches, tmp_path)
    assert (first, second) == (([RAGGED[1:3]], [RAGGED[2]]), ([RAGGED[3:]], [RAGGED[3]]))
