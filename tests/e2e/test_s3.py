"""Runs on a real S3 server, which sometimes fails."""

import itertools

import pytest

import raywake_service
from harness import assert_same_weights, column, config_for, steps, train
from raywake import InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake_service import Run

LATEST_TWO = "checkpoint={keep: 2, monitor: null}"


def names(location):
    """Of the objects under a place."""
    return {name for name, info in StoragePath.at(location).entries(recursive=True).items() if info.is_file}


def test_resume_fall_back_prune_export_and_init(s3, cli, tmp_path):
    settings = LATEST_TWO, "train.max_steps=12"
    straight = train(tmp_path / "straight", "Noisy", *settings, workers=2)
    train(uri := f"{s3.uri}/a run", "Noisy", LATEST_TWO, workers=2)
    run = StoragePath.at(uri)
    run.write("checkpoints/step-00000006/model.safetensors", cut := b"cut off")
    for name in ("step-00000003/mine.txt", "step-00000006/my notes/a.txt"):
        run.write(f"checkpoints/{name}", b"mine")

    resumed = train(uri, "Noisy", *settings, workers=2)
    assert "Resuming from step 3" in resumed.notes
    assert_same_weights(straight, resumed)
    assert column(resumed, "train/loss") == column(straight, "train/loss")
    assert names(f"{uri}/checkpoints") == names(f"{straight.path}/checkpoints") | {"step-00000003/mine.txt"}
    assert run.read("damaged/step-00000006/model.safetensors") == cut
    assert run.read("damaged/step-00000006/my notes/a.txt") == b"mine"
    assert len(names(f"{uri}/tensorboard")) == 2

    assert cli("export", uri, "-o", f"{s3.uri}/m.safetensors")[0] == 0
    scored = train(tmp_path / "scored", "Noisy", f"init.weights={s3.uri}/m.safetensors", "train.max_steps=0")
    assert column(scored, "val/base/loss")[0] == pytest.approx(column(resumed, "val/ema/loss")[12])
    assert steps(raywake_service.train(config_for(uri, "Noisy"), [*settings, "checkpoint.keep=1"])) == [12]


def test_an_upload_that_fails_for_a_while_is_retried(s3):
    tries = itertools.count(1)  # more than pyarrow retries by itself
    s3.fails = lambda method, path: method in ("PUT", "POST") and "model-EMA" in path and next(tries) <= 7
    run = train(s3.uri, "Regression")
    assert next(tries) > 8
    assert steps(run) == [3, 6]
    run.checkpoint(3).verify()


def test_a_file_of_many_parts_arrives_whole(s3):
    data = bytes(range(251)) * 300_000
    StoragePath.at(s3.uri).write("large", data[:5], memoryview(data)[5:])
    assert StoragePath.at(s3.uri).read("large") == data


def test_wrong_credentials_are_refused_at_once(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="your credentials"):
        raywake_service.train(config_for(s3.uri, "Regression"))


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_through_ray_a_store_that_stays_down_fails_the_run_and_the_same_command_resumes(s3, tmp_path):
    down = []

    def goes_down(method, path):
        if "step-00000009/state.safetensors" in path:
            down.append(path)
        return bool(down)

    s3.fails = goes_down
    settings = [LATEST_TWO, "train.max_steps=15", "run.retry_seconds=2"]
    with pytest.raises(
        RaywakeError, match=r"^Step 9 could not be saved.*has been failing.*of step 6, is kept"
    ):
        raywake_service.train(config_for(s3.uri, "Noisy"), settings)

    tries = itertools.count()  # now only Ray's own first writes fail
    s3.fails = lambda method, path: method in ("PUT", "POST") and "snapshot.json" in path and next(tries) < 7
    earlier = Run(s3.uri)
    assert steps(earlier) == [3, 6]
    for checkpoint in earlier.checkpoints:
        checkpoint.verify()
    run = raywake_service.train(config_for(s3.uri, "Noisy"), settings)
    straight = train(tmp_path, "Noisy", *settings, workers=2)
    assert_same_weights(run, straight)
    assert names(f"{s3.uri}/checkpoints") == names(tmp_path / "checkpoints")
