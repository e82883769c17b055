"""show, export, eval and predict, on runs that were trained without Ray."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import tasks
from harness import train, weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands") / "[red] it's $(a run)"
    settings = "eval.every=2", "checkpoint.every=2", "checkpoint.monitor=distance", "task.test=5"
    return train(folder, "Worsening", *settings, workers=2)


def test_show(cli, run):
    status, out, _ = cli("show", run.path, "--json")
    shown = json.loads(out)
    assert (status, shown["status"], shown["step"], shown["best_step"]) == (0, "finished", 6, 4)
    assert [(item["step"], item["path"]) for item in shown["checkpoints"]] == [
        (step, f"{run.path}/checkpoints/step-0000000{step}") for step in (2, 4, 6)
    ]
    assert "test/ema/loss" in shown["metrics"][-1]
    out = cli("show", run.path)[1]
    assert f"{shown['checkpoints'][-1]['metrics']['val/ema/loss']:.4f}" in out
    assert "is step 4" in out
    assert shlex.split(out.splitlines()[-1])[:3] == ["raywake", "export", run.path]


@pytest.mark.parametrize(
    ("options", "name", "step"),
    [
        ([], "ema", 4),
        (["--weights", "base", "--checkpoint", "last"], "base", 6),
        (["--checkpoint", 2], "ema", 2),
    ],
)
def test_export_one_file(cli, run, tmp_path, monkeypatch, options, name, step):
    monkeypatch.chdir(tmp_path)
    assert cli("export", run.path, "-o", "new/m.safetensors", *options)[:2] == (
        0,
        f"{tmp_path}/new/m.safetensors\n",
    )
    tasks.mlp().load_state_dict(state := load_file("new/m.safetensors"))
    torch.testing.assert_close(state, weights(run, name, step), rtol=0, atol=0)


def test_eval_gives_the_stored_scores(cli, run):
    assert json.loads(cli("eval", run.path, "--json")[1]) == pytest.approx(
        run.checkpoint(4).metrics, rel=1e-12
    )
    scores = json.loads(cli("eval", run.path, "--split", "test", "--weights", "base", "--json")[1])
    assert scores == pytest.approx({key: value for key, value in run.metrics[-1].items() if "/base/" in key})
    changed = json.loads(cli("eval", run.path, "task.val=3", "--json")[1])
    assert changed["val/ema/loss"] != pytest.approx(run.checkpoint(4).metrics["val/ema/loss"])


def test_an_exported_folder_needs_no_run(cli, tmp_path):
    trained = train(tmp_path / "run", "Prepared", f"task.file={tmp_path / 'calls'}")
    stored = {name: value for name, value in trained.checkpoint().metrics.items() if "/ema/" in name}
    for _ in range(2):  # the second replaces the first
        assert cli("export", tmp_path / "run", "-o", tmp_path / "model")[0] == 0
    shutil.rmtree(tmp_path / "run")
    assert json.loads(cli("eval", tmp_path / "model", "--json")[1]) == pytest.approx(stored)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "{tmp}"], "is not a run"),
        (["eval", "{run}/checkpoints/step-00000004"], "and --checkpoint 4"),
        (["eval", "{run}", "ema.decay=0.5"], "cannot change saved weights"),
        (["export", "{run}", "-o", "{run}/run.json/m.safetensors"], "run.json: File exists."),
        (["export", "{run}", "-o", "{tmp}/m.safetensors", "--weights", "emma"], "Did you mean ema?"),
        (["export", "{run}", "-o", "{tmp}/m", "--checkpoint", "5"], "2, 4, 6"),
        (["export", "{run}", "-o", "{run}"], "is not empty"),
        (["export", "{run}", "-o", "{run}/checkpoints/step-00000004/model.safetensors"], "own checkpoints"),
        (["export", "{run}", "-o", "{tmp}/m", "--sigma-rel", "0.1"], "need ema.posthoc=true"),
        (["export", "{run}", "-o", "{tmp}/m", "--sigma-rel", "0.1,0.2"], "one set of weights"),
        (["export", "{run}", "-o", "{tmp}/m", "--recompute-bn", "2"], "no BatchNorm layer"),
        (["eval", "{run}", "--sigma-rel", "0.1,0.5"], "at most 0.2886"),
        (["eval", "{run}", "--sigma-rel", "wide"], "takes numbers"),
        (["eval", "{run}", "--sigma-rel", "0.1", "--weights", "ema"], "Give one of them"),
        (["eval", "{run}", "--split", "dev"], "split named dev"),
        (["eval", "{run}", "--weights", "slow"], "Choose from: base, ema"),
        (["predict", "{run}", "{tmp}", "-o", "{tmp}/out"], "has no predict()"),
    ],
)
def test_refusals(cli, run, tmp_path, arguments, message):
    status, out, err = cli(*(item.format(run=run.path, tmp=tmp_path) for item in arguments))
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from raywake_service.cli.app import app; app(['--help'], standalone_mode=False)", "torch ray"),
        ("import raywake_service.cli.summary", "torch ray"),
        ("import raywake.optim, raywake.data; raywake.EMA", "ray pydantic omegaconf"),
        ("import raywake.training.loop", "ray raywake_service"),
        (
            "import raywake_service.launch.train, raywake_service.inference.evaluate",
            "torch._dynamo ray.train",
        ),
        ("import raywake.recipes.classification.sources", "torch"),
    ],
)
def test_imports_stay_light(code, absent):
    check = f"{code}\nimport sys; print(sorted(set({absent.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).splitlines()[-1] == "[]"


def test_an_export_of_a_hugging_face_model_loads_with_from_pretrained(cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    run = train(tmp_path / "run", "Language")
    folder = tmp_path / "model"
    assert cli("export", run.path, "-o", folder)[0] == 0
    (folder / "assets/card.md").write_text("mine")
    assert cli("export", run.path, "-o", folder)[0] == 0
    assert (folder / "assets/card.md").exists()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(dict(model.state_dict()), weights(run, "ema", "best"), rtol=0, atol=0)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("b") == 1
    assert cli("eval", folder)[0] == 0
