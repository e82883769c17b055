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


OTHERS = ["muon", "torch.optim.RMSprop", "schedulefree.AdamWScheduleFree"]


@pytest.mark.parametrize("name", OTHERS)
def test_other_optimizers_keep_small_updates_and_resume_exactly(tmp_path, name):
    """No single update is half of a weight's last place."""
    settings = f"optim.name={name}", "optim.lr=1e-4", "optim.weight_decay=0", "log.every=20"
    settings += "eval.every=20", "checkpoint.every=20", "train.max_steps=40"
    run, wide = (
        train(tmp_path / dtype, TASK, *settings, f"task.dtype={dtype}") for dtype in ("bfloat16", "float32")
    )
    moved, wanted = (1 - weights(one, "ema")["1.weight"] for one in (run, wide))
    assert wanted.min() > 5e-4
    torch.testing.assert_close(moved, wanted, rtol=0.05, atol=0)
    assert weights(run)["1.weight"].dtype == torch.bfloat16
    train(tmp_path / "resumed", TASK, *settings, stop_at=13)
    resumed = train(tmp_path / "resumed", TASK, *settings)
    assert training_state(resumed.checkpoint("last")) == training_state(run.checkpoint("last"))


@pytest.mark.slow
def test_another_optimizers_remainders_go_from_shards_to_whole_weights_and_back(tmp_path):
    settings = TASK, "optim.name=torch.optim.RMSprop", "optim.lr=1e-4", "optim.weight_decay=0"
    for number, (workers, strategy) in enumerate([(2, "zero"), (2, "ddp"), (3, "fsdp")], 1):
        keys = f"workers.strategy={strategy}", f"train.max_steps={3 * number}"
        run = train(tmp_path / "run", *settings, *keys, workers=workers)
    wide = train(tmp_path / "wide", *settings, "task.dtype=float32", "train.max_steps=9")
    moved, wanted = (1 - weights(one, "ema")["0.weight"] for one in (run, wide))
    torch.testing.assert_close(moved, wanted, rtol=0.05, atol=0)


def test_other_optimizers_refuse_compact_state(tmp_path):
    with pytest.raises(InputError, match=r"optim\.state is for adamw, adam and sgd"):
        train(tmp_path, TASK, "optim.name=torch.optim.RMSprop", "optim.state=int8")


def test_a_teacher_follows_a_compact_average(tmp_path):
    compact, wide = (
        train(tmp_path / state, TASK, "task.dtype=float32", "task.teacher=true", f"optim.state={state}")
        for state in ("int8", "fp32")
    )
    assert_same_weights(compact, wide, rtol=0, atol=0.005)
