"""Runs with bf16 weights and compact state: resumes, strategies, and changes of either."""

import pytest
import torch

from harness import assert_same_weights, train, training_state, weights
from raywake import InputError

TASK = "wide_tasks:InBf16"


@pytest.mark.parametrize(
    ("workers", "strategy"),
    [
        (1, "ddp"),
        pytest.param(2, "zero", marks=pytest.mark.slow),
        pytest.param(3, "fsdp", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_a_resume_is_exact_and_the_files_hold_plain_tensors(tmp_path, state, workers, strategy):
    settings = TASK, f"optim.state={state}", f"workers.strategy={strategy}"
    straight = train(tmp_path / "straight", *settings, workers=workers)
    train(tmp_path / "resumed", *settings, "train.max_steps=3", workers=workers)
    resumed = train(tmp_path / "resumed", *settings, workers=workers)
    assert training_state(resumed.checkpoint("last")) == training_state(straight.checkpoint("last"))
    types = [{item.dtype for item in weights(resumed, name).values()} for name in ("base", "ema")]
    assert types == [{torch.bfloat16}, {torch.float32}]


@pytest.mark.slow
def test_small_updates_add_up_through_changes_of_the_state_and_the_workers(tmp_path):
    """No single update, and no stretch between two resumes, is half of a weight's last place."""
    settings = (
        "optim.lr=2e-4",
        "optim.weight_decay=0",
        "eval.every=null",
        "checkpoint.every=null",
        "log.every=8",
    )
    stretches = [
        ("fp32", 1, "ddp"),
        ("int8", 2, "zero"),
        ("bf16", 1, "ddp"),
        ("int8", 3, "fsdp"),
        ("int8", 1, "ddp"),
    ]
    for number, (state, workers, strategy) in enumerate(stretches, 1):
        keys = f"optim.state={state}", f"workers.strategy={strategy}", f"train.max_steps={8 * number}"
        run = train(tmp_path / "run", TASK, *settings, *keys, workers=workers)
    wide = train(tmp_path / "wide", TASK, *settings, "task.dtype=float32", "train.max_steps=40")
    moved, wanted = (1 - weights(one, "ema")["0.weight"] for one in (run, wide))
    assert wanted.min() > 0.005
    torch.testing.assert_close(moved, wanted, rtol=0.12, atol=0)
    assert moved.mean().item() == pytest.approx(wanted.mean().item(), rel=0.02)
    assert (weights(run)["0.weight"] < 1).all()


def test_other_optimizers_warn_of_16_bit_weights_and_refuse_compact_state(tmp_path):
    other = "optim.name=torch.optim.RMSprop"
    assert "RMSprop has 16-bit weights" in train(tmp_path / "a", TASK, other).notes
    with pytest.raises(InputError, match=r"optim\.state is for adamw, adam and sgd"):
        train(tmp_path / "b", TASK, other, "optim.state=int8")


def test_a_teacher_follows_a_compact_average(tmp_path):
    compact, wide = (
        train(tmp_path / state, TASK, "task.dtype=float32", "task.teacher=true", f"optim.state={state}")
        for state in ("int8", "fp32")
    )
    assert_same_weights(compact, wide, rtol=0, atol=0.005)
