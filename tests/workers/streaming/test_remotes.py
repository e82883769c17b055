"""What real servers and file systems do, and the simplest ones do not."""

import gzip

import fsspec
import pytest

from harness import make_job
from raywake import InputError
from raywake.streaming import StreamingDataset
from raywake.streaming.dataset import reader_of
from raywake.streaming.remote import open_remote
from shards import ids, served, write


def answer(handler, status, body=b"", **headers):
    handler.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(body)
    return True


def test_a_server_that_refuses_urllibs_name_is_read(tmp_path):
    write(tmp_path / "data", 20)
    with served(tmp_path / "data") as server:
        server.interfere = lambda handler, _: (
            "urllib" in handler.headers["User-Agent"] and answer(handler, 403)
        )
        assert ids(StreamingDataset(server.url, tmp_path / "cache")) == list(range(20))


@pytest.mark.parametrize("compression", [None, "gz"])
def test_files_that_are_stored_with_a_gzip_encoding_are_unpacked_once(tmp_path, compression):
    write(tmp_path / "data", 20, compression=compression)

    def encoded(handler, name):
        data = (tmp_path / "data" / name).read_bytes()
        body = data if name.endswith(".gz") else gzip.compress(data)
        return answer(
            handler, 200, body[: -cut or None] if "shard" in name else body, Content_Encoding="gzip"
        )

    with served(tmp_path / "data") as server:
        server.interfere, cut = encoded, 0
        assert ids(StreamingDataset(server.url, tmp_path / "cache")) == list(range(20))
        cut = 20
        with pytest.raises(InputError, match=r"shard\.00000\.mds\S* is damaged"):
            StreamingDataset(server.url, tmp_path / "other")[0]
        server.interfere = lambda handler, _: answer(handler, 206, b"x", Content_Encoding="gzip")
        with pytest.raises(InputError, match="stored with Content-Encoding: gzip"):
            open_remote(server.url, 60).open_ranges("a.parquet")


@pytest.mark.parametrize("as_on_the_hub", [False, True])
def test_a_rewritten_shard_is_fetched_again_where_files_have_no_time(tmp_path, monkeypatch, as_on_the_hub):
    memory = fsspec.filesystem("memory")
    info = type(memory).info

    def hub_info(self, path, **options):
        found = info(self, path, **options)
        return found | {"created": None, "blob_id": hash(self.cat_file(path))} if found["size"] else found

    if as_on_the_hub:
        monkeypatch.setattr(type(memory), "info", hub_info)
    for first in (10, 20):
        write(folder := tmp_path / str(first), 10, first=first, hashes=[])
        memory.pipe({f"/{tmp_path.name}/{path.name}": path.read_bytes() for path in folder.iterdir()})
        dataset = StreamingDataset(f"fsspec+memory:///{tmp_path.name}", tmp_path / "cache")
        assert ids(dataset) == list(range(first, first + 10))


def test_a_nodes_cache_limit_applies_where_the_run_sets_none(tmp_path, monkeypatch):
    write(tmp_path / "data", 10)

    def limit(*keys):
        with make_job(tmp_path / "run", "Regression", *keys).task_environment():
            return reader_of(StreamingDataset(tmp_path / "data", tmp_path / "cache")).cache_limit

    monkeypatch.setenv("RAYWAKE_CACHE_LIMIT", "2GiB")
    assert (limit(), limit("data.cache_limit=1MB")) == (2**31, 2**20)
    monkeypatch.setenv("RAYWAKE_CACHE_LIMIT", "much")
    with pytest.raises(InputError, match="RAYWAKE_CACHE_LIMIT must be a number of bytes"):
        limit()
