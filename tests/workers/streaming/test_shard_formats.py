"""Both MDS versions, against the original writers' files and the real mosaicml-streaming."""

import gzip
import hashlib
import json
import os
import pickle
import struct
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

from harness import SUPPORT
from raywake import InputError, RaywakeError
from raywake.data import Loader
from raywake.streaming import ShardWriter, StreamingDataset
from raywake.streaming.mds import index
from raywake.streaming.mds.compression import compress, decompress
from raywake.streaming.mds.hashes import HASHES
from shards import COLUMNS, FIXTURES, ids, picture, sample, summary, write

V1 = [
    *("v1_plain", "v1_gz", "v1_constant_size", "v1_sizes_under_128", "v1_sizes_over_65535"),
    *("v1_sizes_128_255", "v1_sizes_32768_65535", "v1_empty_first_shard"),
]
V2 = [
    *("v2_plain", "v2_no_size_limit", "v2_tokens", "v2_scalars", "v2_ndarray", "v2_ndarray_dtypes"),
    *("v2_str_numbers", "v2_json", "v2_images", "v2_image_lists", "v2_pkl", "v2_zstd", "v2_zstd_level"),
    *("v2_gz", "v2_bz2", "v2_br", "v2_snappy", "v2_hashes", "v2_hashes_plain", "v2_merged"),
]


@pytest.fixture
def fixtures(need):
    need(FIXTURES.is_dir(), "needs the MDS files from the original writers")
    return FIXTURES


def comparable(expected, found):
    """Without the hashes that `summary` cannot give."""
    if isinstance(expected, list):
        return [comparable(*pair) for pair in zip(expected, found, strict=True)]
    if not isinstance(expected, dict):
        return summary(expected)
    if "file_sha256" in expected:
        pixels = hashlib.sha256().hexdigest() if found.format == "JPEG" else expected["sha256"]
        return {"dtype": expected["dtype"], "shape": expected["shape"], "sha256": pixels}
    return (
        expected if "sha256" in expected else {key: comparable(expected[key], found[key]) for key in expected}
    )


@pytest.mark.parametrize("case", V1 + V2)
def test_reads_what_the_original_writers_wrote(fixtures, tmp_path, case):
    expected = list(map(json.loads, (fixtures / case / "expected.jsonl").read_text().splitlines()))
    for cache in (None, tmp_path):
        dataset = StreamingDataset(fixtures / case, cache, allow_pickle=True)
        samples = list(dataset)
        assert summary(samples) == comparable(expected, samples)
        assert summary(dataset[-1]) == summary(samples[-1])
    (batch,) = Loader(dataset, len(dataset), shuffle=False)
    for name, column in batch.items():
        values = column.numpy() if isinstance(column, torch.Tensor) else column
        assert summary(list(values)) == summary([item[name] for item in samples])


@pytest.mark.parametrize("case", [case for case in V2 if case != "v2_merged"])
def test_writes_the_same_bytes_as_the_original_writer(fixtures, tmp_path, case):
    theirs = json.loads((fixtures / case / "index.json").read_text())["shards"]
    columns = dict(zip(theirs[0]["column_names"], theirs[0]["column_encodings"], strict=True))
    # Another encoder need not give the same image file or pickle.
    as_stored = {
        name: bytes for name, how in columns.items() if any(map(how.__contains__, ("jp", "png", "pkl")))
    }
    options = {name: theirs[0][name] for name in ("compression", "hashes", "size_limit")}
    with ShardWriter(tmp_path / "ours", columns, **options) as writer:
        for item in StreamingDataset(fixtures / case, tmp_path / "theirs", decoders=as_stored):
            writer.write(item)
    list(StreamingDataset(tmp_path / "ours", tmp_path / "unpacked", decoders=as_stored))
    unpacked = [
        {path.read_bytes() for path in tmp_path.glob(f"{name}/*/*.mds")} for name in ("theirs", "unpacked")
    ]
    assert unpacked[0] == unpacked[1] != set()
    if not options["compression"] and theirs[0]["samples"]:
        assert (tmp_path / "ours/index.json").read_bytes() == (fixtures / case / "index.json").read_bytes()


@pytest.mark.parametrize(
    "case", ["v1_plain", "v1_gz", "v1_constant_size", "v1_sizes_under_128", "v1_sizes_over_65535"]
)
def test_writes_version_1_as_composer_does(fixtures, tmp_path, case):
    def files(folder):
        paths = (path for path in folder.iterdir() if path.name != "expected.jsonl")
        return {
            path.name: (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
            for path in paths
        }

    theirs, dataset = files(fixtures / case), StreamingDataset(fixtures / case)
    limit = 1 + max(len(data) for name, data in theirs.items() if name[0].isdigit())
    compression = "gz:1" if "gz" in case else None
    with ShardWriter(tmp_path, dataset.columns, compression, size_limit=limit, version=1) as writer:
        for item in dataset:
            writer.write(item)
    assert files(tmp_path) == theirs


def test_version_1_sizes_are_wide_enough_for_a_signed_reader_and_fields_have_decoders(tmp_path):
    with ShardWriter(tmp_path, {"text": "str", "n": "int"}, version=1) as writer:
        writer.write({"text": "a" * 176, "n": 1})
        writer.write({"text": "", "n": -2})
    assert struct.unpack_from("<ihh", (tmp_path / "index.mds").read_bytes(), 44) == (2, 200, 24)
    assert StreamingDataset(tmp_path)[1] == {"text": b"", "n": struct.pack("<q", -2)}
    dataset = StreamingDataset(tmp_path, decoders={"text": len, "n": "int"})
    assert list(dataset) == [{"text": 176, "n": 1}, {"text": 0, "n": -2}]
    with pytest.raises(InputError, match="no column m"):
        StreamingDataset(tmp_path, decoders={"m": len})


def every_encoding(number):
    image = Image.fromarray(np.random.default_rng(number).integers(256, size=(3, 5, 3), dtype=np.uint8))
    numbers = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
    return {
        **{"bytes": bytes(number), "str": "é" * number, "int": -number, "json": {"a": [number, None]}},
        **{name: np.dtype(name).type(number) for name in numbers if name != "float8"},
        **{"ndarray": np.ones((2, 300), np.float16), "ndarray:int16": np.arange(number + 1, dtype=np.int16)},
        **{"ndarray:uint8:2,3": np.full((2, 3), number, np.uint8), "pkl": {"n": (number,)}},
        **{"str_int": 10**30 + number, "str_float": 1e22, "str_decimal": Decimal("1.10")},
        **{"pil": image, "png": image, "jpeg": image, "list[pil]": [image] * number, "list[png]": [image]},
        **{"list[jpeg]": [image], "jpeg_array": [picture("red", form="JPEG")] * 2},
    }


MOSAIC = """
import json, sys, types
for name in ("vision", "text", "multimodal"):
    sys.modules[f"streaming.{name}"] = types.ModuleType(name)
sys.modules["raywake.streaming"] = types.SimpleNamespace(ShardWriter=None)
from streaming import StreamingDataset
from shards import summary
for folder, check in json.loads(sys.argv[1]):
    options = {"validate_hash": check, "allow_unsafe_types": True, "batch_size": 1}
    dataset = StreamingDataset(remote=folder, local=f"{folder}-local", **options)
    print(json.dumps([summary(dataset[number]) for number in range(len(dataset))]))
"""


@pytest.mark.slow
def test_mosaicml_streaming_reads_what_we_write(tmp_path, need):
    python = os.environ.get("PEERS_PYTHON")
    need(python, "needs PEERS_PYTHON: see benchmarks/install-peers")
    codecs = [None, "zstd", "zstd:12", "gz", "gz:0", "bz2", "br:5", "snappy"]
    samples = list(map(every_encoding, range(7)))
    cases = []
    for number, name in enumerate([None, *HASHES]):
        options = {
            "compression": codecs[number % len(codecs)],
            "hashes": [name] if name else None,
            "size_limit": "12kb",
        }
        folder = str(tmp_path / str(number))
        with ShardWriter(folder, {key: key for key in samples[0]}, metadata={"a": 1}, **options) as writer:
            for item in samples:
                writer.write(item)
        cases.append((folder, name or "xxh3_64"))
    environment = os.environ | {"PYTHONPATH": str(SUPPORT)}
    done = subprocess.run(
        [python, "-c", MOSAIC, json.dumps(cases)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    exact = [key for key in samples[0] if "jpeg" not in key]
    for (folder, _), line in zip(cases, done.stdout.splitlines(), strict=True):
        theirs = json.loads(line)
        assert theirs == summary(list(StreamingDataset(folder, tmp_path / "cache", allow_pickle=True)))
        assert [[item[key] for key in exact] for item in theirs] == summary(
            [[item[key] for key in exact] for item in samples]
        )


class Explosive:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_loaded_only_on_request(tmp_path, cli):
    with ShardWriter(tmp_path / "s", {"id": "int", "object": "pkl"}) as writer:
        writer.write({"id": 1, "object": pickle.dumps(Explosive(tmp_path / "ran"))})
    with pytest.raises(InputError, match=r"index\.json: The column object is pickled.*allow_pickle=True"):
        StreamingDataset(tmp_path / "s")
    assert StreamingDataset(tmp_path / "s", columns=["id"])[0] == {"id": 1}
    assert [cli("shard", command, tmp_path / "s")[0] for command in ("cat", "info", "verify")] == [2, 0, 0]
    assert not (tmp_path / "ran").exists()
    StreamingDataset(tmp_path / "s", allow_pickle=True)[0]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_an_empty_dataset_opens(tmp_path, version):
    dataset = StreamingDataset(write(tmp_path, 0, version=version))
    assert (len(dataset), list(dataset), list(Loader(dataset, 4))) == (0, [], [])
    with pytest.raises(IndexError):
        dataset[0]


def test_shards_are_stored_as_they_fill_and_the_index_never_after_an_exception(tmp_path):
    def fail():
        with ShardWriter(tmp_path, COLUMNS, size_limit=1000) as writer:
            for number in range(100):
                writer.write(sample(number))
            assert len(list(tmp_path.glob("shard.*"))) >= 15
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= 1000
    with pytest.raises(InputError, match=r"no .*index\.json"):
        StreamingDataset(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert ids(StreamingDataset(write(tmp_path, 3))) == [0, 1, 2]
    assert sorted(os.listdir(tmp_path)) == ["index.json", "notes.txt", "shard.00000.mds"]
    with pytest.raises(InputError, match="already holds a dataset"):
        write(tmp_path, 5)


def test_a_failed_upload_leaves_no_index_even_if_the_error_is_caught(tmp_path):
    writer = ShardWriter(tmp_path, COLUMNS, size_limit=1000)
    for number in range(6):
        writer.write(sample(number))
    (tmp_path / "shard.00001.mds").mkdir()
    with pytest.raises(IsADirectoryError):
        writer.close()
    with pytest.raises(RaywakeError, match="has failed"):
        writer.close()
    assert not (tmp_path / "index.json").exists()


@pytest.mark.parametrize(
    ("encoding", "value"),
    [
        *[("int", 1.5), ("int", 2**63), ("uint8", 256), ("uint8", -1), ("float16", 1e9), ("float32", None)],
        *[("str", 5), ("bytes", "text"), ("int", b"short"), ("json", {1j}), ("png", np.ones((2, 2)))],
        *[
            ("ndarray:int32:2", [1, 2, 3]),
            ("ndarray:int32", [0.5]),
            ("ndarray", [True]),
            ("str_decimal", "x"),
        ],
    ],
    ids=str,
)
def test_a_value_that_would_change_is_refused(tmp_path, encoding, value):
    with ShardWriter(tmp_path, {"a": encoding}) as writer:
        with pytest.raises(InputError, match=f"sample 0: the column a is {encoding}"):
            writer.write({"a": value})
        with pytest.raises(InputError, match=r"expected the columns \['a'\]; got \['b'\]"):
            writer.write({"b": value})
    assert len(StreamingDataset(tmp_path)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_limit": "4GB"}, "under 4 GiB"),
        ({"size_limit": "big"}, "size_limit must be"),
        ({"compression": "zst"}, "Did you mean zstd"),
        ({"compression": "zstd:99"}, "levels 1 to 22"),
        ({"compression": "zstd", "version": 1}, "no compression but gz"),
        ({"hashes": ["sha2"]}, "no hash sha2"),
        ({"columns": {"a": "bool"}}, "Column a: there is no encoding bool"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        ShardWriter(tmp_path / "out", **{"columns": COLUMNS} | options)
    assert not (tmp_path / "out").exists()


def test_offsets_never_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MOST_BYTES", 1000)  # for 4 GiB
    with ShardWriter(tmp_path, {"a": "bytes"}, size_limit=None) as writer:
        with pytest.raises(InputError, match="under 4 GiB"):
            writer.write({"a": bytes(900)})
        for _ in range(3):
            writer.write({"a": bytes(300)})
    assert len(list(tmp_path.glob("shard.*"))) == 2
    assert list(StreamingDataset(tmp_path)) == [{"a": bytes(300)}] * 3


@pytest.mark.slow
def test_shards_need_neither_torch_nor_ray_and_the_loader_only_torch():
    code = (
        "import sys, raywake.streaming; assert 'torch' not in sys.modules; from raywake.data import Loader; "
        "assert not {'ray', 'pydantic', 'omegaconf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("codec", ["zstd", "gz", "bz2", "br", "snappy"])
@pytest.mark.parametrize("declared", [999, 1001])
def test_a_shard_must_decompress_to_exactly_the_size_in_the_index(codec, declared):
    compressed = bytes(compress(bytes(1000), codec))
    with pytest.raises(ValueError, match="does not unpack"):
        list(decompress(iter([compressed]), codec, declared))
