"""Checkpoints that were cut off, altered or robbed of a file."""

import shutil
from pathlib import Path

import pytest
import torch

import raywake_service
from harness import assert_same_weights, column, config_for, contents, make_job, steps, train, weights
from raywake import InputError
from raywake_service.launch.resume import plan_resume

LONGER = "train.max_steps=9"
EMA_FILE = "model-EMA.safetensors"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def alter(path):
    data = path.read_bytes()
    path.write_bytes(data.replace(b'"step": 6', b'"step": 5') if path.suffix == ".json" else data[:-1] + b"!")
    assert path.read_bytes() != data


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    return train(folder / "short", "Noisy"), train(folder / "long", "Noisy", LONGER)


@pytest.fixture
def last(runs, tmp_path):
    """The last checkpoint's directory, in a copy of the short run at tmp_path/run."""
    return Path(shutil.copytree(runs[0].path, tmp_path / "run"), "checkpoints/step-00000006")


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        (name, harm)
        for name in ("model.safetensors", EMA_FILE, "state.safetensors", "state.json", "manifest.json")
        for harm in (truncate, alter, Path.unlink)
        if (name, harm) != (EMA_FILE, Path.unlink)
    ],
)
def test_a_resume_falls_back_loudly_and_sets_the_damaged_one_aside(runs, last, tmp_path, name, harm):
    harm(last / name)
    (last / "notes.txt").write_text("mine")
    damaged = contents(last)
    run = train(tmp_path / "run", "Noisy", LONGER)
    assert str(last / name) in run.notes
    assert f"set aside in {tmp_path}/run/damaged/step-00000006" in run.notes
    assert "Resuming from step 3" in run.notes
    assert contents(tmp_path / "run/damaged/step-00000006") == damaged
    assert [Path(item.path).name for item in run.checkpoints] == [f"step-0000000{step}" for step in (3, 6, 9)]
    assert_same_weights(runs[1], run)
    assert column(run, "train/loss") == column(runs[1], "train/loss")


@pytest.mark.slow
def test_all_ranks_fall_back_together_and_a_second_damaged_one_has_its_own_place(tmp_path):
    train(tmp_path, "Noisy", workers=2)
    for harm in (alter, truncate):
        harm(tmp_path / "checkpoints/step-00000006/model.safetensors")
        assert "Resuming from step 3" in train(tmp_path, "Noisy", workers=2).notes
    assert sorted(path.name for path in (tmp_path / "damaged").iterdir()) == [
        "step-00000006",
        "step-00000006-2",
    ]


@pytest.mark.parametrize("harm", [truncate, alter])
def test_with_no_sound_checkpoint_the_run_does_not_start_over(last, tmp_path, harm):
    for folder in last.parent.iterdir():
        harm(folder / "model.safetensors")
    before = contents(last.parent)
    with pytest.raises(InputError, match=r"(?s)no sound checkpoint.*00003/model\.safetensors"):
        train(tmp_path / "run", "Noisy", LONGER)
    assert contents(last.parent) == before


def test_a_finished_run_whose_end_is_damaged_has_work_to_do(last, tmp_path):
    assert plan_resume(make_job(tmp_path / "run", "Noisy")).no_steps
    alter(last / EMA_FILE)
    start = plan_resume(make_job(tmp_path / "run", "Noisy"))
    assert (start.no_steps, start.latest.step) == (None, 3)


def test_show_warns_and_export_refuses(cli, last, tmp_path):
    truncate(last / "manifest.json")
    alter(last.parent / "step-00000003" / EMA_FILE)
    status, out, _ = cli("show", tmp_path / "run")
    assert (status, f"Warning: {last}/manifest.json is damaged" in out) == (0, True)
    status, _, err = cli("export", tmp_path / "run", "-o", tmp_path / "m.safetensors")
    assert (status, f"{EMA_FILE} does not match its hash" in err) == (2, True)
    assert not (tmp_path / "m.safetensors").exists()


def test_a_damaged_best_checkpoint_displaces_no_sound_one(tmp_path):
    settings = ["eval.every=1", "checkpoint={every: 1, monitor: distance, keep: 6}"]
    train(tmp_path, "Worsening", *settings)
    alter(tmp_path / "checkpoints/step-00000004/state.safetensors")
    shutil.copytree(tmp_path, resumed := tmp_path.with_name(f"{tmp_path.name}-resumed"))
    settings.append("checkpoint.keep=1")
    assert steps(raywake_service.train(config_for(tmp_path, "Worsening"), settings)) == [3, 6]
    assert steps(train(resumed, "Worsening", *settings, "train.max_steps=7")) == [3, 7]
    assert (tmp_path / "damaged/step-00000004").is_dir()
    assert (resumed / "damaged/step-00000004").is_dir()


def test_the_final_model_is_never_from_a_damaged_checkpoint(tmp_path):
    settings = "eval.every=1", "checkpoint={every: 1, monitor: distance, keep: null}", "task.test=4"
    train(tmp_path, "Worsening", *settings)
    alter(tmp_path / "checkpoints/step-00000004/model.safetensors")
    run = train(tmp_path, "Worsening", *settings, LONGER)
    assert (run.final.step, run.best_step, run.metrics[-1]["step"]) == (4, 3, 3)  # the last sound copy stays
    alter(tmp_path / "final/model.safetensors")
    alter(tmp_path / "checkpoints/step-00000003/model.safetensors")
    final = train(tmp_path, "Worsening", *settings, "train.max_steps=10").final
    assert final.step == 5
    final.verify()


@pytest.mark.parametrize("choice", ["best", "last"])
def test_restarting_a_lost_twin_keeps_its_copy_in_the_final_model(last, tmp_path, choice):
    (last / EMA_FILE).unlink()
    before = contents(tmp_path / "run/final")
    assert plan_resume(make_job(tmp_path / "run", "Noisy", "ema.restart_if_missing=true")).no_steps
    train(tmp_path / "run", "Noisy", "ema.restart_if_missing=true", f"checkpoint.final={choice}")
    assert contents(tmp_path / "run/final") == before


def test_a_missing_twin_is_an_error_that_names_the_way_on(cli, runs, last, tmp_path):
    (last / EMA_FILE).unlink()
    message = r"^Unable to find the associated EMA weights.*ema\.restart_if_missing=true"
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        raywake_service.train(config_for(tmp_path / "run", "Noisy"), [LONGER])
    assert contents(tmp_path / "run") == before
    err = cli("export", tmp_path / "run", "--checkpoint", "last", "-o", tmp_path / "m.safetensors")[2]
    assert err.startswith("Error: Unable to find the associated EMA weights")
    assert "Warning: Unable to find" in cli("show", tmp_path / "run")[1]

    run = train(tmp_path / "run", "Noisy", "train.max_steps=7", "ema.restart_if_missing=true")
    assert "ema starts again from the base weights" in run.notes
    before, after = weights(runs[0])["0.weight"], weights(run)["0.weight"]
    torch.testing.assert_close(weights(run, "ema")["0.weight"], 0.8 * before + 0.2 * after)


def test_pruning_spares_a_checkpoint_that_has_lost_its_twin(last, tmp_path):
    (last / EMA_FILE).unlink()
    before, settings = contents(last), (LONGER, "checkpoint.keep=1", "ema.restart_if_missing=true")
    run = train(tmp_path / "run", "Noisy", *settings)
    assert contents(tmp_path / "run/damaged/step-00000006") == before
    assert ("has lost model-EMA.safetensors" in run.notes, steps(run)[-1]) == (True, 9)


def test_a_twin_is_not_needed_with_the_ema_off_and_can_be_added_later(last, tmp_path):
    (last / EMA_FILE).unlink()
    assert steps(train(tmp_path / "run", "Noisy", LONGER, "ema=null")) == [3, 6, 9]
    with pytest.raises(InputError, match=r"^Unable to find the associated EMA weights"):
        train(tmp_path / "run", "Noisy", "train.max_steps=12")
    run = train(tmp_path / "run", "Noisy", "train.max_steps=12", "ema.restart_if_missing=true")
    assert run.checkpoint("last").weights == ["base", "ema"]
    assert steps(run) == [3, 9, 12]  # that of step 6 has lost its EMA file
    assert (tmp_path / "run/damaged/step-00000006/model.safetensors").exists()


def test_a_manifest_cannot_name_a_file_outside_its_directory(last, tmp_path, capfd):
    (tmp_path / "run/mine").write_text("mine")
    manifest = last / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"state.json"', '"../../mine"'))
    shutil.copy(manifest, (other := last.with_name("other")).mkdir() or other / ".removing")
    train(tmp_path / "run", "Noisy", "checkpoint.keep=1")
    assert "its list of files is not valid" in capfd.readouterr().err
    assert (tmp_path / "run/mine").exists()
