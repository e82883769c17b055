"""`raywake shard`, and the files that it reads."""

import gzip
import io
import json
import math
import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import contents
from raywake import InputError
from raywake.data import read_files
from raywake.data.ingest import discovery
from raywake.data.ingest.convert import plan_conversion
from raywake.data.ingest.schema import Conversion
from raywake.streaming import ShardWriter, StreamingDataset
from raywake.streaming.mds.decoding import RecordDecoder
from raywake.streaming.mds.packing import ShardEncoder
from raywake.streaming.values import Reading
from raywake_service.console.progress import Display
from shards import picture, served, summary, write


def converted(*paths, options=()):
    """The encodings and the samples that `shard write` gives, without Ray."""
    conversion = Conversion.of(found := discovery.Inputs.find(paths), options)
    encoder = ShardEncoder.of(conversion.columns)
    records = [record for part in found.parts() for record in conversion.records(encoder, part)]
    decoder = RecordDecoder(encoder.columns, Reading())
    return conversion.columns, [decoder.sample(memoryview(record)) for record in records]


def test_jsonl_values_come_back_as_they_were(tmp_path):
    rows = [
        {"n": 1, "x": 1, "s": "2024-01-02", "ids": [1, 2], "flag": True, "big": 10**30, "any": {"a": 1}},
        {"n": -2, "x": 0.5, "s": "é", "ids": [], "flag": False, "big": 1, "late": [1, "a"]},
    ]
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    )
    columns, samples = converted(tmp_path)
    typed = {"n": "int", "x": "float64", "s": "str", "ids": "ndarray:int64"}
    assert columns == typed | dict.fromkeys(["flag", "big", "any", "late"], "json")
    assert [item | {"ids": item["ids"].tolist()} for item in samples] == [
        dict.fromkeys(columns) | row for row in rows
    ]
    assert converted(tmp_path, options=["ids=ndarray:uint8", "any=skip"])[1][0]["ids"].dtype == np.uint8


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_columns_are_numbers_only_where_nothing_is_lost(tmp_path, delimiter):
    text = 'id,zip,score,note\r\n1,01234,1.5,"two\r\nlines"\r\n,,,\r\n2,99999,,\r\n'.replace(",", delimiter)
    (tmp_path / "a.csv").write_bytes(text.encode("utf-8-sig"))
    first, second = converted(tmp_path / "a.csv")[1]
    assert first == {"id": 1, "zip": "01234", "score": 1.5, "note": "two\r\nlines"}
    assert (second["zip"], math.isnan(second["score"])) == ("99999", True)
    assert converted(tmp_path / "a.csv", options=["id=str", "zip=int32"])[1][0].items() >= {
        ("id", "1"),
        ("zip", 1234),
    }


def test_values_that_would_not_come_back_are_refused_or_kept_as_json(tmp_path):
    pq.write_table(pa.table({"by": [b"123", None]}), tmp_path / "a.parquet")
    for options, message in ((), "by is null"), (["by=json"], "by is bytes"):
        with pytest.raises(InputError, match=rf"a\.parquet.*{message}.*--column by=skip"):
            converted(tmp_path / "a.parquet", options=options)
    (tmp_path / "a.jsonl").write_text('{"a": 1.5}\n{"a": 9007199254740993}')
    assert converted(tmp_path / "a.jsonl")[1] == [{"a": 1.5}, {"a": 2**53 + 1}]


def test_parquet_keeps_its_types(tmp_path):
    table = {
        "small": pa.array([1, 2], pa.uint8()),
        "tokens": pa.array([[1, 2], [3]], pa.list_(pa.int32())),
        "day": [date(2024, 1, 2)] * 2,
        "gap": [1, None],
        "image": [{"bytes": picture("red"), "path": "a.png"}] * 2,
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    (tmp_path / "README.txt").write_text("not a row")
    columns, (_, second) = converted(tmp_path)
    assert list(columns.values()) == ["uint8", "ndarray:int32", "str", "json", "png"]
    assert (second["tokens"].tolist(), second["day"], second["gap"]) == ([3], "2024-01-02", None)
    assert second["image"].getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("part_bytes", [1, 7, 16, 100])
def test_large_files_are_cut_without_losing_or_repeating_a_row(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(discovery, "PART_BYTES", part_bytes)
    lines = ["é" * (1 + n % 9) for n in range(40)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    pq.write_table(pa.table({"text": lines}), tmp_path / "a.parquet", row_group_size=7)
    for name in ("a.txt", "a.parquet"):
        assert len(discovery.Inputs.find([tmp_path / name]).parts()) > 2
        assert converted(tmp_path / name)[1] == [{"text": line} for line in lines]
    (tmp_path / "wide.txt").write_text("\n".join(lines), encoding="utf-16")
    assert converted(tmp_path / "wide.txt")[1] == [{"text": line} for line in lines]
    (tmp_path / "b.jsonl").write_text('{"a": 1}\n' * 1001 + '{"a": "x"}')
    with pytest.raises(InputError, match=r"b\.jsonl, line 1002: the column a is int.*--column"):
        converted(tmp_path / "b.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "a.jsonl, line 2: expected one JSON object"),
        ("a.json", b"[1]", "a.json, line 1: expected one JSON object"),
        ("a.csv", b"a,b\n1,2\n3\n", "a.csv, line 3: it has 1 cells"),
        ("a.csv", b"a\n1\n2\nn/a\n", "line 4: the column a has 'n/a'"),
        ("a.csv", b"a;b\r1;1,5\r", "line 2: the column b has '1,5'"),
        ("a.csv", b"a,a\n1,2\n", "a name of its own"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", b"", "a.txt has no rows"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.png", b"text", "Cannot read the image"),
        ("a.xyz", b"text", "Cannot tell one format"),
    ],
    ids=range(11),
)
def test_bad_input_is_named_before_ray_starts(cli, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    status, out, err = cli("shard", "write", tmp_path / name, "-o", tmp_path / "out")
    assert (status, out, message in err) == (2, "", True), err
    assert not (tmp_path / "out").exists()


def test_cat_info_and_verify(cli, tmp_path):
    write(tmp_path / "s", 25, compression="zstd")
    with served(tmp_path / "s") as server:
        for place in (tmp_path / "s", server.url):
            lines = cli("shard", "cat", place, "--start", 9, "-n", 2, "--column", "id", "--column", "x")[1]
            assert list(map(json.loads, lines.splitlines())) == [{"id": n, "x": [n] * 4} for n in (9, 10)]
            facts = json.loads(cli("shard", "info", place, "--json")[1])
            assert (facts["samples"], facts["shards"], facts["columns"]["text"]) == (25, 3, "str")
            assert facts["stored_bytes"] == sum(path.stat().st_size for path in tmp_path.glob("s/shard*"))
            assert "zstd" in cli("shard", "info", place)[1]
            assert cli("shard", "verify", place)[:2] == (0, "25 samples in 3 shards are sound.\n")


def test_in_a_terminal_the_bar_fills_with_the_share_that_is_done(monkeypatch):
    for name, value in {
        "TTY_COMPATIBLE": "1",
        "TTY_INTERACTIVE": "1",
        "TERM": "xterm",
        "NO_COLOR": "1",
    }.items():
        monkeypatch.setenv(name, value)
    with Display(terminal := io.StringIO()) as display:
        display.counted("Writing shards", 1200, 0.25)
    assert re.search(r"(?<!━)━{10} +Writing shards: 1,200 samples, 25%", terminal.getvalue())


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    def test_writing_in_parallel_gives_the_files_of_one_writer(self, cli, tmp_path, monkeypatch, s3):
        monkeypatch.setattr(discovery, "PART_BYTES", 9000)
        rows = [{"id": n, "text": "x" * (n % 50 + 9000 * (n == 77))} for n in range(1200)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with ShardWriter(
            tmp_path / "serial", {"id": "int", "text": "str"}, "zstd", size_limit="4kb"
        ) as writer:
            for row in rows:
                writer.write(row)
        command = "shard", "write", tmp_path / "a.jsonl", "--compression", "zstd", "--size-limit", "4kb", "-o"
        status, out, err = cli(*command, tmp_path / "parallel")
        assert (status, out, "1,200 samples, 100%" in err) == (0, f"{tmp_path / 'parallel'}\n", True), err
        assert contents(tmp_path / "parallel") == contents(tmp_path / "serial")
        assert cli(*command, s3.uri)[0] == 0
        assert list(StreamingDataset(s3.uri)) == rows
        assert "already holds a dataset" in cli(*command, s3.uri)[2]

        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"id": None, "text": ""}])))
        status, _, err = cli(*command, tmp_path / "failed")
        assert (status, "a.jsonl, line 1201: the column id" in err) == (2, True), err
        assert not (tmp_path / "failed/index.json").exists()

    def test_an_image_folder_keeps_its_files_and_classes(self, cli, tmp_path):
        files = {"cat/a.jpg": picture("red", form="JPEG"), "dog/b c.png": picture("blue", (3, 2))}
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True)
            (tmp_path / "in" / name).write_bytes(data)
        assert cli("shard", "write", tmp_path / "in", "-o", tmp_path / "out")[0] == 0
        dataset = StreamingDataset(tmp_path / "out", decoders={"image": bytes})
        assert list(dataset) == [
            {"image": files[name], "label": n, "path": name} for n, name in enumerate(files)
        ]
        assert dataset.metadata == {"classes": ["cat", "dog"]}
        assert json.loads(cli("shard", "cat", tmp_path / "out", "--start", 1)[1])["image"]["width"] == 3
        rows = sorted(read_files(tmp_path / "in").take_all(), key=lambda row: row["label"])
        assert summary(rows[1]["image"]) == summary(np.full((2, 3, 3), [0, 0, 255], np.uint8))


@pytest.mark.parametrize("text", [b"a,b\r1,x y\r2,z", b"a,b,\n1,x y,\n2,z,\n", b'a, b\n1, "x y"\n2, z\n'])
def test_a_csv_file_as_people_save_it_gives_the_same_rows(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text)
    assert converted(tmp_path / "a.csv")[1] == [{"a": 1, "b": "x y"}, {"a": 2, "b": "z"}]


@pytest.mark.parametrize(
    "data",
    [
        "é\nb\rc\n".encode("utf-16"),
        "é\n".encode("utf-8-sig") + "b\rc\n".encode("utf-8-sig"),  # two files, joined
    ],
)
def test_byte_order_marks_are_honoured_and_a_stray_carriage_return_ends_no_line(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    assert converted(tmp_path / "a.txt")[1] == [{"text": "é"}, {"text": "b\rc"}]


def test_a_conversion_is_planned_without_ray_and_writes_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("id,note\n1,x\n")
    plan = plan_conversion([str(tmp_path / "a.csv")], str(tmp_path / "out"), columns=["note=skip"])
    assert (plan.columns, str(plan.folder)) == ({"id": "int"}, str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
