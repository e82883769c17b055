"""Reading through the cache: real servers, several processes, kills, and what can be wrong with a remote."""

import gzip
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from harness import PROCESSES
from raywake import InputError, RaywakeError
from raywake.data import Loader
from raywake.streaming import StreamingDataset
from raywake.streaming.cache.disk import Cache, entry_name
from shards import (
    EMPTY_BYTES,
    SAMPLE_BYTES,
    batch_ids,
    cached_bytes,
    edit_index,
    flat,
    flip,
    ids,
    served,
    write,
)

SHARD = EMPTY_BYTES + 50 * SAMPLE_BYTES


@pytest.fixture
def server(tmp_path):
    with served(tmp_path / "remote") as running:
        yield running


def eventually(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def read_all(location, cache, limit, results=None, seed=0, timeout=60):
    dataset = StreamingDataset(location, cache, limit, timeout=timeout)
    found = sorted(flat(batch_ids(Loader(dataset, 8, seed=seed, lanes=1, window=50))))
    return found if results is None else results.put(found)


def test_any_sample_fetches_just_its_shard_and_a_local_directory_is_read_in_place(tmp_path, server):
    write(tmp_path / "remote/a b", 95, compression="zstd")
    dataset = StreamingDataset(f"{server.url}/a b/?token=secret", tmp_path / "cache")
    assert (len(dataset), dataset[57]["id"], dataset[-1]["text"]) == (95, 57, f"{94:0100}")
    assert sorted(server.gets) == ["index.json", "shard.00005.mds.zstd", "shard.00009.mds.zstd"]
    assert ids(pickle.loads(pickle.dumps(dataset))) == list(range(95))
    assert server.shard_gets() == [1] * 10
    assert server.gets["index.json"] == 1

    before = sorted(write(tmp_path / "local", 25).iterdir()), cached_bytes(tmp_path / "cache")
    assert ids(StreamingDataset(tmp_path / "local")) == list(range(25))
    assert (sorted((tmp_path / "local").iterdir()), cached_bytes(tmp_path / "cache")) == before


def test_a_directory_that_mosaic_has_unpacked_is_read(tmp_path):
    compressed = write(tmp_path / "s", 5, compression="gz") / "shard.00000.mds.gz"
    compressed.with_suffix("").write_bytes(gzip.decompress(compressed.read_bytes()))
    compressed.unlink()
    assert ids(StreamingDataset(tmp_path / "s")) == list(range(5))


def test_shards_are_fetched_ahead_of_the_loop(tmp_path, server):
    write(tmp_path / "remote", 1000, 50)
    loader = Loader(StreamingDataset(server.url, tmp_path / "cache"), 10, lanes=2, window=100)
    batches = iter(loader)
    for _ in range(15):  # of the 20 that the first windows give
        next(batches)
    eventually(lambda: len(server.shard_gets()) == 8 and loader.prefetch_depth > 10)
    assert len(list(batches)) == 85
    assert server.shard_gets() == [1] * 20
    assert loader.wait_seconds > 0


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_each_node_fetches_little_more_than_its_share(tmp_path, server, nodes):
    write(tmp_path / "remote", 3203, 20)
    for rank in range(8):
        dataset = StreamingDataset(server.url, tmp_path / f"node{rank * nodes // 8}")
        list(Loader(dataset, 64, rank=rank, world_size=8))
    shares = [len(list(tmp_path.glob(f"node{node}/*/*.mds"))) for node in range(nodes)]
    assert max(shares) <= 161 / nodes + 4
    assert sum(server.shard_gets()) == sum(shares)  # once on a node


@pytest.mark.slow
def test_processes_and_datasets_share_a_cache(tmp_path, server):
    write(tmp_path / "remote", 1000, 50, compression="gz:1")
    server.interfere = lambda handler, name: time.sleep(0.03)
    results = PROCESSES.Queue()
    place = server.url, tmp_path / "cache", None
    jobs = [PROCESSES.Process(target=read_all, args=(*place, results)) for _ in range(3)]
    for job in jobs:
        job.start()
    twins = [StreamingDataset(*place) for _ in range(2)]
    assert [(a["id"], b["id"]) for a, b in zip(*twins, strict=True)] == [(n, n) for n in range(1000)]
    assert [results.get(timeout=120) for _ in jobs] == [list(range(1000))] * 3
    assert server.shard_gets() == [1] * 20


@pytest.fixture
def watched(tmp_path):
    """The cache's sizes, as often as they can be looked at."""
    sizes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.001):
            sizes.append(cached_bytes(tmp_path / "cache"))

    thread = threading.Thread(target=watch)
    thread.start()
    yield sizes
    done.set()
    thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_small_cache_holds_and_shards_are_not_fetched_again_and_again(tmp_path, server, watched, workers):
    write(tmp_path / "remote", 1990, 50)
    dataset = StreamingDataset(server.url, tmp_path / "cache", 6 * SHARD)
    loader = Loader(dataset, 8, lanes=2, window=50, num_workers=workers, persistent_workers=True)
    for _ in range(2):
        server.gets.clear()
        assert sorted(flat(batch_ids(loader))) == list(range(1990))
        assert sum(server.shard_gets()) <= 60  # of 40, and of some 500 if each batch fetched its own
    assert 4 * SHARD < max(watched) <= 6 * SHARD


def test_jobs_that_together_need_more_than_the_limit_still_finish_within_it(tmp_path, server, watched):
    write(tmp_path / "remote", 1000, 50)
    results = PROCESSES.Queue()
    for seed in range(3):
        PROCESSES.Process(
            target=read_all, args=(server.url, tmp_path / "cache", 3 * SHARD, results, seed)
        ).start()
    assert [results.get(timeout=120) for _ in range(3)] == [list(range(1000))] * 3
    assert max(watched) <= 3 * SHARD


def test_one_shard_of_room_is_enough_for_stored_order_and_less_is_refused(tmp_path, server):
    write(tmp_path / "remote", 500, 50)
    assert ids(StreamingDataset(server.url, tmp_path / "cache")) == list(range(500))
    dataset = StreamingDataset(server.url, tmp_path / "cache", SHARD)
    assert cached_bytes(tmp_path / "cache") <= SHARD
    server.gets.clear()
    assert flat(batch_ids(Loader(dataset, 8, shuffle=False))) == ids(dataset) == list(range(500))
    assert sum(server.shard_gets()) <= 40  # two passes over 10 shards
    with pytest.raises(InputError, match=r"shard\.00000\.mds alone takes \d+\. Raise it to at least 6\.7KB"):
        StreamingDataset(server.url, tmp_path / "cache", "6kb")


def test_the_refusal_of_a_small_cache_names_what_would_fit(tmp_path):
    def loader(limit, **settings):
        return Loader(StreamingDataset(tmp_path / "s", tmp_path / "cache", limit), 32, **settings)

    write(tmp_path / "s", 5000, 50)
    with pytest.raises(InputError, match=r"needs (\S+B)\. .* lanes=(\d+) and window=(\d+)") as refusal:
        loader(8 * SHARD)
    words = str(refusal.value).rstrip(".").replace("=", " ").split()
    assert len(loader(words[words.index("needs") + 1].rstrip("."))) == 157
    assert len(list(loader(8 * SHARD, lanes=int(words[-4]), window=int(words[-1])))) == 157


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_reader_that_dies_or_freezes_in_mid_download_blocks_nobody(tmp_path, server, ending):
    write(tmp_path / "remote", 500, 50)
    halfway, over = threading.Event(), threading.Event()

    def stall_halfway(handler, name):
        if "shard" not in name:
            return False
        handler.send_half()
        halfway.set()
        over.wait()
        return True

    server.interfere = stall_halfway
    place = server.url, tmp_path / "cache", 3 * SHARD
    victim = PROCESSES.Process(target=read_all, args=place)
    victim.start()
    try:
        assert halfway.wait(60)
        time.sleep(0.3)  # for each of its threads to be waiting on the network
        os.kill(victim.pid, ending)
        assert list(tmp_path.glob("cache/*/*.part"))
        server.interfere = lambda handler, name: False
        assert read_all(*place, timeout=1 if ending == signal.SIGSTOP else 600) == list(range(500))
    finally:
        victim.kill()
        over.set()
    eventually(lambda: not list(tmp_path.glob("cache/*/*.part")))  # the look-ahead may be ending a download


def test_the_look_ahead_does_not_queue_behind_a_download(tmp_path):
    cache, found = Cache(tmp_path, None, stall_seconds=1), []
    name = entry_name("address", "version")

    def chunks():
        found.append(cache.hold(name, 3, lambda: [b"two"], blocking=False))
        yield b"one"

    cache.hold(name, 3, chunks, blocking=True).close()
    assert (found, Path(cache.path(name)).read_bytes()) == ([None], b"one")


@pytest.mark.parametrize("limit", [None, 3000])
def test_filling_the_cache_lists_each_file_a_few_times_and_evicts_the_oldest(tmp_path, monkeypatch, limit):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: [listed.append(1) or item for item in scandir(path)])
    caches = [Cache(tmp_path, limit, stall_seconds=60) for _ in range(2)]  # as of two processes
    names = [entry_name(str(number), "") for number in range(1200)]
    for number, name in enumerate(names):
        caches[number % 2].hold(name, 10, lambda: [bytes(10)], blocking=True).close()
        os.utime(caches[0].path(name), (number, number))
    monkeypatch.undo()
    assert len(listed) < 30 * len(names)  # a listing at each fetch would make it 260 or 600 times
    assert {path.stem for path in tmp_path.glob("*/*.mds")} == set(names[-300:] if limit else names)


def test_a_process_exits_cleanly_while_shards_are_on_their_way(tmp_path):
    write(tmp_path / "s", 100_000, 5000, compression="bz2")
    code = "import sys, raywake.streaming as s; next(rows := iter(s.StreamingDataset(*sys.argv[1:])))"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "s", tmp_path / "cache"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("hashes", [None, []], ids=["hashed", "bare"])
@pytest.mark.parametrize("place", ["directory", "http", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_rewritten_remote_is_noticed(request, tmp_path, server, place, hashes):
    target = request.getfixturevalue("s3").uri if place == "s3" else tmp_path / "remote"
    for first in (0, 100):
        write(target, 15, first=first, hashes=hashes, overwrite=True)
        dataset = StreamingDataset(server.url if place == "http" else target, tmp_path / "cache")
        assert ids(dataset) == list(range(first, first + 15))
    assert len(list(tmp_path.glob("cache/*/*.mds"))) == 2


def test_a_server_that_allows_only_get_is_read_without_hashes(tmp_path, server, monkeypatch):
    write(tmp_path / "remote", 15, hashes=[])
    monkeypatch.setattr(server.RequestHandlerClass.func, "do_HEAD", lambda handler: handler.send_error(403))
    assert ids(StreamingDataset(server.url, tmp_path / "cache")) == list(range(15))


def test_s3_with_loader_workers_and_an_outage(tmp_path, s3):
    write(s3.uri, 200, 20, compression="zstd")
    failures = iter(range(8))
    s3.fails = lambda method, path: "shard" in path and next(failures, None) is not None
    loader = Loader(StreamingDataset(s3.uri, tmp_path), 16, num_workers=2)
    assert sorted(flat(batch_ids(loader))) == list(range(200))
    assert next(failures, None) is None


def test_a_download_is_tried_again_after_errors_cuts_and_silence(tmp_path, server):
    write(tmp_path / "remote", 10, compression="zstd")
    faults = [lambda h: h.send_error(503), lambda h: h.send_half(), lambda h: time.sleep(3), lambda h: None]

    def next_fault(handler, name):
        if "shard" not in name or not faults:
            return False
        faults.pop()(handler)
        return True

    server.interfere = next_fault
    assert StreamingDataset(server.url, tmp_path / "cache", timeout=1)[3]["id"] == 3
    assert not faults
    faults += [lambda h: h.send_error(503)] * 100
    with pytest.raises(
        RaywakeError, match=r"Cannot read http://\S+/shard\.00000\.mds\.zstd: .*HTTP 503"
    ) as error:
        StreamingDataset(f"{server.url}?key=secret", tmp_path / "other", retry_seconds=0.2)[0]
    assert "secret" not in str(error.value)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"more"),
    "altered": lambda path: flip(path, path.stat().st_size * 3 // 4),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("way", ["in place", "http", "zstd", "gz", "bz2", "br", "snappy", "v1", "workers"])
def test_a_bad_shard_is_named(tmp_path, server, cli, way, damage):
    codec = way if way in ("zstd", "gz", "bz2", "br", "snappy") else None
    options = {"version": 1, "compression": "gz"} if way == "v1" else {"compression": codec}
    path = sorted(write(tmp_path / "remote", 30, **options).glob("*0*"))[1]
    DAMAGE[damage](path)
    location = server.url if way == "http" else tmp_path / "remote"
    dataset = StreamingDataset(location)
    with pytest.raises(InputError, match=path.name):
        list(Loader(dataset, 4, num_workers=2 if way == "workers" else 0))
    if (way, damage) == ("workers", "altered"):
        with pytest.raises(InputError, match=path.name):
            list(DataLoader(dataset, 4, num_workers=1))
    status, out, err = cli("shard", "verify", location)
    assert (status, out, path.name in err) == (2, "", True)


@pytest.mark.parametrize(
    ("at", "message"), [(0, "does not hold the 10"), (8, "sample 0"), (-128, "sample 9")]
)
def test_damage_to_the_layout_shows_without_a_hash(tmp_path, at, message):
    flip(write(tmp_path, 10, hashes=[]) / "shard.00000.mds", at)
    with pytest.raises(InputError, match=f"shard.00000.mds.*{message}|{message} of .*shard.00000.mds"):
        list(Loader(StreamingDataset(tmp_path), 10, shuffle=False))


def test_a_cached_file_that_was_cut_short_is_fetched_again(tmp_path):
    list(StreamingDataset(write(tmp_path / "s", 10), tmp_path / "cache"))
    next(tmp_path.glob("cache/*/*.mds")).write_bytes(b"")
    assert ids(StreamingDataset(tmp_path / "s", tmp_path / "cache")) == list(range(10))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("basename", name) for name in ("../x.mds", "/etc/passwd", "a/../../x", "..\\x", "", 5)],
        *[("bytes", size) for size in (-1, 0, 2**40, 10, "12", 1.5)],
        *[("samples", count) for count in (-1, 10**12, None, True)],
        *[("format", "csv"), ("compression", "lz77"), ("column_sizes", [8, None, 10**9]), ("raw_data", None)],
        *[("column_names", ["a"]), ("column_encodings", ["int", "str", "eval"])],
    ],
    ids=str,
)
def test_an_index_that_cannot_be_true_is_refused(tmp_path, key, value):
    def change(index):
        entry = index["shards"][0]
        (entry["raw_data"] if key in ("basename", "bytes") else entry)[key] = value

    edit_index(write(tmp_path, 10), change)
    with pytest.raises(InputError, match=r"index\.json is not a sound MDS index"):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_any_cut_or_altered_index_is_refused_or_harmless(tmp_path, version):
    path = next(write(tmp_path, 3, version=version).glob("index.*"))
    valid = path.read_bytes()
    refused = 0
    for at in range(len(valid)):
        for data in (valid[:at], valid[:at] + b"\x7f" + valid[at + 1 :]):
            path.write_bytes(data)
            try:
                assert len(list(StreamingDataset(tmp_path))) == 3
            except InputError:
                refused += 1
    assert refused > len(valid)


def test_a_missing_index_is_named(tmp_path, server, s3):
    for location in (tmp_path / "none", server.url, s3.uri):
        with pytest.raises(InputError, match=f"There is no {location}/index.json"):
            StreamingDataset(location)


@pytest.mark.parametrize("hashes", [["xxh64"], []])
def test_a_damaged_copy_in_the_cache_is_fetched_again(tmp_path, hashes):
    write(tmp_path / "remote", 10, hashes=hashes)
    assert ids(StreamingDataset(tmp_path / "remote", tmp_path / "cache")) == list(range(10))
    (copy,) = (tmp_path / "cache").glob("*/*.mds")
    copy.write_bytes(copy.read_bytes()[:-300] + bytes(300))
    if not hashes:
        with pytest.raises(InputError, match="Cannot read sample"):
            ids(StreamingDataset(tmp_path / "remote", tmp_path / "cache"))
    assert ids(StreamingDataset(tmp_path / "remote", tmp_path / "cache")) == list(range(10))
