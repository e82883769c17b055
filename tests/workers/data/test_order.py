"""The sample order, and the loader that partitions it."""

import json
import multiprocessing
import random
import sys
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raywake import InputError
from raywake.data import Loader
from raywake.data.collate import collate
from raywake.data.device_prefetch import on_device
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.partition import BatchSlice, MicroBatch, even_partition
from raywake.data.sampling.permutation import permute
from tasks import Jittered, points


def flat(order, epoch=0, start=0):
    return [index for batch in order.epoch(epoch, start) for index in batch.tolist()]


@given(
    shards=st.lists(st.integers(0, 40), min_size=1, max_size=8),
    batch=st.integers(1, 20),
    lanes=st.integers(1, 12),
    window=st.none() | st.integers(1, 30),
    start=st.integers(0, 5),
)
def test_each_sample_comes_once_from_any_start(shards, batch, lanes, window, start):
    order = SampleOrder(tuple(shards), batch, seed=3, lanes=lanes, window=window)
    whole = flat(order)
    assert sorted(whole) == list(range(sum(shards)))
    assert flat(order, start=start) == whole[start * batch :]
    assert [len(item) for item in order.epoch(0)] == [order.size_of(n) for n in range(order.batches)]


def test_orders_are_pinned_since_stored_runs_rely_on_them():
    assert flat(SampleOrder((10,), 4)) == [3, 0, 2, 4, 6, 1, 8, 9, 5, 7]
    order = SampleOrder((3, 5, 4), 4, seed=7, lanes=2, window=3)
    assert flat(order, epoch=2) == [5, 3, 11, 10, 4, 8, 9, 1, 6, 7, 0, 2]


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    orders = [flat(SampleOrder((50,), 8, seed=seed), epoch) for seed in range(3) for epoch in range(3)]
    assert len(set(map(tuple, orders))) == 9


def test_all_permutations_are_about_equally_likely():
    keys = np.random.default_rng(0).integers(0, 2**64, 12_000, np.uint64)
    drawn = permute(np.tile(np.arange(4), len(keys)), 4, keys.repeat(4)).reshape(-1, 4)
    counts = np.array(list(Counter(map(tuple, drawn)).values()))
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 50  # chi-square with 23 degrees of freedom, p = 0.001


def test_a_large_shuffle_shows_no_pattern():
    values = permute(np.arange(2**16), 2**20, 5)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    assert np.diff(np.flatnonzero(np.diff(values % 2))).max() < 30


def test_a_huge_dataset_needs_nothing_per_sample():
    order = SampleOrder((10**9,) * 10, 64, lanes=8, window=10**6)
    assert len(set(flat(order, start=order.batches - 2))) == 128


def test_lanes_keep_a_rank_to_its_own_shards():
    order, partitioner = SampleOrder((100,) * 64, 32, lanes=16, window=200), even_partition(4)
    for rank in range(4):
        (part,) = partitioner(32, rank)
        shards = {index // 100 for batch in order.epoch(0) for index in part.of(batch)}
        assert len(shards) == 16


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 8), st.booleans())
def test_ranks_share_the_same_global_batches(samples, batch, world, drop_last):
    data, options = list(range(samples)), {"batch_size": batch, "drop_last": drop_last}
    alone = [item.tolist() for item in Loader(data, **options)]
    loaders = [Loader(data, **options, rank=rank, world_size=world) for rank in range(world)]
    by_rank = [[item.tolist()[: len(item) - loader.padding] for item in loader] for loader in loaders]
    assert {len(loader) for loader in loaders} == {len(alone)}
    for expected, parts in zip(alone, zip(*by_rank, strict=True), strict=True):
        assert [index for part in parts for index in part] == expected
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert sum(map(len, alone)) == (samples - samples % batch if drop_last else samples)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 9))
def test_micro_batches_cover_a_batch_and_respect_the_limit(size, world, micro):
    slices = [
        part
        for rank in range(world)
        for part in even_partition(world, micro)(size, rank)
        if not part.is_padding
    ]
    assert [index for part in slices for index in range(part.start, part.stop)] == list(range(size))
    assert max(part.stop - part.start for part in slices) <= micro


def test_resumes_from_every_position_with_the_same_augmentation():
    data = Jittered(points("train", 10))
    loader = Loader(data, 4)
    states, batches = [], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch["x"])
            states.append(json.dumps(loader.state_dict()))
    for done, state in enumerate(states[:6], 1):
        resumed = Loader(data, 4, num_workers=2 if done == 2 else 0)
        resumed.load_state_dict(json.loads(state))
        torch.testing.assert_close(
            [batch["x"] for batch in resumed], batches[done : done // 3 * 3 + 3], rtol=0, atol=0
        )
    with pytest.raises(InputError, match="batch_size=4, not 5"):
        Loader(data, 5).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_leaves_the_global_generators_alone(workers):
    def draws(load):
        torch.manual_seed(1)
        np.random.seed(1)
        random.seed(1)
        if load:
            list(Loader(Jittered(points("train", 10)), 4, num_workers=workers))
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(load=True) == draws(load=False)


def test_an_error_in_a_loader_worker_keeps_its_type():
    with pytest.raises(KeyError):
        list(Loader({"not": "indexed by number"}, 1, num_workers=1))


def test_columns_stack_where_they_can():
    batch = collate([{"a": np.ones(2), "b": np.ones(n), "c": "text", "d": n, "e": None} for n in (1, 2)])
    assert batch["a"].shape == (2, 2)
    assert [len(item) for item in batch["b"]] == [1, 2]
    assert (batch["c"], batch["d"].tolist(), batch["e"]) == (["text"] * 2, [1, 2], [None] * 2)


def test_nested_batches_move_to_the_device():
    pair = namedtuple("pair", "x names")
    micro_batch = MicroBatch({"a": [pair(torch.ones(1), ["n"])]}, BatchSlice(0, 1))
    [[(moved, *_)]] = on_device([[micro_batch]], torch.device("meta"))
    assert moved["a"][0].x.is_meta
    assert moved["a"][0].names == ["n"]


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is it safe to fork")
def test_loader_workers_need_no_pickling_under_python_3_14s_default(monkeypatch):
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_default_context", multiprocessing.get_context("forkserver"))
    monkeypatch.setattr(default, "_actual_context", None)
    for _ in range(2):  # the first must not settle the default for the second
        assert list(Loader(range(4), 2, shuffle=False, num_workers=1, collate_fn=lambda rows: sum(rows))) == [
            1,
            5,
        ]
