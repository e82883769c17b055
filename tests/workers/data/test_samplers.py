"""Samplers keep one order at any worker count, and do what they are for."""

import random

import numpy as np
import pytest
import torch

from harness import assert_same_weights, train
from raywake import InputError
from raywake.data import BatchSampler, LengthSampler, Loader, WeightedSampler
from raywake.streaming import StreamingDataset
from shards import FIXTURES, batch_ids, flat, served, write

NUMBERS = np.random.default_rng(0).integers(1, 50, 1003)
SAMPLERS = {"weighted": WeightedSampler(NUMBERS, 700), "length": LengthSampler(NUMBERS)}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("lanes", [None, 4, 5], ids=["no shards", "4 lanes", "5 lanes"])
def test_one_order_at_any_worker_count_and_from_any_position(tmp_path, name, lanes):
    dataset = StreamingDataset(write(tmp_path, 1003, 20)) if lanes else [{"id": n} for n in range(1003)]
    settings = {"lanes": lanes, "window": lanes and 60, "sampler": SAMPLERS[name]}
    whole = Loader(dataset, 12, **settings)
    states, expected = [], []
    for batch in whole:
        expected.append(batch["id"].tolist())
        states.append(whole.state_dict())
    assert len(flat(expected)) == 700 if name == "weighted" else sorted(flat(expected)) == list(range(1003))
    assert batch_ids(whole) != expected  # the next epoch
    ranks = [batch_ids(Loader(dataset, 12, rank=rank, world_size=5, **settings)) for rank in range(5)]
    assert list(map(flat, zip(*ranks, strict=True))) == expected
    resumed = BatchSampler(dataset, 12, **settings)
    for done in range(1, len(expected), 7):
        resumed.load_state_dict(states[done - 1])
        assert list(resumed) == expected[done:]
    for other in (None, type(SAMPLERS[name])(NUMBERS[::-1], *[700] * (name == "weighted"))):
        with pytest.raises(InputError, match="was saved with sample"):
            Loader(dataset, 12, **settings | {"sampler": other}).load_state_dict(states[0])


def test_stored_runs_rely_on_these_orders():
    weighted = BatchSampler(range(6), 3, sampler=WeightedSampler([1, 0, 2, 3, 1, 5]))
    by_length = BatchSampler(range(7), 2, sampler=LengthSampler([5, 1, 4, 2, 9, 7, 3]))
    assert (list(weighted), list(by_length)) == ([[4, 2, 3], [5, 5, 3]], [[0, 4], [6, 2], [1, 3], [5]])


def test_each_sample_is_drawn_by_its_weight():
    weights = np.tile([0, 0.1, 1, 1, 7.9], 40)
    sampler = BatchSampler(range(200), 50, sampler=WeightedSampler(torch.tensor(weights), 300))
    counts = np.array([np.bincount(flat(sampler), minlength=200) for _ in range(200)])
    shares = 300 * weights / weights.sum()
    assert np.abs(counts - shares).max() < 2
    assert not counts[:, ::5].any()
    np.testing.assert_allclose(counts.mean(0), shares, atol=0.2)
    assert sorted(flat(BatchSampler(range(99), 8, sampler=WeightedSampler([0.1] * 99)))) == list(range(99))


def test_a_repeated_sample_is_augmented_anew_and_alike_on_any_rank():
    class Noise:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return random.random()

    def values(**ranks):
        return [batch.tolist() for batch in Loader(Noise(), 4, sampler=WeightedSampler([1, 0], 8), **ranks)]

    assert len(set(flat(values()))) == 8
    assert values(rank=1, world_size=2) == [batch[2:] for batch in values()]


@pytest.mark.parametrize("shards", [False, True])
def test_real_sentences_need_little_padding_and_batches_are_mixed(need, tmp_path, shards):
    path = FIXTURES.parent / "wnut/train.conll"
    need(path.exists(), "needs the WNUT 17 corpus")
    lines = "\n".join(line.strip() for line in path.read_text().splitlines())
    lengths = np.array([len(sentence.splitlines()) for sentence in lines.strip().split("\n\n")])
    dataset = StreamingDataset(write(tmp_path, len(lengths), 200)) if shards else lengths

    def padding(batches):
        return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)

    sampler = BatchSampler(dataset, 32, sampler=LengthSampler(lengths))
    first, second = list(sampler), list(sampler)
    assert padding(first) < 0.1 < 0.4 < padding(list(BatchSampler(dataset, 32)))
    means = [lengths[batch].mean() for batch in first]
    assert abs(np.corrcoef(means, range(len(means)))[0, 1]) < 0.3
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_node_fetches_only_its_part_of_the_shards(tmp_path, name):
    with served(write(tmp_path / "data", 1003, 20)) as server:
        dataset = StreamingDataset(server.url, tmp_path / "cache")
        list(Loader(dataset, 16, rank=1, world_size=4, lanes=4, sampler=SAMPLERS[name]))
    assert len(server.shard_gets()) <= 51 // 4 + 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WeightedSampler([1, -1, 1]), r"weights\[1\] is -1"),
        (lambda: WeightedSampler([0, 0, 0]), "a number above 0"),
        (lambda: WeightedSampler([1, 1, 1], 0), "epoch_size must be"),
        (lambda: LengthSampler([1, None, 1]), r"lengths\[1\] is nan"),
        (lambda: LengthSampler([[1], [1, 2], [3]]), "lengths must be numbers"),
        (lambda: WeightedSampler([1, 2]), "2 weights, and the dataset has 3"),
        (lambda: LengthSampler([1, 2]), "2 lengths, and the dataset has 3"),
        (lambda: torch.utils.data.RandomSampler(range(3)), "got a RandomSampler"),
    ],
)
def test_what_is_wrong_is_named(make, message):
    with pytest.raises(InputError, match=message):
        Loader(range(3), 2, sampler=make())


def test_a_run_follows_the_sampler_and_resumes(tmp_path):
    settings = "train.max_steps=9", "train.batch_size=4", "log.every=1"
    straight = train(tmp_path / "straight", "Sampled", *settings)
    rows = [row for row in straight.metrics if "train/id" in row]
    sampler = BatchSampler(range(21), 4, sampler=WeightedSampler(np.arange(21) % 3, 12))
    assert [row["train/id"] for row in rows] == [np.mean(batch) for _ in range(3) for batch in sampler]
    assert rows[-1]["train/epoch"] == 3
    train(tmp_path / "run", "Sampled", *settings, stop_at=4)
    assert_same_weights(train(tmp_path / "run", "Sampled", *settings), straight)
