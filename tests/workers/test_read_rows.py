"""`read_rows` and its parts, against what the standard library, pandas and pyarrow write and read."""

import csv
import gzip
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from raywake import InputError
from raywake.files import read_lines, read_rows
from raywake.files.arrow_values import python_values
from raywake.files.partitions import partition_values


@pytest.fixture
def rows_of(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return [row for _, row in read_rows(tmp_path / name, **options)]

    return read


def listed(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


TEXTS = ['"Hello" she said', 'say "stop"', '"', '""', "a\tb", "two\nlines", "\n\nthree\r\n", '"a"\t"b', "é,;"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("names", [("id", "text"), ("text", "id")])
@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", "\t"), ("a.csv", ";")])
def test_quoted_cells_come_back(rows_of, name, delimiter, names, quoting):
    rows = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
    writer = csv.DictWriter(file := io.StringIO(), names, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert rows_of(name, file.getvalue()) == rows


def test_a_quote_in_a_tsv_is_text_unless_it_closes_its_own_cell(rows_of):
    texts = ['"Hello" she said', '"It began well', "second", 'and ended"', '"never closed', "last"]
    with pytest.warns(UserWarning, match=r"a\.tsv, line 3: a quote opens here, and one closes on line 5"):
        rows = rows_of("a.tsv", "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert rows == [{"id": n, "text": text} for n, text in enumerate(texts)]
    assert rows_of("a.tsv", 'a\tb\n"x\ty"\n') == [{"a": '"x', "b": 'y"'}]


def test_the_habits_of_pandas_and_excel(rows_of):
    text = pd.DataFrame({"Unnamed: 0": [5], "text": ["a cat"]}).to_csv()
    assert rows_of("a.csv", text) == pd.read_csv(io.StringIO(text)).to_dict("records")
    excel = 'sep=|\r\nid|zip|note\r\n="001"|"=""12"""|a,b\r\n'
    assert rows_of("a.csv", excel.encode("utf-16")) == [{"id": "001", "zip": "12", "note": "a,b"}]
    with pytest.warns(UserWarning, match="line 1: it has no tab"):
        assert rows_of("a.tsv", "a,b\nx,y\n") == [{"a,b": "x,y"}]
    with pytest.warns(UserWarning, match="column count is ambiguous"):
        assert rows_of("a.csv", "id;count\n1;1.200\n2;15\n")[0] == {"id": 1, "count": 1.2}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["123456789012345678", "", "123456789012345679"], [123456789012345678, None, 123456789012345679]),
        (["9007199254740993", "0.5"], [9007199254740993, 0.5]),
        (["1", "0.5"], [1.0, 0.5]),
        (["1", ""], [1.0, float("nan")]),
        (["", "1"], [float("nan"), 1.0]),
        (["1", "007"], ["1", "007"]),
        (["1", "-12345678901234567890"], ["1", "-12345678901234567890"]),
        (["1", "12e345"], ["1", "12e345"]),
        (["1", "1e100"], [1.0, 1e100]),
        (["x", "1"], ["x", "1"]),
    ],
)
def test_all_rows_decide_a_csv_column(rows_of, cells, values):
    text = "a,b\n" + "".join(f"{cell},x\n" for cell in cells[:1] * 1000 + cells)
    assert repr([row["a"] for row in rows_of("a.csv", text)[1000:]]) == repr(values)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("chunk", [1, 7, 2**20])
def test_a_json_array_is_streamed(rows_of, monkeypatch, indent, chunk):
    monkeypatch.setattr("raywake.files.streams.CHUNK_BYTES", chunk + 8)
    monkeypatch.setattr("raywake.files.text.LONGEST_LINE", 400)
    rows = [
        {"a": -float("inf"), "b": [10**n, "],😀" * (n % 9), None, True, 1.5e-7], "c": {}} for n in range(40)
    ]
    assert rows_of("a.json.gz", gzip.compress(json.dumps(rows, indent=indent).encode("utf-8-sig"))) == rows
    assert rows_of("a.json", " [ ]\n") == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[{"a": 1},\n{"a": x}]', r"a\.json, line 2, item 2: not valid JSON"),
        ("a.json", '[{"a": 1},]', "a comma follows the last row"),
        ("a.json", '[{"a": 1}', "item 2: the array is cut off"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 2.*more follows the array"),
        ("a.csv", 'a,b\n1,x\n2,"Hello" she said\n', "line 3: not valid CSV.*must end with one"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', "line 2: not valid CSV"),
        ("a.tsv", "a\tb\n1\tx\ty\n", "line 2: it has 3 cells"),
        ("a.xyz", "", "Cannot tell the format"),
        *(
            ("a.json", pd.DataFrame({"a": [1, 2]}).to_json(orient=orient), 'orient="records"')
            for orient in ("columns", "index", "split", "table")
        ),
    ],
)
def test_what_is_wrong_is_named(rows_of, name, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(name, text)


def test_a_long_line_is_refused_in_every_format(rows_of, tmp_path, monkeypatch):
    monkeypatch.setattr("raywake.files.text.LONGEST_LINE", 100)
    monkeypatch.setattr("raywake.files.streams.CHUNK_BYTES", 16)
    assert rows_of("a.txt", "x" * 99 + "\n") == [{"text": "x" * 99}]
    long = json.dumps({"a": "x" * 200})
    for name, text in {"a.txt": "a\n" + "x" * 100, "a.csv": f"a\n{long}", "a.json": f"[\n{long}]"}.items():
        with pytest.raises(InputError, match=r"line 2.*: it has 100 characters or more"):
            rows_of(name, text + "\n")
    with pytest.raises(InputError, match="line 2: it has 100 characters"):
        list(read_lines(tmp_path / "a.txt"))


def test_columns_are_chosen_and_rows_are_named(rows_of, tmp_path):
    pq.write_table(pa.table({"a.b": [1, 2], "c": ["x", "y"]}), path := tmp_path / "a.pq", row_group_size=1)
    assert list(read_rows(path, columns=["a.b"])) == [(f"{path}, row {n}", {"a.b": n}) for n in (1, 2)]
    assert rows_of("a.dat", "n,text\n1,x\n2,y\nn/a,z", format="csv", columns=["text"])[2] == {"text": "z"}
    assert rows_of("a.jsonl", '{"a": 1}', columns=["b"]) == [{"b": None}]
    for file, format in (path, None), (tmp_path / "a.dat", "csv"):
        with pytest.raises(InputError, match="has no column txt"):
            list(read_rows(file, format, ["txt"]))


COLUMNS = [
    pa.array([2**63 - 1, None, -1]),
    pa.array([2**64 - 1, 0, None], pa.uint64()),
    pa.array([0.5, None, 1], pa.float32()),
    pa.array([True, None, False]),
    pa.array([None, None, None]),
    pa.array(["a", None, "a"]).dictionary_encode(),
    pa.array([[2**60 + 1], None, [None, 2**60 + 1], [], [3]]),
    pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
    pa.array([[[1], None], None, [[], [2, None]]]),
    pa.array([{"a": b"\0", "b": [date(2024, 1, 2)]}, None, {"a": None, "b": None}]),
    pa.array([[("k", 1)], None, [], [("j", None)]], pa.map_(pa.string(), pa.int64())),
    pa.array([Decimal("0.10"), None, Decimal("12345678901234567890.12")]),
    pa.array([1, None, 2], pa.timestamp("ns", "Asia/Tokyo")),
    pa.array([1, None, 2], pa.duration("ns")),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_arrow_values_are_those_of_pyarrow(column):
    for part in (column, column[1:], column[:1], column[:0], pa.chunked_array([column[:2], column[2:]])):
        assert repr(list(map(listed, python_values(part)))) == repr(part.to_pylist())


def test_arrow_numbers_keep_their_type_and_times_their_range():
    assert repr(python_values(pa.array([1, None], pa.uint8()))) == "[np.uint8(1), None]"
    assert python_values(pa.array([[1], [None]], pa.list_(pa.int16())))[0].dtype == np.int16
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    tensors = python_values(pa.FixedShapeTensorArray.from_numpy_ndarray(cube).take([1, None]))
    assert repr(tensors) == repr([cube[1], None])
    assert python_values(pa.array([1], pa.time64("ns"))) == [np.timedelta64(1, "ns")]
    far = pa.array([0, 2**50], pa.timestamp("ms", "UTC"))
    assert python_values(far) == [datetime(1970, 1, 1, tzinfo=UTC), np.datetime64(2**50, "ms")]


def test_sparks_times_neither_wrap_around_nor_lose_nanoseconds(tmp_path):
    last = datetime(9999, 12, 31)
    for column in (pa.array([last]), pa.array([{"a": [last]}]), pa.array([1], pa.timestamp("ns"))):
        pq.write_table(pa.table({"t": column}), tmp_path / "a.pq", use_deprecated_int96_timestamps=True)
        assert [row["t"] for _, row in read_rows(tmp_path / "a.pq")] == column.to_pylist()


def test_partitions_are_those_of_pyarrow(tmp_path):
    keys = {
        "n": [1, -2, None],
        "big": [1, 2**40, 3],
        "text": ["a/b=c", "é %", "7"],
        "month": ["01", "2", "3"],
    }
    pq.write_to_dataset(pa.table({"id": [0, 1, 2], **keys}), tmp_path, list(keys))
    dataset = ds.dataset(tmp_path, partitioning="hive")
    paths = [name.removeprefix(f"{tmp_path}/") for name in dataset.files]
    assert partition_values(paths) == dataset.to_table(list(keys)).to_pylist()
    assert partition_values(["a=1/x/b=2.parquet", "c.parquet"]) == [{"a": 1}, {"a": None}]


@pytest.mark.parametrize(
    ("name", "table", "options"),
    [
        ("a.tsv", {"text": ["hi", "name\tvalue"], "label": ["p", "n"], "note": ["x", ""]}, {"sep": "\t"}),
        ("a.csv", {"Name": ["a", "b"], "Price, EUR, net": ["1,5 €", "free"]}, {"sep": ";"}),
        ("a.csv", {"a;b;c": ["x", "y"], "d": ["z", "w"]}, {}),
        ("a.csv", {"text": ["one", "", "three"]}, {}),
        ("a.tsv", {"text": ["one", "", "three"]}, {"sep": "\t"}),
        ("a.csv", {"code": ["12", "13", "-007"]}, {}),
    ],
)
def test_awkward_tables_come_back_as_pandas_was_given_them(rows_of, name, table, options):
    frame = pd.DataFrame(table)
    assert rows_of(name, frame.to_csv(index=False, **options)) == frame.to_dict("records")


def test_a_file_that_two_delimiters_fit_has_a_note(rows_of):
    with pytest.warns(UserWarning, match="';' is taken to divide the cells. If ',' does"):
        assert rows_of("a.csv", "Name;Price, EUR\na;x,5\n") == [{"Name": "a", "Price, EUR": "x,5"}]
