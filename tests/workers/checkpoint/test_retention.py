"""Which checkpoints are written, under what names, and which stay."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

import raywake_service
from harness import column, config_for, contents, steps, train, weights
from raywake import InputError
from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.retention import to_prune
from raywake.storage.path import StoragePath
from raywake.training.ray import checkpoint_fs

SCORES = st.sampled_from([None, float("nan"), float("inf"), -float("inf"), -1.0, 0.0, 1.0, 2.0])


@given(
    st.lists(SCORES, min_size=1, max_size=8),
    st.integers(1, 4),
    st.sampled_from(["min", "max"]),
    st.booleans(),
)
def test_our_rule_is_rays(scores, keep, mode, monitored):
    """The driver prunes a finished run by itself, and must keep what Ray would."""
    from ray.train import CheckpointConfig
    from ray.train._internal.checkpoint_manager import _CheckpointManager
    from ray.train._internal.session import _TrainingResult

    monitor = "val/ema/x" if monitored else None
    ours = [Checkpoint(None, step, {"val/ema/x": score}, [], {}, "") for step, score in enumerate(scores)]
    manager, deleted = _CheckpointManager(CheckpointConfig(keep, monitor, mode)), set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            f"{_CheckpointManager.__module__}._delete_fs_path", lambda fs, fs_path: deleted.add(fs_path)
        )
        patch.setattr(manager, "_log_missing_score_attribute", lambda *_: None)
        for item in ours:
            metrics = {} if item.score(monitor) is None else {monitor: item.score(monitor)}
            manager.register_checkpoint(_TrainingResult(_Stored(item.step), metrics))
    config = SimpleNamespace(monitor=monitor, mode=mode, checkpoint=SimpleNamespace(keep=keep))
    assert {item.step for item in to_prune(ours, config)} == deleted


class _Stored:
    filesystem = None

    def __init__(self, path):
        self.path = path


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("{monitor: score}", [2, 4, 6]),
        ("{monitor: val/base/score}", [1, 4, 6]),
        ("{monitor: score, mode: max}", [1, 4, 6]),
        ("{monitor: null}", [5, 6]),
        ("{keep: null}", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_best_and_the_latest_stay(tmp_path, settings, kept):
    scores = "task.scores=[3, 1, nan, 2, -inf, nan]", "eval.every=1", "checkpoint={every: 1, keep: 2}"
    run = train(tmp_path, "Scripted", *scores, f"checkpoint={settings}")
    assert steps(run) == kept
    assert (
        len(list(tmp_path.glob("checkpoints/*")))
        == len(list(tmp_path.glob("checkpoints/*/*-EMA*")))
        == len(kept)
    )


def test_a_checkpoint_is_ranked_only_by_a_score_of_its_own_weights(cli, tmp_path):
    run = train(tmp_path, "Noisy", "eval.every=4", "train.max_steps=17", "checkpoint.keep=null")
    assert [item.step for item in run.checkpoints if item.metrics] == [12, 17]
    assert run.best_step in (12, 17)
    assert json.loads(cli("eval", tmp_path, "--json")[1]) == pytest.approx(
        run.checkpoint().metrics, rel=1e-12
    )


@pytest.mark.slow
def test_saving_by_the_clock_changes_no_result(tmp_path):
    settings = "train.max_steps=24", "eval.every=null", "checkpoint={every: null, keep: null}"
    timed = train(tmp_path / "timed", "Slow", *settings, "checkpoint.every_seconds=0.2", workers=2)
    assert 2 <= len(timed.checkpoints) < 24
    plain = train(tmp_path / "plain", "Regression", *settings, "checkpoint.every_seconds=3600", workers=2)
    assert steps(plain) == [24]
    assert timed.checkpoint("last").files == plain.checkpoint("last").files


def test_lowering_k_prunes_a_finished_run_and_nothing_else(tmp_path, capfd):
    settings = ["eval.every=1", "checkpoint={every: 1, monitor: distance, keep: null}"]
    train(tmp_path, "Worsening", *settings)
    before = contents(tmp_path)
    run = raywake_service.train(config_for(tmp_path, "Worsening"), [*settings, "checkpoint.keep=2"])
    assert (run.status, steps(run)) == ("finished", [3, 4, 6])
    assert (
        "already finished.\ncheckpoint.keep is now 2, which removes steps 1, 2, 5." in capfd.readouterr().err
    )
    after = contents(tmp_path)
    assert {name for name in after if after[name] != before.get(name)} == {"run.json", ".raywake-claim"}
    raywake_service.train(config_for(tmp_path, "Worsening"), [*settings, "checkpoint.keep=2"])
    assert "nothing to do" in capfd.readouterr().err
    assert contents(tmp_path) == after


def test_what_raywake_did_not_write_is_never_deleted(tmp_path):
    settings = "checkpoint={keep: 1, monitor: null}"
    train(tmp_path, "Regression", settings, "checkpoint.keep=2")
    store = tmp_path / "checkpoints"
    shutil.copytree(store / "step-00000003", store / "step-00000003-keep")
    for name in (
        "step-00000003/notes.txt",
        "step-00000009/plot.png",
        "old/model.safetensors",
        "README",
        ".x.partial",
    ):
        (store / name).parent.mkdir(exist_ok=True)
        (store / name).write_text("mine")
    (store / "empty").mkdir()
    (store / "latest").symlink_to("step-00000003-keep")
    mine = {name: data for name, data in contents(store).items() if data == b"mine" or "keep" in name}
    run = train(tmp_path, "Regression", settings, "train.max_steps=12")
    assert steps(run) == [12]
    assert "step-00000003-keep is a renamed checkpoint" in run.notes
    assert {name: data for name, data in contents(store).items() if "00012" not in name} == mine
    assert (store / "empty").is_dir()


def test_names_follow_the_template(tmp_path):
    template = "checkpoint.name={step:03d}-epoch={epoch}_{epoch:.1f}-{loss:.2f}-{val/base/loss}"
    run = train(tmp_path, "Regression", template, "checkpoint.every=2", "eval.every=4", "train.max_steps=4")
    ema, base = (column(run, f"val/{name}/loss")[4] for name in ("ema", "base"))
    names = ["002-epoch=0_0.7-none-none", f"004-epoch=1_1.3-{ema:.2f}-{base:.4f}"]
    assert [Path(item.path).name for item in run.checkpoints] == names
    run = train(tmp_path, "Regression", "checkpoint.name=s{step}")
    assert [Path(item.path).name for item in run.checkpoints] == [*names, "s6"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("epoch{epoch}", "needs {step}"),
        ("../{step}", "starts with a letter"),
        ("a/{step}", "letters, digits"),
        ("{step", "letters, digits"),
        ("{step:>999999d}", "try {step:06d}"),
        ("{step}-{loss:d}", "try {loss:.3f}"),
        ("{step}-{val/ema/lose}", "Did you mean val/ema/loss?"),
        ("{step}-{step.__class__}", "no metric"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=r"checkpoint\.name") as refusal:
        raywake_service.train(config_for(tmp_path, "Regression"), [f"checkpoint.name={template}"])
    assert message in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("choice", "step"), [("best", 4), ("last", 6)])
def test_the_final_model(cli, tmp_path, choice, step):
    from safetensors.torch import load_file

    settings = "eval.every=1", f"checkpoint={{every: 1, monitor: distance, final: {choice}}}"
    train(tmp_path, "Worsening", *settings, "train.max_steps=2")  # its final model is replaced
    run = train(tmp_path, "Worsening", *settings)
    assert json.loads(cli("show", tmp_path, "--json")[1])["final"] == {
        "step": step,
        "path": f"{tmp_path}/final",
    }
    for name, file in {"base": "model.safetensors", "ema": "model-EMA.safetensors"}.items():
        torch.testing.assert_close(
            load_file(tmp_path / "final" / file), weights(run, name, step), rtol=0, atol=0
        )


def test_no_final_model_is_written_over_the_users_own_or_when_it_is_off(tmp_path):
    assert train(tmp_path, "Regression", "checkpoint.final=null").final is None
    (tmp_path / "final").mkdir()
    (tmp_path / "final/model.safetensors").write_text("mine")
    assert "did not write" in train(tmp_path, "Regression", "train.max_steps=7").notes
    assert contents(tmp_path / "final") == {"model.safetensors": b"mine"}


def test_ray_finds_no_snapshot_in_a_new_run_that_is_named_checkpoints(tmp_path):
    store = checkpoint_fs.filesystem(StoragePath.at(run := tmp_path / "checkpoints"))
    assert store.get_file_info(f"{run}/{checkpoint_fs.SNAPSHOT}").type == fs.FileType.NotFound
    assert store.get_file_info(f"{run}/checkpoints/gone").type == fs.FileType.Directory
