"""The order of shards: lanes, ranks, resuming, mixing, and torch's own loader."""

import json
import os
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from raywake import InputError
from raywake.data import BatchSampler, Loader
from raywake.data.collate import collate
from raywake.streaming import ShardWriter, StreamingDataset
from shards import batch_ids, edit_index, flat, ids, write


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder of a dataset, written once."""
    root = tmp_path_factory.mktemp("shards")

    def folder(count, per_shard=10, first=0):
        path = root / f"{count}-{per_shard}-{first}"
        return path if path.exists() else write(path, count, per_shard, first)

    return folder


def check_epochs(dataset, batch, world, workers=0, persistent=False, **options):
    alone = Loader(dataset, batch, **options | {"pad": False})
    pad = options["pad"]
    pool = {"num_workers": workers, "persistent_workers": persistent}
    loaders = [
        Loader(dataset, batch, rank=rank, world_size=world, **pool, **options) for rank in range(world)
    ]
    for _ in range(2):
        expected = batch_ids(alone)
        whole, rest = divmod(len(dataset), batch)
        last = [rest] if rest and not options["drop_last"] else []
        assert list(map(len, expected)) == [batch] * whole + last
        assert len(set(flat(expected))) == len(flat(expected))
        by_rank = [[(item["id"].tolist(), loader.padding) for item in loader] for loader in loaders]
        for wanted, parts in zip(expected, zip(*by_rank, strict=True), strict=True):
            assert flat(part[: len(part) - padding] for part, padding in parts) == wanted
            sizes = [len(part) for part, _ in parts]
            assert max(sizes) == -(-len(wanted) // world)
            assert min(sizes) >= max(1, max(sizes) if pad else max(sizes) - 1)


OPTIONS = {
    "count": st.sampled_from([1, 2, 5, 31, 64]),
    "batch": st.integers(1, 20),
    "world": st.integers(1, 8),
    **dict.fromkeys(["drop_last", "pad", "shuffle"], st.booleans()),
    "lanes": st.none() | st.integers(1, 9),
    "window": st.none() | st.integers(1, 30),
}


@given(st.fixed_dictionaries(OPTIONS))
def test_each_sample_comes_once_at_any_world_size(made, options):
    check_epochs(StreamingDataset(made(options.pop("count"), 7)), **options)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.fixed_dictionaries(OPTIONS), st.integers(1, 3), st.booleans())
@example({"count": 5, "batch": 8, "world": 8, "drop_last": False, "pad": True}, 3, True)
@example({"count": 31, "batch": 7, "world": 2, "drop_last": True, "pad": False}, 2, False)
def test_loader_workers_change_nothing(made, options, workers, persistent):
    dataset = StreamingDataset(made(options.pop("count"), 7))
    check_epochs(dataset, workers=workers, persistent=persistent, **options)


def with_process(sample):
    return sample | {
        "process": os.getpid(),
        "noise": random.random() + np.random.rand() + torch.rand(()).item(),
    }


class Subclassed(StreamingDataset):
    def __getitem__(self, index):
        return with_process(super().__getitem__(index))


def test_persistent_workers_stay_survive_a_break_and_repeat_augmentation(made):
    alone = [batch["noise"].tolist() for batch in Loader(Subclassed(made(31)), 4)]
    loader = Loader(
        StreamingDataset(made(31), transform=with_process), 4, num_workers=2, persistent_workers=True
    )
    batches = [next(iter(loader)), *loader, *loader]
    assert [batch["noise"].tolist() for batch in batches[:8]] == alone
    assert len({int(batch["process"][0]) for batch in batches} - {os.getpid()}) == 2


def test_orders_and_default_settings_are_pinned_since_stored_runs_rely_on_them(made):
    loader = Loader(StreamingDataset(made(64, 7)), 8, seed=1)
    assert batch_ids(loader)[0] == [8, 47, 26, 16, 57, 30, 3, 36]
    assert [loader.state_dict()[key] for key in ("lanes", "window", "shards")] == [8, 112, "cbb30bb765e104ab"]
    mixture = StreamingDataset([made(64, 7), made(20, 5, 1000)], weights=[1, 1])
    assert batch_ids(Loader(mixture, 8))[1] == [19, 62, 1017, 1019, 55, 47, 1013, 1014]
    lanes = [
        Loader(StreamingDataset(made(5)), batch).state_dict()["lanes"] for batch in (4, 24, 37, 100, 4096)
    ]
    assert lanes == [4, 12, 16, 20, 16]


@pytest.mark.parametrize("weights", [None, [1, 2]])
def test_resumes_from_every_position_at_another_world_size(made, weights):
    dataset = StreamingDataset([made(31), made(7, 3, 1000)], weights=weights)
    loader = Loader(dataset, 6, lanes=3, window=4)
    states, batches = [], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch["id"].tolist())
            states.append(json.dumps(loader.state_dict()))
        assert json.dumps(loader.state_dict()) == states[-1]  # the same before and after the iterator ends
    assert batches[:7] != batches[7:14]
    for done, state in enumerate(states[:14], 1):
        ranks = [Loader(dataset, 6, rank=rank, world_size=4) for rank in range(4)]
        for rank in ranks:
            rank.load_state_dict(json.loads(state))
        assert list(map(flat, zip(*map(batch_ids, ranks), strict=True))) == batches[done : done // 7 * 7 + 7]


def test_a_position_is_refused_for_other_shards_or_settings_but_not_for_another_place(made, tmp_path):
    state = Loader(StreamingDataset(made(31)), 4, lanes=2).state_dict()
    Loader(StreamingDataset(write(tmp_path, 31)), 4).load_state_dict(state)
    for other, name in [
        (Loader(StreamingDataset(made(31, first=1)), 4), "shards"),
        (Loader(StreamingDataset(made(31)), 4, lanes=4), "lanes=2"),
    ]:
        with pytest.raises(InputError, match=f"saved with {name}"):
            other.load_state_dict(state)
    with pytest.raises(InputError, match="lanes is only for a dataset of shards"):
        Loader(range(5), 4, lanes=2)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "forkserver")])
def test_a_plain_data_loader_gets_the_same_batches_and_resumes(made, workers, context):
    def plain(sampler):
        pool = {"num_workers": workers, "persistent_workers": workers > 0, "multiprocessing_context": context}
        return DataLoader(dataset, batch_sampler=sampler, **pool)

    dataset, options = StreamingDataset(made(31)), {"rank": 2, "world_size": 3, "pad": True}
    sampler = BatchSampler(dataset, 7, **options)
    ours, theirs = Loader(dataset, 7, **options), plain(sampler)
    for _ in range(2):
        for done, (a, b) in enumerate(zip(ours, theirs, strict=True), 1):
            assert (a["x"].tolist(), a["text"]) == (b["x"].tolist(), b["text"])
            assert (ours.padding, ours.state_dict()) == (sampler.padding(done), sampler.state_dict(done))
    next(iter(ours))
    sampler.load_state_dict(ours.state_dict())
    sampler.set_epoch(2)
    assert [batch["id"].tolist() for batch in theirs] == [batch["id"].tolist() for batch in ours]


def test_whole_batches_decode_as_single_samples_do(tmp_path):
    columns = {
        "a": "uint16",
        "b": "ndarray:int32",
        "c": "bytes",
        "d": "ndarray:float32:2,2",
        "e": "int",
        "j": "json",
    }
    for names in ("a", "d", "ade", "abe", "ac", "ce", "abcde", "aj"):
        with ShardWriter(tmp_path / names, {name: columns[name] for name in names}, size_limit=400) as writer:
            for n in range(20):
                values = {
                    "a": n,
                    "b": [n] * (n // 8),
                    "c": bytes(n),
                    "d": np.eye(2) * n,
                    "e": -n,
                    "j": [n, n],
                }
                writer.write({name: values[name] for name in names})
        dataset = StreamingDataset(tmp_path / names)
        for first, batch in zip(range(0, 20, 5), Loader(dataset, 5, shuffle=False), strict=True):
            expected = collate([dataset[n] for n in range(first, first + 5)])
            if "j" in names:
                expected["j"] = [[n, n] for n in range(first, first + 5)]
            assert repr(batch) == repr(expected)
        assert repr(list(Loader(dataset, 20, shuffle=False, collate_fn=list))) == repr([list(dataset)])


def sources_in_a_batch(batches, size):
    counts = [len({item // size for item in batch}) for batch in batches]
    tenth = len(counts) // 10
    return np.mean(counts[:tenth]), np.mean(counts[-tenth:])


def test_shards_that_are_sorted_by_class_mix_to_the_end(made):
    uniform = 100 * (1 - 0.99**64)
    assert (
        min(sources_in_a_batch(batch_ids(Loader(StreamingDataset(made(6400, 64)), 64)), 64)) > 0.95 * uniform
    )
    narrow = Loader(StreamingDataset(made(6400, 64)), 64, lanes=1, window=64)
    assert max(sources_in_a_batch(batch_ids(narrow), 64)) < 3


def test_ten_streams_are_in_every_batch_and_each_sample_comes_once(made):
    dataset = StreamingDataset([made(320, 40, 1000 * n) for n in range(10)], weights=[1] * 10)
    batches = batch_ids(Loader(dataset, 64))
    assert min(sources_in_a_batch(batches, 1000)) > 9.8
    assert sorted(flat(batches)) == ids(dataset)


@pytest.mark.slow
@given(
    weights=st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any),
    size=st.none() | st.integers(20, 150),
    lanes=st.integers(1, 7),
    shuffle=st.booleans(),
)
def test_streams_come_by_weight_and_each_goes_through_all_its_samples(made, weights, size, lanes, shuffle):
    sizes = 64, 31, 5
    dataset = StreamingDataset(
        [made(n, 7, 1000 * k) for k, n in enumerate(sizes)], weights=weights, epoch_size=size
    )
    loader, seen = Loader(dataset, 8, shuffle, lanes=lanes), Counter()
    for _ in range(3):
        epoch = flat(batch_ids(loader))
        seen.update(epoch)
        assert len(epoch) == (size or 100)
        for k, n in enumerate(sizes):
            assert abs(sum(item // 1000 == k for item in epoch) - len(epoch) * weights[k] / sum(weights)) <= 1
            assert np.ptp([seen[1000 * k + item] for item in range(n)]) <= 1


def test_weights_hold_in_each_part_of_an_epoch_and_ranks_keep_to_their_shards(made):
    dataset = StreamingDataset([made(6400, 64), made(3200, 32, 10_000)], weights=[2, 1])
    share = np.array(batch_ids(Loader(dataset, 64, rank=1, world_size=4))).reshape(10, -1)
    assert np.abs((share >= 10_000).mean(1) - 1 / 3).max() < 0.02
    assert len({item // 64 if item < 10_000 else -(item // 32) for item in share.flat}) < 200 / 4 * 1.6


@given(st.sampled_from([0.01, 0.1, 0.3, 0.5, 0.9]))
def test_a_split_takes_its_share_evenly(made, fraction):
    rest, held = StreamingDataset(made(320, 40)).split(fraction)
    assert sorted(ids(rest) + ids(held)) == list(range(320))
    assert len(held) == int(320 * fraction)
    assert np.ptp(np.diff(ids(held))) <= 1
    assert [sorted(flat(batch_ids(Loader(part, 16)))) for part in (rest, held)] == [ids(rest), ids(held)]


def test_a_billion_samples_take_no_memory(tmp_path):
    with ShardWriter(tmp_path, {"id": "uint32"}) as writer:
        for number in range(200_000):
            writer.write({"id": number.to_bytes(4, "little")})
    edit_index(tmp_path, lambda index: index.update(shards=index["shards"] * 5000))
    tracemalloc.start()
    try:
        dataset = StreamingDataset(tmp_path)
        loader = Loader(dataset, 64)
        first = next(iter(loader))["id"]
        loader.load_state_dict(loader.state_dict() | {"batch": len(loader) - 2})
        assert list(map(len, batch_ids(loader))) == [64, 64]
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    (tmp_path / "index.json").unlink()  # which loader workers do not read
    assert len(dataset) == 10**9
    assert torch.equal(next(iter(Loader(dataset, 64, num_workers=2)))["id"], first)


def test_batches_go_to_a_device(made):
    assert all(batch["x"].is_meta for batch in Loader(StreamingDataset(made(31)), 4, device="meta"))


@pytest.mark.gpu
def test_batches_reach_a_gpu_ahead_with_the_position_of_the_loop(made):
    ahead, plain = (Loader(StreamingDataset(made(31)), 4, device=device) for device in ("cuda", "cpu"))
    for a, b in zip(ahead, plain, strict=True):
        assert (a["x"].is_cuda, a["x"].tolist()) == (True, b["x"].tolist())
        assert ahead.state_dict() == plain.state_dict()


def test_a_batch_of_whole_and_broken_numbers_loses_no_digit():
    assert collate([1, 1700000001.5]).tolist() == [1, 1700000001.5]
    assert collate([0.5, 2**60 + 1]) == [0.5, 2**60 + 1]


def test_a_weight_that_gives_no_sample_is_refused_but_not_in_the_part_held_out(tmp_path):
    places = [tmp_path / "many", tmp_path / "few"]
    write(places[0], 300)
    write(places[1], 7, first=300)
    with pytest.raises(InputError, match="location 2 would never be read"):
        Loader(StreamingDataset(places, weights=[999, 1], epoch_size=400), 4)
    _, held = StreamingDataset(places, weights=[3, 1]).split(0.1)
    assert flat(batch_ids(Loader(held, 4, shuffle=False))) == list(range(9, 307, 10))
