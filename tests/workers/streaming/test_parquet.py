"""Parquet in place gives the values that pyarrow reads."""

import datetime
import io
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from pydantic import BaseModel

import raywake
from harness import train
from raywake import InputError
from raywake.data import Loader
from raywake.data.ingest.discovery import Inputs
from raywake.streaming import StreamingDataset
from raywake.streaming.parquet import fetcher
from shards import FIXTURES, cached_bytes, flip, picture, served, write_parquet

OTHERS_FILES = FIXTURES.parents[1] / "cases/data/files"
COLUMNS = {
    "id": pa.array([2**62 + 1, 2**62 + 2, 2**62 + 3]),
    "unsigned": pa.array([2**64 - 1, 0, 1], pa.uint64()),
    "half": pa.array(np.array([0.5, 1.5, 2], np.float16)),
    "flag": pa.array([True, False, True]),
    "text": pa.array(["é", "", "a\0b"]),
    "large": pa.array([b"\xff", b"", b"x"], pa.large_binary()),
    "category": pa.array(["a", "b", "a"]).dictionary_encode(),
    "tokens": pa.array([[1, 2], [], [3]], pa.list_(pa.int16())),
    "large tokens": pa.array([[1.5], [2.5], []], pa.large_list(pa.float32())),
    "holes": pa.array([[1, None], [2**60 + 1, 3], []]),
    "chat": pa.array([[{"role": "user", "turn": 1}], [], [{"role": None, "turn": None}]]),
    "a.b": pa.array([{"box": [1, 2]}, {"box": None}, {"box": []}]),
    "map": pa.array([[("k", 1)], [], [("k", None)]], pa.map_(pa.string(), pa.int8())),
    "when": pa.array([1, 2, 10**15], pa.timestamp("us", "Europe/Berlin")),
    "day": pa.array([datetime.date(2020, 2, 29)] * 3),
    "price": pa.array([Decimal("1.10"), Decimal("-0.01"), Decimal("12345678901234567890.12")]),
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def batched_rows(dataset, size):
    batches = map(plain, Loader(dataset, size, shuffle=False))
    return [
        dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)
    ]


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, None, 1, 2, 2, None]], ids=["full", "with nulls"])
@pytest.mark.parametrize("batch_bytes", [1, 2**20])
def test_every_type_comes_through(tmp_path, monkeypatch, rows, batch_bytes):
    monkeypatch.setattr(fetcher, "BATCH_BYTES", batch_bytes)
    table = pa.table(COLUMNS).take(pa.array(rows))
    pq.write_table(table, tmp_path / "all.parquet", row_group_size=4)
    dataset = StreamingDataset(tmp_path / "all.parquet")
    assert list(map(plain, dataset)) == table.to_pylist()
    assert batched_rows(dataset, 1) == batched_rows(dataset, 3) == table.to_pylist()
    assert (dataset[0]["tokens"].dtype, dataset[0]["half"].dtype) == (np.int16, np.float16)


@pytest.mark.parametrize(
    "name",
    ["alltypes_plain", "list_columns", "nullable.impala", "delta_encoding_optional_column"],
)
def test_other_writers_files(need, name):
    need(OTHERS_FILES.is_dir(), "needs the files of apache/parquet-testing")
    path = OTHERS_FILES / f"{name}.parquet"
    assert list(map(plain, StreamingDataset(path))) == pq.read_table(path).to_pylist()


def test_lists_of_one_length_and_tensors_make_one_tensor(tmp_path):
    values = np.arange(24, dtype=np.int32).reshape(4, 2, 3)
    columns = {
        "list": pa.array(list(values.reshape(4, 6))),
        "fixed": pa.FixedSizeListArray.from_arrays(values.ravel(), 6),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(values),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=3)
    for options in ({}, {"transform": dict}):
        (batch,) = Loader(StreamingDataset(tmp_path, **options), 4, shuffle=False)
        expected = {name: torch.from_numpy(values).reshape(4, 6) for name in columns}
        torch.testing.assert_close(batch, expected | {"tensor": torch.from_numpy(values)})


def test_partition_folders_give_columns(tmp_path):
    table = pa.table({"id": [1, 2, 3], "year": [2023, 2024, 2024], "place": ["a/b", None, "c d"]})
    pq.write_to_dataset(table, tmp_path / "data", partition_cols=["year", "place"])
    assert sorted(map(plain, StreamingDataset(tmp_path / "data")), key=str) == table.to_pylist()
    assert [row["year"] for row in StreamingDataset(tmp_path / "data", columns=["year"])] == [
        2023,
        2024,
        2024,
    ]
    assert [row["year"] for row in StreamingDataset(f"{tmp_path}/data/year=*4")] == [2024, 2024]


def test_files_with_other_columns_and_types_are_joined_without_loss(tmp_path):
    def save(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")

    save("a", id=pa.array([1], pa.int32()), note=[None])
    save("b", note=["late"], id=[2**60 + 1], extra=[[1.5]])
    assert list(map(plain, StreamingDataset(tmp_path))) == [
        {"id": 1, "note": None, "extra": None},
        {"id": 2**60 + 1, "note": "late", "extra": [1.5]},
    ]
    save("c", id=[0.5])
    with pytest.raises(InputError, match=r"id is int64 in row group 0 of \S+b\.parquet, and does not fit"):
        list(StreamingDataset(tmp_path))
    save("c", id=["seven"])
    with pytest.raises(InputError, match=r"columns of c\.parquet do not go with those of a\.parquet"):
        StreamingDataset(tmp_path)


def test_the_images_and_classes_of_hugging_face(tmp_path):
    exif = Image.Exif()
    exif[274] = 6  # to be turned by a quarter
    Image.new("RGB", (800, 400)).save(photo := io.BytesIO(), "JPEG", exif=exif)
    files = [{"bytes": photo.getvalue(), "path": "a.jpg"}, None, {"bytes": None, "path": "c.jpg"}]
    features = {"image": {"_type": "Image"}, "label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    table = pa.table(
        {"image": files, "label": [1, 0, 0], "icon": [picture("red")] * 3, "meta": ['{"a": 1}'] * 3},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = StreamingDataset(tmp_path, decoders={"icon": "png", "meta": "json"})
    assert (dataset[0]["image"].size, dataset[1]["image"]) == ((400, 800), None)
    assert (dataset[0]["icon"].getpixel((0, 0)), dataset[0]["meta"]) == ((255, 0, 0), {"a": 1})
    assert dataset.metadata == {"classes": ["cat", "dog"]}
    assert StreamingDataset(tmp_path, min_image_size=90)[0]["image"].size == (100, 200)
    assert StreamingDataset(tmp_path, decoders={"image": "bytes"})[0]["image"] == photo.getvalue()
    with pytest.raises(InputError, match=r"sample 2 of row group 0 of \S+a\.parquet.*only the path c\.jpg"):
        dataset[2]
    with pytest.raises(InputError, match="label is int64, not bytes or text"):
        StreamingDataset(tmp_path, decoders={"label": "json"})


def test_a_row_group_that_is_larger_than_its_footer_says_keeps_the_limit(tmp_path):
    texts = [f"{number // 100}" * 1000 for number in range(1000)]  # a dictionary stores each once
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=100)
    dataset = StreamingDataset(tmp_path / "a.parquet", tmp_path / "cache", 250_000)
    for sample, text in zip(dataset, texts, strict=True):
        assert sample["text"] == text
        assert cached_bytes(tmp_path / "cache") <= 250_008
    with pytest.raises(InputError, match=r"cache_limit is 50000 bytes, but \S+a\.parquet alone takes"):
        StreamingDataset(tmp_path / "a.parquet", tmp_path / "small", 50_000)[0]


def test_a_bad_page_is_named_at_once(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(1000)}), path, write_page_checksum=True)
    flip(path, 500)
    with pytest.raises(InputError, match=r"a\.parquet is damaged: .*CRC"):
        StreamingDataset(path, retry_seconds=600)[0]


def test_a_server_without_ranges_is_named(tmp_path):
    with served(write_parquet(tmp_path, 10)) as server:
        server.has_ranges = False
        with pytest.raises(InputError, match="does not answer range requests"):
            StreamingDataset(f"{server.url}/shard-000.parquet")


@pytest.mark.slow
def test_a_large_row_group_is_never_in_memory(tmp_path):
    values = np.random.default_rng(0).integers(2**31, size=(100_000, 1024), dtype=np.int32)  # 400 MB
    column = pa.FixedSizeListArray.from_arrays(values.ravel(), 1024)
    options = {"row_group_size": len(values), "compression": None, "use_dictionary": False}
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet", **options)
    code = """import sys, pyarrow, raywake.streaming as s
print(s.StreamingDataset(*sys.argv[1:])[-5]["x"].sum(), pyarrow.default_memory_pool().max_memory())"""
    arguments = [sys.executable, "-c", code, tmp_path / "a.parquet", tmp_path / "cache"]
    total, peak = map(int, subprocess.check_output(arguments).split())
    assert total == values[-5].sum()
    assert peak < values.nbytes / 4


def write_labels(path, names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    table = pa.table(
        {"id": [0], "label": [1]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pq.write_table(table, path)


def test_files_that_number_their_classes_differently_are_refused(tmp_path):
    write_labels(tmp_path / "a.parquet", ["cat", "dog"])
    write_labels(tmp_path / "b.parquet", ["cat", "dog", "eel"])
    assert StreamingDataset(tmp_path).metadata["classes"] == ["cat", "dog", "eel"]
    assert Inputs.find([tmp_path]).classes == ["cat", "dog", "eel"]
    write_labels(tmp_path / "c.parquet", ["dog", "cat"])
    readers = (
        lambda: StreamingDataset(tmp_path),
        lambda: StreamingDataset([tmp_path / "b.parquet", tmp_path / "c.parquet"]),
        lambda: Inputs.find([tmp_path]).classes,
    )
    for read in readers:
        with pytest.raises(
            InputError, match=r"0 stands for 'cat' in \S*b.parquet, and for 'dog' in \S*c.parquet"
        ):
            read()
    assert len(StreamingDataset(tmp_path, columns=["id"])) == 3


def test_a_rewrite_that_keeps_the_footer_never_gives_old_and_new_rows(tmp_path):
    def write(labels):
        pq.write_table(pa.table({"label": labels}), tmp_path / "a.parquet", row_group_size=2)

    write([0, 1, 0, 1])
    dataset = StreamingDataset(tmp_path)
    assert dataset[0] == {"label": 0}
    write([1, 0, 1, 0])
    with pytest.raises(InputError, match=r"a\.parquet has changed since"):
        dataset[2]


def test_every_usual_name_of_a_parquet_file_is_read(tmp_path):
    names = ["000000_0", "C.PARQUET", "a.parquet", "b.parquet.gzip", "d.parq"]
    for number, name in enumerate(names):
        pq.write_table(pa.table({"id": [number]}), tmp_path / name)
    (tmp_path / "a.parquet.sha256").write_text("0")
    assert [row["id"] for row in StreamingDataset(tmp_path)] == list(range(5))
    assert [source.name for source in Inputs.find([tmp_path]).sources] == names


def test_a_column_may_be_categorical_in_some_files_only(tmp_path):
    pq.write_table(pa.table({"kind": pa.array(["a", "b"]).dictionary_encode()}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"kind": ["c"]}), tmp_path / "1.parquet")
    assert [row["kind"] for row in StreamingDataset(tmp_path)] == ["a", "b", "c"]


class FromLabels(raywake.Task):
    class Config(BaseModel):
        file: str

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return StreamingDataset(self.config.file, columns=["label"]) if split == "train" else None

    def loss(self, model, batch):
        return model(batch["label"][:, None].float()).square().mean()


@pytest.mark.parametrize("padding", [0, 2**17])
def test_a_resume_notices_a_rewrite_that_keeps_the_footer(tmp_path, padding):
    def write(labels):
        table = pa.table({"label": labels, "padding": [b"x" * padding] * 4})
        pq.write_table(table, tmp_path / "a.parquet", compression="none")

    def resume(steps):
        keys = f"task.file={tmp_path}/a.parquet", f"train.max_steps={steps}"
        return train(tmp_path / "run", "test_parquet:FromLabels", *keys)

    write([0, 1, 0, 1])
    resume(1)
    assert "rewritten" not in resume(2).notes
    write([0, 1, 1, 0])
    if padding:  # the labels are not among the last bytes
        assert "have been copied or rewritten" in resume(3).notes
    else:
        with pytest.raises(InputError, match="files have other contents"):
            resume(3)
