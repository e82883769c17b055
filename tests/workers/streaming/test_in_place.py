"""Parquet files and WebDataset tars get all that MDS shards have."""

import os
import pickle
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from pyarrow import fs

from raywake import InputError
from raywake.data import Loader
from raywake.streaming import StreamingDataset, format_of
from shards import batch_ids, cached_bytes, flat, ids, served, write, write_parquet, write_tars

FORMATS = {
    "parquet": SimpleNamespace(write=write_parquet, suffix=".parquet", x="x", per_file=30),
    "tar": SimpleNamespace(write=write_tars, suffix=".tar", x="x.npy", per_file=10),
    "tgz": SimpleNamespace(write=partial(write_tars, suffix=".tgz"), suffix=".tgz", x="x.npy", per_file=10),
}


@pytest.fixture(params=FORMATS)
def form(request):
    return FORMATS[request.param]


def test_any_sample_is_read_and_nothing_is_written_beside_the_data(tmp_path, form):
    before = sorted(form.write(tmp_path / "data", 95).iterdir())
    dataset = StreamingDataset(tmp_path / "data")
    assert (len(dataset), dataset[57]["id"], dataset[-1]["text"]) == (95, 57, f"{94:0100}")
    assert (dataset[7][form.x].tolist(), dataset[7][form.x].flags.writeable) == ([7] * 4, True)
    assert ids(pickle.loads(pickle.dumps(dataset))) == list(range(95))
    assert StreamingDataset(tmp_path / "data", columns=["text"])[3] == {"text": f"{3:0100}"}
    assert list(StreamingDataset(tmp_path / "data", columns=[])) == [{}] * 95
    assert ids(dataset.split(0.1)[1]) == list(range(9, 95, 10))
    assert sorted((tmp_path / "data").iterdir()) == before
    with pytest.raises(InputError, match=r"There is no column txt\. There are: .*text"):
        StreamingDataset(tmp_path / "data", columns=["txt"])


def test_the_order_is_that_of_mds_at_any_worker_count_and_after_a_resume(tmp_path, form):
    def loader(folder, **settings):
        return Loader(StreamingDataset(tmp_path / folder), 12, seed=3, lanes=4, window=20, **settings)

    form.write(tmp_path / "data", 203)
    write(tmp_path / "mds", 203)
    expected = batch_ids(loader("mds"))
    ranks = [batch_ids(loader("data", rank=rank, world_size=3)) for rank in range(3)]
    assert list(map(flat, zip(*ranks, strict=True))) == expected

    first = loader("data")
    batch, *_ = [batch for _, batch in zip(range(5), first, strict=False)]
    assert batch[form.x].tolist() == [[number] * 4 for number in expected[0]]
    shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copy)
    resumed = loader("moved", num_workers=1)
    resumed.load_state_dict(first.state_dict())
    assert batch_ids(resumed) == expected[5:]

    form.write(tmp_path / "data", 203, first=1)
    with pytest.raises(InputError, match="This position was saved with shards="):
        loader("data").load_state_dict(first.state_dict())


def test_formats_mix(tmp_path):
    places = [write(tmp_path / "a", 100), write_parquet(tmp_path / "b", 100, first=100)]
    places.append(write_tars(tmp_path / "c", 100, first=200))
    dataset = StreamingDataset(places, weights=[1, 2, 3], epoch_size=120, columns=["id", "text"])
    found = flat(batch_ids(Loader(dataset, 8)))
    assert (np.bincount(np.array(found) // 100).tolist(), len(set(found))) == ([20, 40, 60], 120)
    assert list(map(format_of, [*places, tmp_path / "none"])) == ["mds", "parquet", "webdataset", None]


@pytest.mark.parametrize("place", ["directory", "http", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_file_a_glob_and_a_range_are_read_and_a_rewrite_is_noticed(request, tmp_path, form, place):
    def read(name):
        return ids(StreamingDataset(f"{root}/{name}", tmp_path / "cache"))

    with served(tmp_path / "data") as server:
        root = {"directory": tmp_path / "data", "http": server.url}.get(place)
        root = root or request.getfixturevalue("s3").uri
        for first in (0, 100):
            form.write(tmp_path / "data", 3 * form.per_file, first=first)
            if place == "s3":
                fs.copy_files(str(tmp_path / "data"), root)
            everything = list(range(first, first + 3 * form.per_file))
            assert read(f"shard-{{000..002}}{form.suffix}") == everything
            assert read(f"shard-001{form.suffix}") == everything[form.per_file : 2 * form.per_file]
            if place != "http":
                assert read("") == everything
                assert read(f"*-00[12]{form.suffix}") == everything[form.per_file :]
        assert len(list(tmp_path.glob("cache/*/*.mds"))) == len(everything) // 10
        with pytest.raises(InputError, match=f"shard-003{form.suffix} is missing"):
            read(f"shard-{{000..003}}{form.suffix}")


def test_a_file_that_changes_under_a_reader_is_named(tmp_path, form):
    dataset = StreamingDataset(form.write(tmp_path / "data", 30), cache_limit=None)
    os.utime(tmp_path / f"data/shard-000{form.suffix}")
    if form.suffix == ".tar":  # which has a hash, so a touch is no change
        assert dataset[0]["id"] == 0

    dataset = StreamingDataset(tmp_path / "data")
    form.write(tmp_path / "data", 30, first=1)
    for copy in (tmp_path.parent / "cache").glob("raywake/shards-*/*.mds"):
        copy.unlink()
    with pytest.raises(InputError, match=rf"shard-00\d{form.suffix} has changed since"):
        dataset[25]


def test_a_remote_file_is_indexed_once_and_fetched_once(tmp_path, form):
    form.write(tmp_path / "data", 3 * form.per_file)
    with served(tmp_path / "data") as server:
        url = f"{server.url}/shard-{{000..002}}{form.suffix}?token=secret"
        expected = batch_ids(Loader(StreamingDataset(url, tmp_path / "cache"), 8))
        assert form.suffix == ".parquet" or server.shard_gets() == [1] * 3
        server.gets.clear()
        assert batch_ids(Loader(StreamingDataset(url, tmp_path / "cache"), 8)) == expected
        assert not server.gets


def test_a_cut_download_is_tried_again(tmp_path, form):
    form.write(tmp_path / "data", 10)
    faults = [lambda handler: handler.send_error(503), lambda handler: None]
    if form.suffix != ".parquet":
        faults.append(lambda handler: handler.send_half())
    with served(tmp_path / "data") as server:
        server.interfere = lambda handler, name: bool(faults) and (faults.pop()(handler) or True)
        assert ids(StreamingDataset(f"{server.url}/shard-000{form.suffix}")) == list(range(10))
    assert not faults


def test_the_cache_keeps_its_limit(tmp_path, form):
    form.write(tmp_path / "data", 300)
    limit = 4 * StreamingDataset(tmp_path / "data").nbytes // 30 + 5000
    dataset = StreamingDataset(tmp_path / "data", tmp_path / "cache", limit)
    found = []
    for batch in Loader(dataset, 4, lanes=1, window=10):
        found += batch["id"].tolist()
        assert 0 < cached_bytes(tmp_path / "cache") <= limit + 8  # with its count
    assert sorted(found) == list(range(300))
    with pytest.raises(InputError, match=rf"cache_limit is 500 bytes, but .*{form.suffix} alone takes"):
        StreamingDataset(tmp_path / "data", tmp_path / "small", 500)


@pytest.mark.parametrize("folder", ["shards-v1", "indexes-v1"])
def test_holes_in_the_cache_are_mended(tmp_path, form, folder):
    expected = ids(StreamingDataset(form.write(tmp_path / "data", 30), tmp_path / "cache"))
    for path in (tmp_path / "cache" / folder).glob("*-*"):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 20] + b"\1" * (len(data) - len(data) // 20))
    assert ids(StreamingDataset(tmp_path / "data", tmp_path / "cache")) == expected


@pytest.mark.parametrize("kept", [0, 0.01, 0.3, 0.5])
def test_a_file_that_is_cut_off_is_named(tmp_path, form, kept):
    path = form.write(tmp_path, 60) / f"shard-001{form.suffix}"
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{path} is damaged"):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.parquet", "0.tar"], "both Parquet and tar files"),
        (["train/0.parquet", "test/0.parquet"], "several splits: train/0.parquet and test/0.parquet"),
        (["data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"], "several splits"),
        (["0.tar", "1.tar.xz"], "1.tar.xz has a compression that is not read"),
        (["0.parquet", "_delta_log/0.json"], "Delta Lake"),
    ],
)
def test_a_folder_that_is_not_one_dataset_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        StreamingDataset(tmp_path)


def test_what_other_tools_leave_in_a_folder_is_passed_over(tmp_path, form):
    form.write(tmp_path, 20)
    form.write(tmp_path / "_temporary", 20)
    (tmp_path / f"._shard-000{form.suffix}").write_bytes(b"resource fork")
    (tmp_path / "index.json").write_text('{"shardlist": []}')
    assert ids(StreamingDataset(tmp_path)) == list(range(20))
