"""Files through Ray Data into a run: streamed, and by way of shards."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import harness
from harness import assert_same_weights, config_for
from raywake import InputError
from raywake.data.collate import collate
from raywake.data.ingest.ray_materialize import StoredRows, write_rows
from raywake.data.sampling.partition import even_partition
from raywake.data.sources.ray_data import RayDataSource, RowStream
from raywake.distributed import Ranks
from raywake.storage.path import StoragePath
from raywake_service import train
from reference import assert_exact
from shards import picture
from tasks import points

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def write_files(folder, train_suffix, val_suffix):
    folder.mkdir()
    for split, count, suffix in [("train", 37, train_suffix), ("val", 11, val_suffix)]:
        rows = [
            {"id": row["id"], "y": float(row["y"]), **{f"x{at}": x for at, x in enumerate(row["x"].tolist())}}
            for row in points(split, count)
        ]
        for number, part in enumerate([rows[:1], rows[1:8], rows[8:]]):  # uneven blocks
            path = folder / f"{split}.{number}.{suffix}"
            if suffix == "jsonl":
                path.write_text("\n".join(map(json.dumps, part)))
            else:
                (pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(
                    pa.Table.from_pylist(part), path
                )
    return f"task.file={folder}"


def trained(folder):
    """The rows of the steps that count, in order."""
    return [row for path in sorted(folder.glob("step-*")) for row in json.loads(path.read_text())]


SETTINGS = "train.max_steps=7", "checkpoint.every=1", "eval.every=7", "data.shuffle_rows=16"


def test_a_stream_that_loses_a_worker_in_mid_epoch_trains_on_each_row_once(tmp_path):
    data = write_files(tmp_path / "data", "jsonl", "csv")
    run = train(config_for(tmp_path / "run", "FromFiles"), [data, "task.at=2", *SETTINGS])
    assert (tmp_path / "data/died").exists()
    assert sorted(trained(tmp_path / "data")[:37]) == list(range(37))
    assert_exact(run, run.metrics[-1], "val", 11)


def test_a_folder_of_images_streams_into_training(tmp_path):
    for number, colour in enumerate(["red", "blue"] * 4):
        (tmp_path / "images" / colour).mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / colour / f"{number}.png").write_bytes(picture(colour, (2, 2 + number)))
    settings = f"task.file={tmp_path}/images", "workers.count=1", "optim.lr=0.5", "train.max_steps=3"
    run = train(config_for(tmp_path / "run", "FromImages"), settings)
    assert (run.metrics[-1]["val/base/accuracy"], run.metrics[-1]["val/base/loss"] < 0.2) == (1, True)


def test_the_pipeline_runs_once_into_shards_which_resume_exactly_in_one_order(tmp_path, cli):
    data = tmp_path / "data"
    settings = [write_files(data, "parquet", "parquet"), "data.ray_data=shards", *SETTINGS]
    run = train(config_for(tmp_path / "run", "FromFiles"), [*settings, "task.at=2"])
    assert (data / "died").exists()
    assert sorted(map(int, (data / "train-reads").read_text().split())) == list(range(37))
    order = trained(data)
    assert sorted(order[:37]) == list(range(37))
    assert max(order[:8]) > 16  # beyond data.shuffle_rows
    assert_exact(run, run.metrics[-1], "val", 11)
    assert json.loads(cli("eval", run.path, "--json")[1]) == pytest.approx(run.checkpoint().metrics)

    for path in data.glob("step-*"):
        path.unlink()
    harness.train(tmp_path / "alone", "FromFiles", *settings)
    assert trained(data) == order

    harness.train(tmp_path / "moved", "FromFiles", *settings, stop_at=1)
    for path in data.glob("*.parquet"):  # the shards are all that a resume needs
        path.unlink()
    shutil.move(tmp_path / "moved", tmp_path / "resumed")
    assert_same_weights(
        harness.train(tmp_path / "resumed", "FromFiles", *settings), harness.Run(tmp_path / "alone")
    )


def test_shards_give_back_the_rows_of_the_stream_however_ray_cuts_them(tmp_path):
    import ray.data

    rows = [
        {
            "n": n,
            "flag": n > 2,
            "text": "é" * n or None,
            "blob": b"\0" * n,
            "image": np.full((n + 1, 2), n, np.uint8),
        }
        | {"nested": {"words": ["a"] * n, "score": 0.5}}
        for n in range(6)
    ]
    for blocks in (1, 3):
        write_rows(
            ray.data.from_items(rows, override_num_blocks=blocks), StoragePath.at(tmp_path / str(blocks))
        )
    assert harness.contents(tmp_path / "1") == harness.contents(tmp_path / "3")
    (batch,) = ray.data.from_items(rows, override_num_blocks=1).iter_batches(batch_size=None)
    streamed = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    assert repr(list(StoredRows(StoragePath.at(tmp_path / "1")))) == repr(streamed)


def test_each_worker_fetches_only_its_own_rows_and_the_order_is_that_of_one_worker(tmp_path):
    data = tmp_path / "data"
    settings = [write_files(data, "parquet", "parquet"), *SETTINGS]
    train(config_for(tmp_path / "run", "FetchesNoted"), [*settings, "eval.every=null"])
    order = trained(data)
    for rank in range(2):
        own = [row for path in sorted(data.glob(f"step-*-{rank}")) for row in json.loads(path.read_text())]
        fetched = [int(row) for row in (data / f"fetched-{rank}").read_text().split()]
        assert fetched[: len(own)] == own
        assert len(fetched) - len(own) < 8  # the rest of its last window
    for path in data.glob("step-*"):
        path.unlink()
    harness.train(tmp_path / "alone", "FromFiles", *settings)
    assert trained(data) == order


@pytest.mark.parametrize("counted", [9, 11])
def test_a_stream_with_another_number_of_rows_than_counted_is_an_error(counted):
    import ray.data

    stream = RowStream(ray.data.range(10, override_num_blocks=3).iterator(), counted)
    source = RayDataSource(stream, collate, 4, Ranks(torch.device("cpu")), keep=False)
    with pytest.raises(InputError, match=f"had {counted} rows when counted"):
        list(source.read(source.order(2), even_partition(1), [0], 0))


def test_nulls_in_pandas_blocks_leave_the_other_values_exact():
    import pandas as pd
    import ray.data

    columns = {"id": [2**60 + 1, None, 2**60 + 3], "text": ["a", "b", None]}
    frame = pd.DataFrame(
        {"id": pd.array(columns["id"], "Int64"), "text": pd.array(columns["text"], "string")}
    )
    stream = RowStream.of(ray.data.from_pandas(frame))
    source = RayDataSource(stream, list, 4, Ranks(torch.device("cpu")), keep=False)
    [[micro_batch]] = source.read(source.stored_order(3, 0), even_partition(1), [0], 0)
    assert {name: [row[name] for row in micro_batch.batch] for name in columns} == columns
