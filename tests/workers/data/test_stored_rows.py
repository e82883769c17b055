"""Reading the shards that hold a Ray dataset's rows. They are written here without Ray."""

import pickle

import msgpack
import pytest

from raywake.data import Loader
from raywake.data.ingest.ray_materialize import COLUMN, StoredRows
from raywake.storage.path import StoragePath
from raywake.streaming import ShardWriter

ROWS = [{"n": n, "flag": n > 2, "text": "é" * n} for n in range(6)]


@pytest.fixture
def stored(tmp_path):
    with ShardWriter(tmp_path, {COLUMN: "bytes"}) as writer:
        for row in ROWS:
            writer.write({COLUMN: msgpack.packb(row)})
    return StoredRows(StoragePath.at(tmp_path))


def test_rows_are_unpacked_also_after_pickling_and_in_a_split(stored):
    assert list(stored) == list(pickle.loads(pickle.dumps(stored))) == ROWS
    assert [list(part) for part in stored.split(0.5)] == [ROWS[::2], ROWS[1::2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_has_the_columns_of_the_rows(stored, workers):
    (batch,) = Loader(stored, len(ROWS), shuffle=False, num_workers=workers)
    assert batch["n"].tolist() == [row["n"] for row in ROWS]
    assert batch["flag"].tolist() == [row["flag"] for row in ROWS]
    assert batch["text"] == [row["text"] for row in ROWS]
