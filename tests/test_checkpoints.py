"""What a checkpoint holds, and resuming from one."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import fs

import raywake_service
import tasks
from harness import assert_same_weights, column, config_for, train, weights
from raywake import InputError, RaywakeError
from raywake.checkpoint import files
from raywake.checkpoint.manifest import list_checkpoints
from raywake.checkpoint.tensors import pack, unpack
from raywake.history import SEGMENT_ROWS, HistoryWriter, read_history
from raywake.storage import Folder
from raywake_service import Run


def test_a_checkpoint_is_safetensors_and_json_with_a_manifest(tmp_path):
    run = train(tmp_path, "Noisy", workers=2)
    folder = Path(run.checkpoint("last").path)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["step"]) == (1, 6)
    assert manifest["metrics"]["val/ema/loss"] == column(run, "val/ema/loss")[6]
    stored = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}
    assert set(stored) == {"model.safetensors", "model-EMA.safetensors", "state.safetensors", "state.json"}
    for name, data in stored.items():
        assert manifest["files"][name] == {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    for name in ("base", "ema"):
        tasks.Noisy().build_model().load_state_dict(weights(run, name), strict=True)


@pytest.mark.parametrize(("workers", "loaders"), [(1, 0), (1, 2), (2, 0), (3, 2)])
def test_a_resume_in_mid_epoch_is_bit_identical(tmp_path, workers, loaders):
    settings = "task.train=40", "train.max_steps=12", "train.micro_batch_size=2", "ema.warmup=ratio"
    straight = train(tmp_path / "straight", "Noisy", *settings, workers=workers)
    settings = *settings, f"data.loader_workers={loaders}"
    stopped = train(tmp_path / "run", "Noisy", *settings, workers=workers, stop_at=2)
    assert (stopped.status, stopped.step) == ("stopped", 2)
    resumed = train(tmp_path / "run", "Noisy", *settings, workers=workers)
    assert_same_weights(straight, resumed)
    for name in ("train/loss", "val/ema/loss"):
        assert column(resumed, name) == column(straight, name)


def test_the_loss_scale_resumes(tmp_path):
    settings = "train.precision=fp16", "train.loss_scale={initial: 16, growth_interval: 4}"
    straight = train(tmp_path / "straight", "Noisy", *settings)
    train(tmp_path / "run", "Noisy", *settings, stop_at=2)
    resumed = train(tmp_path / "run", "Noisy", *settings)
    assert column(resumed, "train/loss_scale") == column(straight, "train/loss_scale")
    assert_same_weights(straight, resumed)


def test_another_worker_count_goes_on_with_the_same_batches(tmp_path):
    straight = train(tmp_path / "straight", "Regression")
    train(tmp_path / "run", "Regression", workers=3, stop_at=2)
    assert_same_weights(straight, train(tmp_path / "run", "Regression", workers=2), rtol=1e-4, atol=1e-5)


def test_a_stop_during_validation_records_no_score_and_the_resume_makes_up_for_it(tmp_path):
    straight = train(tmp_path / "straight", "Regression", "eval.batch_size=2", workers=2)
    stopped = train(tmp_path / "run", "Regression", "eval.batch_size=2", workers=2, stop_at=8)
    assert [(item.step, item.metrics) for item in stopped.checkpoints] == [(3, {})]
    assert not column(stopped, "val/base/loss")
    resumed = train(tmp_path / "run", "Regression", "eval.batch_size=2", workers=2)
    assert resumed.checkpoint(3).metrics == straight.checkpoint(3).metrics


def test_a_half_written_save_is_passed_over_and_the_history_has_each_step_once(tmp_path):
    straight = train(tmp_path / "straight", "Noisy")
    shutil.copytree(tmp_path / "straight", tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000006/manifest.json").unlink()
    resumed = train(tmp_path / "run", "Noisy")
    assert_same_weights(straight, resumed)
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3, 4, 5, 6]


def test_tied_weights_masks_and_extra_state_resume(tmp_path):
    straight = train(tmp_path / "straight", "Unusual")
    train(tmp_path / "run", "Unusual", stop_at=2)
    resumed = train(tmp_path / "run", "Unusual")
    assert_same_weights(straight, resumed)
    state = files.load_weights(resumed.checkpoint("last"), "ema")
    tasks.Stateful().load_state_dict(state, strict=True)
    assert state["_extra_state"] == {"calls": 6, "shape": (1, 2)}


@pytest.mark.parametrize(
    "change", ["run.seed=1", "train.batch_size=4", "task.train=30", "data.shuffle=false", "optim.name=sgd"]
)
def test_a_change_that_would_spoil_a_resume_is_refused(tmp_path, change):
    train(tmp_path, "Regression", stop_at=2)
    with pytest.raises(InputError, match=f"^{change.partition('=')[0]} was"):
        train(tmp_path, "Regression", change)
    assert Run(tmp_path).status == "stopped"


def test_changed_data_is_refused(tmp_path):
    (tmp_path / "size").write_text("20")
    train(tmp_path / "run", "FromFile", "task.file=size", stop_at=2, directory=tmp_path)
    (tmp_path / "size").write_text("30")
    with pytest.raises(InputError, match="samples was 20 and is 30"):
        train(tmp_path / "run", "FromFile", "task.file=size", directory=tmp_path)


def test_a_new_learning_rate_takes_effect_on_resume(tmp_path):
    train(tmp_path, "Regression", stop_at=2)
    run = train(tmp_path, "Regression", "optim.lr=0", "task.train=21")
    assert list(column(run, "train/lr").values()) == [0.01, 0.01, 0, 0, 0, 0]
    torch.testing.assert_close(weights(run, "base", 2), weights(run), rtol=0, atol=0)


def test_resume_never_and_must(tmp_path):
    with pytest.raises(InputError, match="has no checkpoint"):
        train(tmp_path, "Regression", "run.resume=must")
    train(tmp_path, "Regression", "run.resume=never", stop_at=2)
    with pytest.raises(InputError, match="has checkpoints"):
        train(tmp_path, "Regression", "run.resume=never")
    assert train(tmp_path, "Regression", "run.resume=must").step == 6


def test_a_directory_with_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "assets").mkdir()
    with pytest.raises(InputError, match="is not a run, but holds assets"):
        train(tmp_path, "Regression")
    assert [path.name for path in tmp_path.iterdir()] == ["assets"]


def test_an_altered_file_is_caught(tmp_path):
    file = Path(train(tmp_path, "Regression", stop_at=2).checkpoint().path, "model-EMA.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match=r"model-EMA\.safetensors does not match its hash"):
        train(tmp_path, "Regression")


def test_a_newer_format_is_refused(tmp_path):
    manifest = Path(train(tmp_path, "Regression").checkpoint().path, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match=r"version 99\. Upgrade"):
        Run(tmp_path)


def test_state_survives_json_and_nothing_is_pickled():
    state = {1: (torch.ones(2), [None, -float("inf")]), "$tensor": {"a": np.arange(3)}}
    tensors = {}
    back = unpack(json.loads(json.dumps(pack(state, tensors), allow_nan=False)), tensors)
    assert repr(back) == repr(state)
    with pytest.raises(RaywakeError, match="no pickles"):
        pack({"a": object()}, {})


def test_storage_that_is_not_a_local_path(tmp_path):
    remote = Folder(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "run", "store://")
    for name in ("metrics", "checkpoints/one"):
        (tmp_path / "run" / name).mkdir(parents=True)  # an object store needs no directories
    contents = files.Contents({"base": {"w": torch.ones(3)}}, {"part": {"n": 1}})
    files.save(remote / "checkpoints/one", 1, {}, contents)
    (found,) = list_checkpoints(remote)
    assert found.path == "store://run/checkpoints/one"
    torch.testing.assert_close(vars(files.load(found)), vars(contents))

    first = HistoryWriter(remote, 0)
    for step in range(1, SEGMENT_ROWS + 20):
        first.add({"step": step, "attempt": 1})
    first.flush()
    second = HistoryWriter(remote, SEGMENT_ROWS + 5)
    second.add({"step": SEGMENT_ROWS + 6, "attempt": 2})
    second.flush()
    assert [row["attempt"] for row in read_history(remote)] == [1] * (SEGMENT_ROWS + 5) + [2]


def test_an_error_in_validation_does_not_lose_the_training_before_it(tmp_path):
    (bug := tmp_path / "bug").touch()
    with pytest.raises(InputError, match="declares the metric mae"):
        train(tmp_path / "run", "Misnamed", f"task.file={bug}", workers=2)
    assert [item.step for item in Run(tmp_path / "run").checkpoints] == [3]
    bug.unlink()
    assert list(column(train(tmp_path / "run", "Misnamed", f"task.file={bug}"), "val/ema/mae")) == [3, 6]


@pytest.mark.parametrize("shorter", ["train.max_steps=5", "train.epochs=1"])
def test_a_run_that_is_past_the_configs_end_is_left_as_it_is(tmp_path, capfd, shorter):
    record = train(tmp_path, "Regression").to_dict()
    assert raywake_service.train(config_for(tmp_path, "Regression"), [shorter]).to_dict() == record
    assert "already at step 6, past" in capfd.readouterr().err
