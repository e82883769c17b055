"""The cache under the rules in which NFS differs from a local disk. They are imitated: no NFS is mounted."""

import errno
import fcntl
import os
import uuid
from pathlib import Path

import pytest

from raywake.streaming import StreamingDataset
from raywake.streaming.cache.disk import Cache, entry_name
from raywake.streaming.cache.locks import Lock
from shards import EMPTY_BYTES, SAMPLE_BYTES, ids, write, write_parquet

NAME = entry_name("shard", "1")


@pytest.fixture(autouse=True)
def _as_on_nfs(monkeypatch):
    flock = fcntl.flock

    def as_byte_range_lock(descriptor, kind):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if (kind & fcntl.LOCK_EX and mode == os.O_RDONLY) or (kind & fcntl.LOCK_SH and mode == os.O_WRONLY):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, kind)

    def silly_rename(path):
        os.rename(path, Path(path).with_name(f".nfs{uuid.uuid4().hex}"))

    monkeypatch.setattr(fcntl, "flock", as_byte_range_lock)
    monkeypatch.setattr(os, "unlink", silly_rename)


@pytest.mark.parametrize("writer", [write, write_parquet])
def test_shards_are_fetched_and_evicted(tmp_path, writer):
    writer(tmp_path / "data", 90)
    dataset = StreamingDataset(tmp_path / "data", tmp_path / "cache", 3 * (EMPTY_BYTES + 10 * SAMPLE_BYTES))
    assert ids(dataset) == list(range(90))
    assert 0 < len(list(tmp_path.glob("cache/*/*.mds"))) < 9


def test_a_download_under_way_is_left_to_its_process(tmp_path):
    def chunks():
        assert Cache(tmp_path, None, 600).hold(NAME, 4, lambda: [b"else"], blocking=False) is None
        yield b"ours"

    assert Path(Cache(tmp_path, None, 600).hold(NAME, 4, chunks, blocking=True).path).read_bytes() == b"ours"


def test_a_download_that_was_taken_over_does_not_publish_the_others_unfinished_file(tmp_path):
    cache, others = Cache(tmp_path, None, 600), []

    def chunks():
        (part,) = tmp_path.glob("*/*.part")
        os.unlink(part)
        others.append(Lock(str(part), flags=os.O_RDWR | os.O_CREAT))
        yield b"ours"

    assert cache.hold(NAME, 4, chunks, blocking=False) is None
    assert (os.path.exists(cache.path(NAME)), others[0].is_there()) == (False, True)


def test_a_file_that_another_machine_has_deleted_is_gone(tmp_path, monkeypatch):
    held = Cache(tmp_path, None, 600).hold(NAME, 4, lambda: [b"ours"], blocking=True)

    def stale(descriptor):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", stale)
        assert not held.is_there()
