"""Every value and column of a table comes through `shard write`, `read_files` and `ShardWriter` as it was."""

import json
from datetime import date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raywake import InputError
from raywake.data import read_files
from raywake.data.collate import collate
from raywake.data.ingest import discovery
from raywake.data.ingest.column_type import ColumnType
from raywake.data.ingest.parquet_tables import ParquetTables
from raywake.data.ingest.ray_materialize import StoredRows, write_rows
from raywake.data.ingest.readers import RowReader
from raywake.data.ingest.schema import Conversion
from raywake.data.sampling.partition import even_partition
from raywake.data.sources.ray_data import RayDataSource, RowStream
from raywake.distributed import Ranks
from raywake.storage.path import StoragePath
from raywake.streaming import ShardWriter, StreamingDataset
from raywake.streaming.mds.encodings import find_encoding
from raywake.streaming.mds.packing import ShardEncoder

BIG = 2**60 + 1


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def converted(*paths, options=()):
    """What `shard write` would decide, and its samples."""
    conversion = Conversion.of(inputs := discovery.Inputs.find(paths), options)
    encoder = ShardEncoder.of(conversion.columns)
    records = [record for part in inputs.parts() for record in conversion.records(encoder, part)]
    layout = encoder.columns
    return conversion, [
        {
            name: plain(find_encoding(conversion.columns[name]).decode(data))
            for name, data in zip(layout.names, layout.split(memoryview(record)), strict=True)
        }
        for record in records
    ]


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


NUMBERS = st.sampled_from([0, -1, 0.5, 1e300, BIG, -BIG, 2**63 + 1, 2**70])
VALUES = st.recursive(
    NUMBERS | st.sampled_from([None, True, "", "é", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(VALUES, min_size=1, max_size=3) | st.lists(st.lists(NUMBERS, max_size=2), min_size=1, max_size=3)
)
def test_the_chosen_encoding_and_arrow_type_hold_every_json_value(values):
    column = ColumnType.of(values[:1])
    column.add(ColumnType.of(values[1:]))
    encoding = find_encoding(column.encoding())
    results = [[plain(encoding.decode(memoryview(encoding.encode(value)))) for value in values]]
    if (kind := column.arrow_type()) is not None:
        results.append(pa.array(values, kind).to_pylist())
    for result in results:
        assert result == values
        assert repr(result).count("True") == repr(values).count("True")


@pytest.mark.parametrize("part_bytes", [2**25, 9000])
def test_what_is_first_seen_late_still_arrives(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(discovery, "PART_BYTES", part_bytes)
    first = {"gap": 1, "flag": 1, "half": 1, "big": 0.5, "ids": [1], "kept": 1}
    last = {"gap": None, "flag": True, "half": 0.5, "big": BIG, "ids": [0.5], "kept": 2, "new": "x"}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [first] * 1100 + [last])))
    (tmp_path / "a.json").write_text(json.dumps([first] * 1100 + [last], indent=1))
    for name in ("a.jsonl", "a.json"):
        conversion, samples = converted(tmp_path / name)
        assert samples == [first | {"new": None}] * 1100 + [last]
        assert samples[-1]["flag"] is True
        assert (conversion.columns["kept"], conversion.columns["ids"]) == ("int", "ndarray:float64")
        assert "flag has several types (int64, bool)" in conversion.notes[0]


def test_csv_files_whose_columns_differ(tmp_path):
    (tmp_path / "a.csv").write_text(f"id,n,ok\n{BIG // 10},1,TRUE\n,2,\n")
    (tmp_path / "b.csv").write_text("ok,note\nFalse,x\n")
    assert converted(tmp_path, options=["ok=json"])[1] == [
        {"id": BIG // 10, "n": 1, "ok": True, "note": None},
        {"id": None, "n": 2, "ok": None, "note": None},
        {"id": None, "n": None, "ok": False, "note": "x"},
    ]


def write_layout(folder):
    """Hive's folders over files whose columns differ. Returns the rows."""
    write_parquet(folder / "year=2023/kind=a%20b/0.parquet", n=pa.array([1], pa.int8()), gap=[None])
    write_parquet(folder / "year=2024/kind=c/0.parquet", new=["x"], gap=[BIG], n=[BIG])
    return [
        {"n": 1, "gap": None, "new": None, "year": 2023, "kind": "a b"},
        {"n": BIG, "gap": BIG, "new": "x", "year": 2024, "kind": "c"},
    ]


def test_folders_give_columns_however_the_files_are_named(tmp_path):
    rows = write_layout(tmp_path)
    for paths in (
        [tmp_path],
        [tmp_path / "*/*/*.parquet"],
        sorted(tmp_path.glob("*")),
        tmp_path.glob("*/*/*"),
    ):
        inputs = discovery.Inputs.find(paths := sorted(paths))
        assert converted(*paths)[1] == rows
        assert pa.concat_tables(ParquetTables.of(inputs.sources).read(inputs.sources)).to_pylist() == rows
    for name, text in {"a.csv": "text\nx", "a.jsonl": '{"text": "x"}', "a.txt": "x"}.items():
        (tmp_path / "year=2023" / name).write_text(text)
        assert converted(tmp_path / "*" / name)[1] == [{"text": "x", "year": 2023}]


@pytest.mark.parametrize("other", ["x", 0.5])
def test_parquet_types_that_disagree_are_kept_or_named(tmp_path, other):
    write_parquet(tmp_path / "a.parquet", n=[BIG])
    write_parquet(tmp_path / "b.parquet", n=[other])
    assert converted(tmp_path)[1] == [{"n": BIG}, {"n": other}]
    sources = discovery.Inputs.find([tmp_path]).sources
    with pytest.raises(InputError, match=r"a\.parquet.*Give it one type"):
        list(ParquetTables.of(sources).read(sources))


def test_nested_bytes_and_times_reach_the_shards(tmp_path):
    write_parquet(
        tmp_path / "a.parquet",
        nested=[{"blobs": [b"\xff", None], "day": date(2024, 1, 2), "price": Decimal("0.10")}],
        at=pa.array([1], pa.timestamp("ns", "Asia/Tokyo")),
        far=pa.array([2**50], pa.timestamp("ms")),
    )
    with pytest.raises(InputError, match=r"the column far of .*a\.parquet.*=skip"):
        converted(tmp_path)
    assert converted(tmp_path, options=["far=skip"])[1] == [
        {
            "nested": {"blobs": [b"\xff", None], "day": "2024-01-02", "price": "0.10"},
            "at": "1970-01-01 09:00:00.000000001+0900",
        }
    ]


@pytest.mark.parametrize(
    ("encoding", "value"),
    [
        ("float64", BIG),
        ("float32", np.int32(2**24 + 1)),
        ("float16", 10**6),
        ("ndarray:float64", [0.5, BIG]),
        ("ndarray", [0.5, BIG]),
        ("ndarray:int64", np.ma.array([1, 2], mask=[0, 1])),
        ("json", [np.datetime64(1, "ns")]),
    ],
)
def test_a_writer_refuses_what_it_would_change(tmp_path, encoding, value):
    with ShardWriter(tmp_path, {"a": encoding}) as writer, pytest.raises(InputError, match="the column a"):
        writer.write({"a": value})


def test_a_writer_keeps_large_numbers_and_nested_bytes(tmp_path):
    sample = {"ids": [2**63 + 1, 1], "whole": [BIG, 1.0], "power": 2**60, "any": {"a": [b"\0"]}}
    columns = {"ids": "ndarray:uint64", "whole": "ndarray:int64", "power": "float32", "any": "json"}
    with ShardWriter(tmp_path, columns) as writer:
        writer.write(sample)
    assert plain(StreamingDataset(tmp_path)[0]) == sample


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    @staticmethod
    def stored(dataset, folder):
        write_rows(dataset, StoragePath.at(folder))
        return list(StoredRows(StoragePath.at(folder)))

    def test_json_values(self, tmp_path, monkeypatch):
        monkeypatch.setattr(discovery, "PART_BYTES", 30_000)
        first = {"id": BIG, "any": 1, "chat": [{"role": "user"}], "ids": [BIG], "big": 1}
        last = {
            "id": None,
            "any": "x",
            "chat": [{"tool": "a"}],
            "ids": [None, BIG],
            "big": 2**70,
            "new": True,
        }
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [first] * 1100 + [last])))
        dataset = read_files(tmp_path / "a.jsonl")
        dataset.context.execution_options.preserve_order = True
        rows = [first | {"new": None}] * 1100 + [last]
        assert dataset.take_all() == rows
        stored = self.stored(dataset, tmp_path / "out")
        assert plain(stored) == rows
        source = RayDataSource(RowStream.of(dataset), collate, 4096, Ranks(torch.device("cpu")), keep=False)
        *_, (last_batch,) = source.read(source.stored_order(3, 0), even_partition(1), [0], 0)
        batch = last_batch.batch
        assert plain(batch["id"]) == [BIG, BIG, None]
        assert plain(batch["chat"]) == [first["chat"], first["chat"], last["chat"]]

    def test_parquet_values_and_layouts(self, tmp_path):
        rows = write_layout(tmp_path / "hive")
        assert plain(self.stored(read_files(tmp_path / "hive"), tmp_path / "1")) == rows
        moment = datetime(2024, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))
        write_parquet(
            path := tmp_path / "a.parquet",
            id=[BIG, None],
            x=[0.5, None],
            none=[None, None],
            at=pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
            price=[Decimal("0.10"), None],
            nested=[{"ids": [BIG, None], "at": moment, "day": moment.date(), "for": timedelta(1)}, None],
        )
        stored = self.stored(read_files(path), tmp_path / "2")
        assert plain(stored) == pq.read_table(path).to_pylist()
        assert stored[0]["at"].isoformat() == pd.Timestamp(1, tz="Asia/Tokyo").isoformat()

    def test_a_pickled_column_is_not_unpickled(self, tmp_path):
        from ray.data.extensions import ArrowPythonObjectArray

        write_parquet(tmp_path / "a=1/a.parquet", thing=ArrowPythonObjectArray.from_objects([{1}]))
        with pytest.raises(InputError, match="the column thing is pickled"):
            read_files(tmp_path)
        assert isinstance(converted(tmp_path)[1][0]["thing"], bytes)


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_a_time_that_text_cannot_hold_is_refused_in_any_zone(tmp_path, zone):
    times = pa.array([None, 0, 1_608_822_900 * 10**9], pa.timestamp("us", zone))  # in 52951
    pq.write_table(pa.table({"when": pa.StructArray.from_arrays([times], ["at"])}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"column when of .*a\.parquet: it has a time past the year 32767"):
        list(RowReader("parquet").read(discovery.Inputs.find([tmp_path]).sources))
