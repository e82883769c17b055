"""`--overwrite`, `raywake runs` and `raywake_service.load`."""

import json
import re

import pytest
import torch

import raywake
import raywake_service
import tasks
from harness import SUPPORT, assert_same_weights, config_for, contents, train, weights
from raywake.checkpoint import store
from raywake.storage.run_layout import FOLDERS, WORK
from raywake_service import Run

HERE = "workers.count=0", "workers.threads=1"


def overwrite(folder, task, *keys):
    return raywake_service.train(config_for(folder, task), [*HERE, *keys], overwrite=True)


def names(folder):
    """The files of a run, without the times in their names."""
    return sorted(re.sub(r"(?<=logs/)\d.*|(?<=tfevents).*", "", name) for name in contents(folder))


def test_overwrite_gives_a_new_run_and_deletes_only_what_raywake_wrote(cli, tmp_path):
    folder = tmp_path / "run"
    old = train(
        folder,
        "Prepared",
        f"task.file={tmp_path}/calls",
        "ema.posthoc=true",
        "train.max_steps=12",
        "log.profile_step=2",
    )
    assert cli("eval", folder, "--sigma-rel", "0.1")[0] == 0
    (folder / "checkpoints" / old.checkpoints[0].name / "manifest.json").write_text("{")
    mine = [f"{name}/notes.txt" for name in FOLDERS if name != WORK]
    mine += ["model.safetensors", f"checkpoints/{old.checkpoints[-1].name}/notes.txt"]
    for name in mine:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    nested = train(folder / "trial", "Regression").to_dict()

    run, fresh = overwrite(folder, "Noisy", "run.seed=3"), train(tmp_path / "fresh", "Noisy", "run.seed=3")
    assert_same_weights(run, fresh)
    assert [row["step"] for row in run.metrics] == [row["step"] for row in fresh.metrics]
    assert [name for name in names(folder) if not name.startswith("trial/")] == sorted(
        names(fresh.path) + mine
    )
    assert Run(folder / "trial").to_dict() == nested


def test_overwrite_from_the_command_line_takes_no_setting_from_the_old_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    keys = config_for(tmp_path / "run", "Regression")
    train(tmp_path / "run", keys)
    del keys["checkpoint"]
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    arguments = "train", tmp_path / "job.yaml", *HERE, "train.batch_size=4"
    status, _, err = cli(*arguments)
    assert (status, "--overwrite" in err) == (2, True)
    assert cli(*arguments, "--overwrite")[0] == 0
    assert Run(tmp_path / "run").to_dict()["config"]["checkpoint"]["every"] == "auto"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("task.wrong=1", "task.wrong"),
        ("run.resume=must", "run.resume is must"),
        ("init.weights={run}", "--overwrite would delete"),
        ("init.weights={run}/final/model.safetensors", "--overwrite would delete"),
        ("init.weights={run}/nothing", "there is no file or folder"),
    ],
)
def test_a_refused_overwrite_deletes_nothing(tmp_path, key, message):
    train(tmp_path, "Regression")
    before = contents(tmp_path)
    with pytest.raises(raywake.InputError, match=message):
        overwrite(tmp_path, "Regression", key.format(run=tmp_path))
    assert contents(tmp_path) == before


def test_overwrite_does_not_take_over_a_folder_that_is_no_run(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/model.safetensors").write_text("another program's")
    with pytest.raises(raywake.InputError, match="is not a run, but holds checkpoints"):
        overwrite(tmp_path, "Regression")
    assert list(contents(tmp_path)) == ["checkpoints/model.safetensors"]


def test_an_overwrite_that_is_cut_short_says_so_and_can_be_run_again(tmp_path, monkeypatch):
    train(tmp_path / "run", "Regression")
    with monkeypatch.context() as patch:
        patch.setattr(store, "remove_all", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            overwrite(tmp_path / "run", "Noisy")
    assert "--overwrite was cut short" in Run(tmp_path / "run").to_dict()["error"]
    (tmp_path / "run/run.json").write_text('{"format": "rayw')
    assert_same_weights(overwrite(tmp_path / "run", "Noisy"), train(tmp_path / "fresh", "Noisy"))


def test_runs_lists_nested_stopped_and_unreadable_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("runs")[::2] == (
        2,
        f"Error: There is no folder {tmp_path}/runs. Give the one that holds the runs.\n",
    )
    best = train("runs/[red]a b", "Regression")
    train("runs/[red]a b/inner", "Regression", stop_at=2)
    (tmp_path / "runs/group/broken").mkdir(parents=True)
    (tmp_path / "runs/group/broken/run.json").write_text("{")
    (tmp_path / "runs/group/circle").symlink_to(tmp_path / "runs")
    status, out, _ = cli("runs", "--json")
    listed = json.loads(out)
    assert [(run["name"], run["status"], run["step"]) for run in listed] == [
        ("runs/[red]a b", "finished", 6),
        ("runs/[red]a b/inner", "stopped", 2),
        ("runs/group/broken", "unreadable", 0),
    ]
    assert (status, listed[0]["best_score"]) == (0, best.checkpoint("best").metrics["val/ema/loss"])
    header, first, *rest = cli("runs", ".")[1].splitlines()
    assert header.split() == ["RUN", "STATUS", "STEP", "TASK", "BEST"]
    assert first.startswith("runs/[red]a b  ")
    assert len(rest) == 2


def test_runs_lists_an_object_store(cli, s3):
    train(f"{s3.uri}/group/a", "Regression")
    assert [run["name"] for run in json.loads(cli("runs", s3.uri, "--json")[1])] == [f"{s3.uri}/group/a"]
    assert overwrite(f"{s3.uri}/group/a", "Noisy", "train.max_steps=3").step == 3


@pytest.mark.parametrize(
    ("options", "name", "which"),
    [({}, "ema", 3), ({"weights": "base", "checkpoint": "last"}, "base", 6), ({"checkpoint": 6}, "ema", 6)],
)
def test_load_gives_the_chosen_weights_in_eval_mode(tmp_path, options, name, which):
    run = train(tmp_path, "Noisy", "checkpoint.mode=max")
    assert run.best_step == 3
    generator = torch.get_rng_state()
    model = raywake_service.load(tmp_path, **options)
    torch.testing.assert_close(dict(model.state_dict()), weights(run, name, which), rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), generator)


def test_load_takes_an_export_and_needs_no_data(cli, tmp_path, monkeypatch):
    run = train(tmp_path / "run", "Prepared", f"task.file={tmp_path}/calls")
    assert cli("export", run.path, "-o", tmp_path / "export")[0] == 0
    monkeypatch.setattr(tasks.Prepared, "dataset", None)
    model = raywake_service.load(tmp_path / "export")
    torch.testing.assert_close(dict(model.state_dict()), weights(run, "ema", "best"), rtol=0, atol=0)
    with pytest.raises(raywake.InputError, match="has no weights named base"):
        raywake_service.load(tmp_path / "export", "base")
