"""The names of Hugging Face's `ClassLabel` columns, in place and through Ray Data."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import column, train
from image_files import saved
from raywake import InputError
from raywake.recipes.classification import task as recipe
from raywake.recipes.classification.task import Classification
from raywake.task import recorded

NAMES = ["red", "green", "blue"]  # each with the channel of its number


def picture(name):
    return saved(np.full((4, 4, 3), np.eye(3)[NAMES.index(name)] * 255, np.uint8), "PNG")


def write(path, names=NAMES, label="label", numbers=None, is_named=True):
    features = {label: {"_type": "ClassLabel", "names": names}} if is_named else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    numbers = numbers or [*range(len(names))] * 8
    images = [picture(names[number % len(names)]) for number in numbers]
    pq.write_table(pa.table({"image": images, label: numbers}, metadata=metadata), path)
    return str(path)


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.ray)], ids=["in place", "ray data"])
def either_way(request, monkeypatch):
    if not request.param:
        request.getfixturevalue("cluster")
        monkeypatch.setattr(recipe, "needs_ray_data", lambda *_: True)


def prepared(**keys):
    (task := Classification(Classification.Config(**keys))).prepare()
    return task


def notes(task):
    return " ".join(message.text for message in recorded(task.context).messages)


def assert_right(task, split):
    rows = task.dataset(split)
    rows = rows.take_all() if hasattr(rows, "take_all") else list(rows)
    assert rows
    assert [task.classes[row["label"]] for row in rows] == [
        NAMES[row["image"][:, 0, 0].argmax()] for row in rows
    ]


@pytest.mark.parametrize("label", ["label", "fine_label"])
def test_splits_are_matched_by_name(tmp_path, either_way, label):
    keys = {"train": write(tmp_path / "a.parquet", label=label), "label_column": label}
    task = prepared(**keys, test=write(tmp_path / "b.parquet", ["blue", "red"], label))
    assert (task.classes, notes(task)) == (NAMES, "")
    assert_right(task, "val")
    assert_right(task, "test")


@pytest.mark.parametrize("classes", [None, 3, [0, 1, 2], sorted(NAMES)], ids=str)
def test_a_folder_and_given_classes_meet_the_names(tmp_path, classes):
    for name in NAMES:
        (tmp_path / "val" / name).mkdir(parents=True)
        (tmp_path / "val" / name / "0.png").write_bytes(picture(name))
    table, folder = write(tmp_path / "a.parquet"), str(tmp_path / "val")
    task = prepared(train=table, val=folder, classes=classes)
    assert task.classes == NAMES
    assert_right(task, "val")
    assert_right(prepared(train=folder, val=table), "val")


def test_bare_numbers_meet_names_by_number_with_a_warning(tmp_path):
    named, bare = write(tmp_path / "a.parquet"), write(tmp_path / "b.parquet", is_named=False)
    assert_right(task := prepared(train=named, val=bare), "val")
    assert "b.parquet lists no class names" in notes(task)
    task = prepared(train=bare, val=named)
    assert [row["label"] for row in task.dataset("val")] == task.classes * 8
    assert "matched to it by number" in notes(task)
    with pytest.raises(InputError, match="has the class green, which the training data lacks"):
        prepared(train=bare, val=write(tmp_path / "c.parquet", ["green", "red"]))


def test_names_that_cannot_be_read_are_said(tmp_path):
    write(tmp_path / "a0.parquet", label="kind")
    task = prepared(train=str(tmp_path / "a{0..0}.parquet"), label_column="kind")
    assert "Class names are not read from" in notes(task)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(("number", "problem"), [(-1, "marks a sample without a label"), (3, "only 0 to 2")])
def test_a_number_without_a_name_is_refused(tmp_path, either_way, split, number, problem):
    wrong = write(tmp_path / "b.parquet", numbers=[0, 1, 2, number])
    with pytest.raises(InputError, match=rf"b\.parquet has the label {number}, .*{problem}"):
        prepared(**{"train": write(tmp_path / "a.parquet"), split: wrong}).dataset(split)


def test_without_names_minus_one_is_a_class(tmp_path):
    path = write(tmp_path / "a.parquet", numbers=[-1, 1] * 4, is_named=False)
    assert prepared(train=path).classes == [-1, 1]


def test_a_run_scores_and_predicts_by_name(cli, tmp_path):
    files = write(tmp_path / "a.parquet"), write(tmp_path / "b.parquet", ["blue", "red"])
    keys = f"task.train={files[0]}", f"task.val={files[1]}", "train.max_steps=24", "eval.every=24"
    run = train(tmp_path / "run", "classification", *keys)
    assert column(run, "val/base/accuracy")[24] == 1
    unlabelled = write(tmp_path / "c.parquet", numbers=[-1])
    assert cli("predict", run.path, unlabelled, "-o", tmp_path / "out.jsonl", "--weights", "base")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["label"] == "blue"


@pytest.mark.ray
def test_a_released_run_keeps_to_its_numbers(tmp_path, cluster):
    fields = {"classes": [-1, 0, 1], "image": {"size": 4, "channels": 3}, "mean": [0.5], "std": [0.25]}
    (tmp_path / "classification.json").write_text(json.dumps({"version": 1, **fields}))
    path = write(tmp_path / "a.parquet", numbers=[-1, 0, 1])
    (task := Classification(Classification.Config(train=path, val=path))).load_assets(tmp_path)
    assert [row["label"] for row in task.dataset("val").take_all()] == [0, 1, 2]
