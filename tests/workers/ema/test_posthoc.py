"""Averages chosen after training, against ones that were tracked directly."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tasks
from harness import train
from raywake import EMA, InputError
from raywake.checkpoint import save_load, snapshots
from raywake.ema import Snapshot, reconstruct
from raywake.ema.decay import gamma_of
from raywake.ema.posthoc import coefficients, overlap
from raywake.storage.path import StoragePath

DIRECT = "ema.averages={direct: {sigma_rel: 0.08}}"


def distance(a, b, keys=None):
    return torch.cat([(a[key] - b[key]).flatten() for key in keys or a]).norm()


@pytest.mark.parametrize(
    ("a", "b"), [((1, 0.05), (1, 0.1)), ((0.5, 0.05), (1, 0.1)), ((1, 0.2), (0.7, 0.03))]
)
def test_the_overlap_of_two_profiles_is_their_integral(a, b):
    time = np.linspace(0, min(a[0], b[0]), 200_001)
    (first, second) = ((gamma_of(width) + 1) * (time / end) ** gamma_of(width) / end for end, width in (a, b))
    assert overlap(a[0], gamma_of(a[1]), b[0], gamma_of(b[1])) == pytest.approx(
        np.trapezoid(first * second, time)
    )


def test_coefficients():
    profiles = [(0.5, 0.05), (0.5, 0.1), (1, 0.05), (1, 0.1)]
    assert coefficients(profiles, 1, 0.075) == pytest.approx(
        [0.000136, -0.002427, 0.342969, 0.659322], abs=1e-6
    )
    assert coefficients(profiles, 1, 0.05) == pytest.approx([0, 0, 1, 0], abs=1e-9)


def test_widths_that_were_not_tracked_are_rebuilt_from_a_random_walk():
    model, limits = nn.ParameterList([torch.zeros(1000)]), {0.03: 3.3e-4, 0.075: 1.8e-5, 0.15: 4.7e-5}
    emas, stored = {width: EMA(model, sigma_rel=width) for width in (0.05, 0.1, *limits)}, []
    for step in range(1, 4097):
        model[0].data += torch.randn(1000)
        for ema in emas.values():
            ema.update()
        if step % 128 == 0:
            stored += [Snapshot(step, width, emas[width].weights().copy) for width in (0.05, 0.1)]
    for width, limit in limits.items():
        rebuilt, tracked = reconstruct(stored, width), emas[width].weights()
        assert distance(rebuilt, tracked) < limit * tracked["0"].norm()
        assert min(distance(rebuilt, item.load()) for item in stored) > 0.02 * tracked["0"].norm()


def test_one_snapshot_is_held_at_a_time_and_what_cannot_be_summed_is_copied():
    alive, most = weakref.WeakSet(), []

    def loader(step, width):
        def load():
            most.append(len(alive))
            weight = torch.tensor([1.0 if width == 0.05 else 100.0])
            alive.add(weight)
            return {
                "w": weight,
                "running_var": weight.clone(),
                "mask": weight * torch.inf,
                "n": torch.tensor(step),
            }

        return load

    stored = [
        Snapshot(step, width, loader(step, width)) for step in (0, 80, 90, 100) for width in (0.05, 0.1)
    ]
    rebuilt = reconstruct(stored, 0.03)
    assert most == [0] * 6
    assert rebuilt.pop("w") < 0
    assert rebuilt == {"running_var": 1, "mask": torch.inf, "n": 100}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "lr"), [("Noisy", 0.01), ("Unusual", 0.01), ("PartlyFrozen", 0.01), ("Noisy", 1e-5)]
)
def test_a_run_rebuilds_the_average_that_it_tracked(tmp_path, task, lr):
    settings = "ema.posthoc=true", DIRECT, "train.max_steps=64", "eval.every=null", "checkpoint.every=25"
    run = train(tmp_path, task, *settings, f"optim.lr={lr}")
    model = getattr(tasks, task)().build_model()
    keys = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for checkpoint in run.checkpoints[1:]:  # one between two snapshots, and the last
        rebuilt = snapshots.rebuild(StoragePath.at(tmp_path), checkpoint, 0.08)
        model.load_state_dict(rebuilt, strict=True)
        tracked, base = (save_load.load_weights(checkpoint, name) for name in ("direct", "base"))
        for part in (keys, ["2.running_mean", "2.running_var"] if task == "Noisy" else keys):
            assert distance(rebuilt, tracked, part) < 0.01 * distance(tracked, base, part)


@pytest.mark.slow
def test_skipped_steps_and_a_resume_do_not_disturb_the_snapshots(tmp_path):
    settings = DIRECT, "task.at=30", "train.max_steps=40", "eval.every=null", "checkpoint.every=20"
    straight = train(tmp_path / "straight", "NotFiniteOnce", "ema.posthoc.every=2", *settings)
    # An attempt that went on with another rate and other snapshot steps, and was lost.
    train(tmp_path / "run", "NotFiniteOnce", "ema.posthoc.every=2", *settings, stop_at=20)
    train(tmp_path / "run", "NotFiniteOnce", "ema.posthoc.every=3", *settings, "optim.lr=1")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000040")
    resumed = train(tmp_path / "run", "NotFiniteOnce", "ema.posthoc.every=2", *settings)
    ours, theirs = (
        snapshots.rebuild(StoragePath.at(run.path), run.checkpoint("last"), 0.08)
        for run in (resumed, straight)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    tracked, base = (save_load.load_weights(straight.checkpoint("last"), name) for name in ("direct", "base"))
    assert distance(ours, tracked, ["0.weight"]) < 0.01 * distance(tracked, base, ["0.weight"])


def test_export_and_eval_by_width(cli, tmp_path):
    settings = "ema.posthoc=true", DIRECT, "train.max_steps=64", "eval.every=64", "checkpoint.every=null"
    run = train(tmp_path / "run", "Regression", *settings, workers=2)
    stored = run.checkpoint().metrics
    assert set(stored) == {"val/base/loss", "val/ema/loss", "val/direct/loss"}
    assert json.loads(cli("eval", run.path, "--json")[1]) == pytest.approx(stored)

    scores = json.loads(cli("eval", run.path, "--sigma-rel", "0.2,0.02,0.08", "--json")[1])
    losses = {width: scores.pop(f"val/sigma-{width}/loss") for width in (0.2, 0.02, 0.08)}
    assert losses[0.08] == pytest.approx(stored["val/direct/loss"], rel=1e-3)
    assert scores == {"best_sigma_rel": min(losses, key=losses.get)}
    assert cli("eval", run.path, "--sigma-rel", "0.2,0.02,0.08")[1].endswith(f" {scores['best_sigma_rel']}\n")

    for name, option in {"rebuilt": ("--sigma-rel", 0.08), "direct": ("--weights", "direct")}.items():
        assert cli("export", run.path, "-o", tmp_path / f"{name}.safetensors", *option)[0] == 0
    torch.testing.assert_close(*map(load_file, tmp_path.glob("*.safetensors")), rtol=0, atol=1e-3)
    cli("export", run.path, "-o", tmp_path / "model", "--sigma-rel", 0.2)
    assert json.loads(cli("eval", tmp_path / "model", "--json")[1]) == pytest.approx(
        {"val/sigma-0.2/loss": losses[0.2]}
    )


def test_post_hoc_cannot_be_turned_on_late(tmp_path):
    train(tmp_path, "Regression", stop_at=2)
    with pytest.raises(InputError, match="Unable to find the associated EMA weights"):
        train(tmp_path, "Regression", "ema.posthoc=true")
