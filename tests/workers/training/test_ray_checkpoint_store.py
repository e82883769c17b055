"""The ways in which stock Ray Train loses a run. Each goes through Ray, on the shared cluster."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from harness import assert_same_weights, column, config_for, steps, training_state
from raywake_service import train

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

SNAPSHOT = "checkpoint_manager_snapshot.json"
SCORES = "task.scores=[nan, 3, inf, 1, 4, nan, 5, 2, 6, -inf]"
SETTINGS = [SCORES, "eval.every=1", "checkpoint={every: 1, keep: 2, monitor: score}", "workers.count=1"]


def go(folder, end, *more):
    return train(config_for(folder, "Scripted"), [*SETTINGS, f"train.max_steps={end}", *more])


def assert_whole(run, kept, straight):
    """The kept pairs and nothing else are in the store, Ray knows just them, and training was exact."""
    from ray.train import Result  # late: Ray reads the shared cluster's settings at import

    assert steps(run) == kept
    paths = {item.path for item in run.checkpoints}
    assert set(map(str, Path(run.path, "checkpoints").iterdir())) == paths
    for item in run.checkpoints:
        item.verify()
        assert training_state(item) == training_state(straight.checkpoint(item.step))
    result = Result.from_path(run.path)
    assert {checkpoint.path for checkpoint, _ in result.best_checkpoints} == paths
    assert result.checkpoint.path == run.checkpoint("last").path
    assert list(column(run, "train/loss")) == list(range(1, kept[-1] + 1))


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return harness.train(
        tmp_path_factory.mktemp("straight"),
        "Scripted",
        *SETTINGS,
        "checkpoint.keep=null",
        "train.max_steps=10",
    )


@pytest.fixture(scope="module")
def half(tmp_path_factory, cluster):
    """Six steps, through Ray."""
    return go(tmp_path_factory.mktemp("half"), 6)


@pytest.fixture
def folder(half, tmp_path):
    return shutil.copytree(half.path, tmp_path / "checkpoints")  # a run may be named as its store is


def test_scores_that_are_numpy_floats_or_missing(half, straight):
    assert_whole(half, [2, 4, 6], straight)


def test_a_kept_score_of_nan_and_no_orphan_twins_after_a_resume(folder, straight):
    assert (
        json.loads((folder / "checkpoints/step-00000006/manifest.json").read_text())["metrics"][
            "val/ema/score"
        ]
        is None
    )
    assert_whole(go(folder, 10), [4, 8, 10], straight)


def test_a_deleted_directory(folder, straight):
    shutil.rmtree(folder / "checkpoints/step-00000004")
    assert_whole(go(folder, 7), [2, 7], straight)


def test_an_empty_snapshot(folder, straight, capfd):
    (folder / SNAPSHOT).write_text("")
    assert_whole(go(folder, 7, "checkpoint.keep=1"), [4, 7], straight)
    assert "checkpoint.keep changes from 2 to 1" in capfd.readouterr().err


def test_a_missing_snapshot(folder, straight, capfd):
    (folder / SNAPSHOT).unlink()
    assert_whole(go(folder, 8), [4, 8], straight)
    assert "Resuming from step 6" in capfd.readouterr().err
    assert_whole(go(folder, 8, "checkpoint.keep=1"), [4, 8], straight)


def test_a_truncated_file(folder, straight, capfd):
    (folder / "checkpoints/step-00000006/model.safetensors").write_bytes(b"cut")
    assert_whole(go(folder, 6), [2, 4, 6], straight)
    err = capfd.readouterr().err
    assert "Warning:" in err
    assert "Resuming from step 4" in err
    assert_whole(go(folder, 6, "checkpoint.keep=1"), [4, 6], straight)  # the driver keeps Ray's list true


def test_many_kept_checkpoints_reach_ray_in_their_order(tmp_path):
    scores = [7 * step % 11 for step in range(1, 34)]  # with ties
    settings = [*SETTINGS, f"task.scores={scores}", "checkpoint.keep=30"]
    harness.train(tmp_path / "run", "Scripted", *settings, "workers.count=0", "train.max_steps=30")
    straight = harness.train(tmp_path / "straight", "Scripted", *settings, "train.max_steps=33")
    run = train(config_for(tmp_path / "run", "Scripted"), [*settings, "train.max_steps=33"])
    assert_whole(run, steps(straight), straight)


def test_a_name_that_ray_already_lists(tmp_path, capfd):
    """A listed checkpoint is damaged and a worker dies, so its step is saved again, under the same name."""
    settings = ["task.at=8", f"task.file={tmp_path / 'run'}", "train.max_steps=9", "workers.count=1"]
    settings.append("checkpoint={keep: 2, monitor: null}")
    run = train(config_for(tmp_path / "run", "Wrecker"), settings)
    assert "set aside" in capfd.readouterr().err
    straight = harness.train(tmp_path / "straight", "Noisy", *settings)
    assert_whole(run, [6, 9], straight)
    assert_same_weights(run, straight)
