"""A run's averages: their settings, other optimizers beside them, and BatchNorm statistics."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tasks
from harness import assert_same_weights, column, make_job, train, weights
from raywake.checkpoint import save_load
from raywake.data import Loader
from raywake.ema.decay import Decay
from raywake.events import Message
from raywake.training.diagnostics import too_slow
from raywake.training.in_process import train_in_process
from reference import assert_matches, plain_torch


def test_named_averages_are_each_tracked_scored_and_saved(tmp_path):
    averages = "{slow: {decay: 0.95}, half: {half_life: 16}, sparse: {decay: 0.9, every: 2, device: cpu}}"
    run = train(
        tmp_path / "run",
        "Regression",
        f"ema.averages={averages}",
        "checkpoint={every: 1, keep: null}",
        workers=2,
    )
    decays = {"ema": [0.8] * 6, "slow": [0.95] * 6, "half": [0.5**0.5] * 6, "sparse": [1, 0.81] * 3}
    for name, each_step in decays.items():
        expected = tasks.mlp().state_dict()
        for step, decay in enumerate(each_step, 1):
            expected = {
                key: decay * expected[key] + (1 - decay) * w for key, w in weights(run, "base", step).items()
            }
        torch.testing.assert_close(save_load.load_weights(run.checkpoint("last"), name), expected)
    assert len({run.checkpoint("last").metrics[f"val/{name}/loss"] for name in ("base", *decays)}) == 5
    assert (tmp_path / "run/checkpoints/step-00000006/model-EMA-slow.safetensors").exists()


def test_before_its_start_the_average_is_the_present_weights(tmp_path):
    run = train(tmp_path, "Noisy", "ema.start_step=4", "ema.every=2")
    torch.testing.assert_close(weights(run, "ema", 3), weights(run, "base", 3), rtol=0, atol=0)
    assert column(run, "val/ema/loss")[3] == column(run, "val/base/loss")[3]
    assert column(run, "val/ema/loss")[6] != column(run, "val/base/loss")[6]


def test_saving_at_a_validation_keeps_base_and_twin_apart(tmp_path):
    train(tmp_path, "Regression", "train.max_steps=3", "eval.weights=ema")
    assert_matches(train(tmp_path, "Regression", "eval.weights=ema"), plain_torch(tasks.Regression()))


def test_the_buffers_of_the_average_follow_the_live_ones(tmp_path):
    run = train(
        tmp_path, "Noisy", "train.max_steps=90", "eval.every=90", "checkpoint.every=null", "optim.lr=0.001"
    )
    live, averaged = (weights(run, name)["2.running_mean"] for name in ("base", "ema"))
    assert (live - averaged).norm() < 0.1 * live.norm()
    assert column(run, "val/ema/loss")[90] == pytest.approx(column(run, "val/base/loss")[90], rel=0.1)


@pytest.mark.slow
def test_keys_have_no_wrapper_prefixes_and_a_run_resumes_with_compiling_off(tmp_path):
    (switch := tmp_path / "compile").touch()
    settings = f"task.file={switch}", "ema.posthoc=true", "optim.groups=[{match: 0.bias, lr: 0.01}]"
    stopped = train(tmp_path / "run", "Compiled", *settings, workers=2, stop_at=2)
    for name in ("base", "ema"):
        tasks.mlp().load_state_dict(weights(stopped, name), strict=True)
    switch.unlink()
    train(tmp_path / "run", "Compiled", *settings, stop_at=1)
    switch.touch()
    assert_matches(train(tmp_path / "run", "Compiled", *settings), plain_torch(tasks.Regression()))


def test_a_decay_too_slow_for_the_run_is_warned_of_before_training(tmp_path):
    job, events = make_job(tmp_path, "Regression", "ema.decay=0.9999", "train.max_steps=500"), []
    train_in_process(job, False, 1, events.append, lambda: True)
    before_training = events[: [isinstance(event, Message) for event in events].index(False)]
    assert [note.text for note in before_training if note.warning] == [
        "ema is too slow for 500 steps: 95% of it will still be the starting weights. Try ema.decay=0.98."
    ]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"decay": 0.98}, None),
        ({"decay": 0.9999, "warmup": "ratio"}, None),
        ({"sigma_rel": 0.2}, None),
        ({"half_life": 4000}, "50% of it will still be the starting weights. Try ema.half_life=278."),
        (
            {"decay": 0.98, "start_step": 480},
            "67% of it will still be the starting weights. Try ema.decay=0.5.",
        ),
        ({"decay": 0.98, "start_step": 495}, "Try ema.decay=0.1."),
        ({"decay": 0.5, "every": 600}, "Try ema.every=1."),
        ({"decay": 0.5, "start_step": 500}, "only a copy."),
    ],
)
def test_what_counts_as_too_slow(settings, advice):
    warning = too_slow("ema", Decay(**settings, batch_size=8), 500)
    assert warning is None if advice is None else warning.endswith(advice)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (
            "{name: sgd, momentum: 0.9, nesterov: true}",
            lambda p, lr: torch.optim.SGD(p, lr, 0.9, nesterov=True),
        ),
        ("{name: adam, weight_decay: 0.1}", lambda p, lr: torch.optim.Adam(p, lr, weight_decay=0.1)),
        (
            "{name: torch.optim.RMSprop, args: {alpha: 0.5}}",
            lambda p, lr: torch.optim.RMSprop(p, lr, alpha=0.5),
        ),
        ("{name: 'tasks:Slowing'}", tasks.Slowing),
    ],
)
def test_other_optimizers_match_plain_torch_across_a_resume(tmp_path, settings, make):
    overrides = f"optim={settings}", "train.micro_batch_size=3"
    train(tmp_path, "Regression", *overrides, workers=2, stop_at=2)
    assert_matches(train(tmp_path, "Regression", *overrides), plain_torch(tasks.Regression(), optimizer=make))


def test_an_unfused_optimizer_skips_what_the_fused_one_skips(tmp_path):
    settings = (
        "task.at=2",
        "train.precision=fp16",
        "train.loss_scale={initial: 1.0e+9, backoff: 1.0e-3}",
        "optim.eps=0.01",
    )
    fused = train(tmp_path / "fused", "NotFiniteOnce", *settings)
    unfused = train(tmp_path / "unfused", "NotFiniteOnce", *settings, "optim.name=torch.optim.AdamW")
    assert column(unfused, "train/loss_scale") == column(fused, "train/loss_scale")
    assert_same_weights(fused, unfused, rtol=1e-3, atol=1e-3)


def test_batchnorm_statistics_are_recomputed_at_export(cli, tmp_path):
    run = train(tmp_path / "run", "Noisy", "task.train=24")
    assert cli("export", run.path, "-o", tmp_path / "new.safetensors", "--recompute-bn", 3)[0] == 0
    model = (task := tasks.Noisy(tasks.Noisy.Config(train=24))).build_model()
    model.load_state_dict(stored := weights(run, "ema", "best"))
    torch.optim.swa_utils.update_bn([batch["x"] for batch in Loader(task.dataset("train"), 8)], model)
    expected = dict(model.state_dict()) | {"2.num_batches_tracked": stored["2.num_batches_tracked"]}
    torch.testing.assert_close(load_file(tmp_path / "new.safetensors"), expected)
    assert (expected["2.running_mean"] - stored["2.running_mean"]).abs().max() > 0.5

    cli("export", run.path, "-o", tmp_path / "new", "--recompute-bn", 3)
    scores = json.loads(cli("eval", run.path, "--recompute-bn", 3, "--json")[1])
    assert json.loads(cli("eval", tmp_path / "new", "--json")[1])["val/ema/loss"] == scores["val/ema/loss"]
