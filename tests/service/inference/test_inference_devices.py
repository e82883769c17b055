"""Which device `eval`, `predict`, `export` and `features` use. The GPU is the shadow."""

import json

import pytest
import torch
from PIL import Image

from encoders import tiny_backbone
from harness import column, train, weights
from raywake_service import load
from shadow import GPU
from tagging_files import OTHERS
from tiny_recipes import recipe

pytestmark = pytest.mark.slow
ON_GPU, ON_CPU = "Running on GPU 0 (The shadow GPU). To use the CPU, add ", "Running on the CPU."
SHORT = "train.max_steps=2", "eval.every=2"


def uses_gpu(shadow, cli, *arguments):
    """Whether the command has put anything on the GPU. It must say so, and succeed."""
    before = len(shadow.of("upload"))
    status, _, error = cli(*arguments)
    assert status == 0, error
    used = len(shadow.of("upload")) > before
    assert (ON_GPU if used else ON_CPU) in error
    return used


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("transformer", "The", ["task.new_bytes=3"]),
        ("convnet", None, []),
        ("lebert", OTHERS[:5], []),
        ("retrieval", "picture of red", []),
    ],
)
def test_a_recipe_is_scored_exported_and_used_on_a_gpu(tmp_path, shadow, cli, name, text, keys):
    run = train(tmp_path / "run", *recipe(name, tmp_path, 0), *SHORT, *keys, device=GPU)
    status, out, error = cli("eval", run.path, "--json")
    assert (status, ON_GPU + "workers.gpu=false" in error) == (0, True)
    assert json.dumps(column(run, "val/ema/loss")[2]) in out

    assert cli("export", run.path, "-o", tmp_path / "model")[0] == 0
    (tmp_path / "in.txt").write_text(text or "", "utf-8")
    source = tmp_path / ("in.txt" if text else "images/0/0.png")
    predict = "predict", tmp_path / "model", source, "-o"
    assert uses_gpu(shadow, cli, *predict, tmp_path / "gpu.jsonl")
    assert not uses_gpu(shadow, cli, *predict, tmp_path / "cpu.jsonl", "workers.gpu=false")
    assert (tmp_path / "gpu.jsonl").read_text() == (tmp_path / "cpu.jsonl").read_text() != ""


def test_eval_and_export_keep_off_the_gpu_when_asked_and_load_always_does(tmp_path, shadow, cli):
    run = train(tmp_path / "run", "wide_tasks:Normed", *SHORT, device=GPU)
    export = "export", run.path, "--recompute-bn", 2, "-o"
    assert uses_gpu(shadow, cli, *export, tmp_path / "gpu.safetensors")
    assert not uses_gpu(shadow, cli, *export, tmp_path / "cpu.safetensors", "workers.gpu=false")
    assert (tmp_path / "gpu.safetensors").read_bytes() == (tmp_path / "cpu.safetensors").read_bytes()
    assert not uses_gpu(shadow, cli, "eval", run.path, "workers.gpu=false")
    state = load(run.path).state_dict()
    assert all(tensor.is_cpu for tensor in state.values())
    torch.testing.assert_close(state, weights(run, "ema"))


@pytest.fixture
def features(tmp_path):
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (20, 10), "red").save(tmp_path / "pictures/red.png")
    return "features", tmp_path / "pictures", "--backbone", tiny_backbone(tmp_path / "net", "resnet"), "-o"


def test_features_are_made_on_either_device(tmp_path, shadow, cli, features):
    assert uses_gpu(shadow, cli, *features, tmp_path / "gpu.tsv")
    assert not uses_gpu(shadow, cli, *features, tmp_path / "cpu.tsv", "--cpu")
    assert (tmp_path / "gpu.tsv").read_text() == (tmp_path / "cpu.tsv").read_text()


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_full_gpu_gives_the_way_to_the_cpu(tmp_path, shadow, cli, monkeypatch, features, kind):
    def full(*_, **__):
        raise kind("CUDA error: out of memory")

    run = train(tmp_path / "run", "Regression", *SHORT, device=GPU)
    monkeypatch.setattr(torch.nn.Module, "_apply", full)
    for command, fix in (("eval", run.path), "workers.gpu=false"), ((*features, tmp_path / "o.tsv"), "--cpu"):
        status, _, error = cli(*command)
        assert status == 1
        assert f"GPU 0 ran out of memory. A run that is training may be using it. Add {fix} to" in error
