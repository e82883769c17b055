import io

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import REPOSITORY, assert_same_weights, column, train, weights
from raywake import InputError
from reference import assert_exact, by_hand


@pytest.mark.parametrize(("samples", "workers"), [(11, 1), (11, 2), (11, 3), (1, 2)])
def test_each_sample_counts_once(tmp_path, samples, workers):
    run = train(tmp_path, "Counted", f"task.val={samples}", "eval.batch_size=3", workers=workers)
    assert_exact(run, run.metrics[-1], "val", samples)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_limit_is_the_same_at_any_worker_count_and_spares_the_final_test(tmp_path, workers):
    run = train(
        tmp_path, "Counted", "eval.batch_size=2", "eval.limit_batches=3", "task.test=9", workers=workers
    )
    assert_exact(run, run.metrics[-2], "val", 6)
    assert_exact(run, run.metrics[-1], "test", 9)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_validating_never_changes_training(tmp_path, workers):
    never = train(tmp_path / "never", "Noisy", "eval.every=null", workers=workers)
    always = train(tmp_path / "always", "Noisy", "eval.every=1", workers=workers)
    assert_same_weights(never, always)
    assert column(never, "train/loss") == column(always, "train/loss")
    assert not column(never, "val/ema/loss")
    assert not torch.equal(weights(always)["2.running_mean"], weights(always, "ema")["2.running_mean"])


@pytest.mark.slow
def test_random_draws_repeat_in_validation_and_not_in_training(tmp_path):
    runs = [
        train(tmp_path / str(workers), "Noisy", "eval.batch_size=4", workers=workers) for workers in (1, 2)
    ]
    draws = [
        draw for run in runs for name in ("base", "ema") for draw in column(run, f"val/{name}/draw").values()
    ]
    assert draws == pytest.approx([draws[0]] * 8, abs=1e-12)
    assert len(set(column(runs[0], "train/draw").values())) == 6


def test_a_share_of_an_epoch_meets_each_epochs_end_and_the_last_step_is_validated(tmp_path):
    run = train(
        tmp_path,
        "Regression",
        "task.train=40",
        "train.max_steps=11",
        "eval.every=0.5ep",
        "checkpoint.every=1ep",
    )
    assert list(column(run, "val/base/loss")) == [3, 5, 8, 10, 11]
    assert [item.step for item in run.checkpoints] == [5, 10, 11]


@pytest.mark.parametrize(
    ("overrides", "scored"),
    [
        (["eval.weights=base"], {"base"}),
        (["eval.weights=ema"], {"ema"}),
        (["ema=null"], {"base"}),
        (["ema.decay=null"], {"base"}),
        (["task.val=null"], set()),
    ],
)
def test_which_weights_are_scored(tmp_path, overrides, scored):
    run = train(tmp_path, "Regression", *overrides)
    assert set(run.checkpoint("last").metrics) == {f"val/{name}/loss" for name in scored}


def test_the_test_split_is_scored_with_the_best_checkpoint(tmp_path):
    settings = "eval.every=2", "checkpoint.every=2", "checkpoint.monitor=distance", "eval.splits=[val,test]"
    run = train(tmp_path, "Worsening", "task.test=5", *settings, workers=2)
    last = run.metrics[-1]
    assert run.best_step == last["step"] == 4
    assert last["test/ema/loss"] == pytest.approx(
        by_hand(weights(run, "ema", 4), "test", 5)["loss"], rel=1e-5
    )
    assert last["test/base/loss"] == run.checkpoint(4).metrics["test/base/loss"]
    assert last["test/base/loss"] != run.checkpoint(6).metrics["test/base/loss"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.splits=[val,dev]"], "no split named dev"),
        (["task.val=0"], "val split is empty"),
        (["task.val=null", "checkpoint.monitor=val/ema/loss"], "no val split"),
    ],
)
def test_a_missing_split_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "Regression", *overrides)


def test_metrics_are_stored_and_written_for_tensorboard(tmp_path):
    run = train(tmp_path, "Counted", "log.every=3", "train.max_steps=7", workers=2)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    names = "loss", "lr", "grad_norm", "loss_scale", "steps_per_s", "samples_per_s", "data_wait"
    for name in (*(f"train/{name}" for name in names), "val/ema/loss"):
        assert list(column(run, name)) == [3, 6, 7]
        assert {event.step: event.value for event in board.Scalars(name)} == pytest.approx(column(run, name))
    row = run.metrics[0]
    assert row["train/mean_id"] == pytest.approx(10)  # of one whole epoch, from both ranks
    assert row["train/samples_per_s"] / row["train/steps_per_s"] == pytest.approx(7)
    assert 0 < row["train/data_wait"] < 1


def test_the_diffusion_example_learns_and_logs_images(tmp_path):

    settings = (
        "train.max_steps=150",
        "train.batch_size=32",
        "optim.lr=0.002",
        "eval.every=75",
        "eval.batch_size=256",
    )
    run = train(
        tmp_path, "diffusion:Diffusion", *settings, "checkpoint.every=null", directory=REPOSITORY / "examples"
    )
    assert column(run, "val/ema/loss")[150] < 0.4 * column(run, "train/loss")[1]
    image = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("val/ema/samples")[-1]
    assert (image.step, Image.open(io.BytesIO(image.encoded_image_string)).size) == (150, (96, 12))
