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


TINY = "optim.lr=5e-5", "optim.weight_decay=0", "eval.every=20", "checkpoint.every=20", "log.every=20"


def moved_by(run):
    return 1 - weights(run, "ema")["0.weight"]


@pytest.mark.parametrize("second", ["adamw", "torch.optim.Adam"])
def test_phases_that_share_a_weight_keep_each_others_small_updates(tmp_path, second):
    phases = f"optim.phases={{a: {{match: '*'}}, b: {{match: '*', name: {second}}}}}"
    settings = TASK, *TINY, phases, "train.max_steps=20"
    wide = train(tmp_path / "wide", *settings, "task.dtype=float32")
    train(tmp_path / "run", *settings, stop_at=8)
    run, straight = (train(tmp_path / name, *settings) for name in ("run", "straight"))
    torch.testing.assert_close(moved_by(run), moved_by(wide), rtol=0.03, atol=0)
    assert training_state(run.checkpoint("last")) == training_state(straight.checkpoint("last"))
    with pytest.raises(InputError, match="only some of them hold their state in int8"):
        train(tmp_path / "mixed", *settings, "optim.phases.a.state=int8")


@pytest.mark.parametrize(
    ("before", "keys", "workers"),
    [
        ("bfloat16", ["init.checkpoint={}", "task.dtype=float32"], 1),
        ("bfloat16", ["init.checkpoint={}", "init.use=ema"], 1),
        ("bfloat16", ["init.weights={}", "init.use=ema", "optim.state=int8"], 1),
        ("float32", ["init.checkpoint={}"], 1),
        ("float32", ["init.weights={}", "optim.name=torch.optim.RMSprop"], 1),
        pytest.param("bfloat16", ["init.checkpoint={}", "task.dtype=float32"], 2, marks=pytest.mark.slow),
        pytest.param("float32", ["init.weights={}"], 2, marks=pytest.mark.slow),
    ],
)
def test_a_start_from_weights_of_another_type_does_not_round_them(tmp_path, before, keys, workers):
    """They have moved by less than half of bf16's last place. The new run's EMA comes to rest on them."""
    settings = TASK, *TINY, "train.max_steps=20", "ema.decay=0.9"
    source = train(tmp_path / "source", *settings, f"task.dtype={before}")
    wide = train(tmp_path / "wide", *settings, "task.dtype=float32")
    wanted = 1 - weights(wide, "ema" if "init.use=ema" in keys else "base")["0.weight"]
    at_rest = "optim.lr=1e-12", "ema.decay=0.1", "train.max_steps=26", "workers.strategy=zero"
    keys = [key.format(source.path) for key in keys]
    run = train(tmp_path / "run", *settings, *at_rest, *keys, workers=workers)
    torch.testing.assert_close(moved_by(run), wanted, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("size", "dtype", "warns"), [(65, "bfloat16", True), (64, "bfloat16", False), (65, "float32", False)]
)
def test_many_micro_batches_of_16_bit_gradients_give_a_warning(tmp_path, size, dtype, warns):
    keys = "train.max_steps=1", "train.micro_batch_size=1", "task.rows=65", f"train.batch_size={size}"
    assert ("summed in 16 bits" in train(tmp_path, TASK, *keys, f"task.dtype={dtype}").notes) == warns


def test_other_optimizers_refuse_compact_state(tmp_path):
    with pytest.raises(InputError, match=r"optim\.state is for adamw, adam and sgd"):
        train(tmp_path, TASK, "optim.name=torch.optim.RMSprop", "optim.state=int8")


def test_a_teacher_follows_a_compact_average(tmp_path):
    compact, wide = (
        train(tmp_path / state, TASK, "task.dtype=float32", "task.teacher=true", f"optim.state={state}")
        for state in ("int8", "fp32")
    )
    assert_same_weights(compact, wide, rtol=0, atol=0.005)
