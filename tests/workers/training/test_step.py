"""The train step against a plain torch loop, at any worker count and micro-batch size."""

import pytest
import torch
import torch.distributed as dist

import tasks
from harness import assert_same_weights, column, make_job, on_ranks, train, weights
from raywake import InputError, RaywakeError
from raywake.distributed import Ranks
from raywake.training.cadence import Cadence
from raywake.training.optimization.scaler import LossScaler
from raywake.training.splits import Splits
from raywake.training.train_state import TrainState
from reference import CLOSE, assert_matches, plain_torch

LAYOUTS = [(1, "null"), (1, 3), (2, "null"), (2, 1), (3, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "micro"), LAYOUTS)
@pytest.mark.parametrize("task", ["Regression", "Branches"])
def test_any_layout_gives_the_update_of_one_large_batch(tmp_path, task, workers, micro):
    # Batches of 7, 7 and 1: no worker count divides them, and the last leaves ranks with nothing.
    sizes = "task.train=15", "train.batch_size=7", f"train.micro_batch_size={micro}"
    run = train(tmp_path, task, *sizes, workers=workers)
    kind = getattr(tasks, task)
    assert_matches(run, plain_torch(kind(kind.Config(train=15)), batch_size=7))


@pytest.mark.parametrize(("workers", "micro"), [(1, 2), (1, 1), (2, 1)])
def test_uneven_token_counts(tmp_path, workers, micro):
    run = train(tmp_path, "Tokens", "train.batch_size=2", f"train.micro_batch_size={micro}", workers=workers)
    assert_matches(run, plain_torch(tasks.Tokens(), batch_size=2))


def count_gradient_exchanges(job):
    task, ranks, exchanges = job.new_task(), Ranks(torch.device("cpu")), []

    def hook(_, bucket):
        exchanges.append(bucket.index())
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    train_state = TrainState(Cadence(job.config, 1), task, ranks)
    train_state.strategy._exchange.wrapper.register_comm_hook(None, hook)
    train_state.train_step(pieces := next(Splits(job.config, task, ranks).train_batches(0)))
    train_state.close()
    return len(pieces), len(exchanges)


def test_inner_micro_batches_exchange_no_gradients(tmp_path):
    job = make_job(
        tmp_path, "Regression", "train.batch_size=7", "train.micro_batch_size=1", "workers.bucket_size=25MB"
    )
    assert on_ranks(2, count_gradient_exchanges, job) == [(4, 1), (3, 1)]


def test_groups_from_the_task_and_from_patterns_follow_the_schedule(tmp_path):
    rules = 'optim.groups=[{match: "0.bias", lr: 0.1}, {match: ["*.bias"], weight_decay: 2.0}]'
    schedule = "optim.schedule=piecewise", "optim.milestones=[1ep, 5]", "optim.factor=0.5", "optim.warmup=2"
    run = train(tmp_path, "Grouped", rules, *schedule, "optim.betas=[0.8, 0.9]", "optim.eps=0.01")

    def groups(model):
        own = [{}, {"lr": 0.1}, {"lr": 0.05}, {"lr": 0.05, "weight_decay": 2.0}]
        shared = {"betas": (0.8, 0.9), "eps": 0.01}
        return [
            {"params": [param], **shared, **keys} for param, keys in zip(model.parameters(), own, strict=True)
        ]

    factors = [0.5, 1, 1, 0.5, 0.5, 0.25, 0]
    assert_matches(run, plain_torch(tasks.Regression(), groups=groups, factor=factors.__getitem__))
    assert list(column(run, "train/lr").values()) == pytest.approx([0.01 * factor for factor in factors[:6]])


@pytest.mark.parametrize(
    ("task", "override", "message"),
    [
        ("Regression", "optim.groups=[{match: 0.wieght}]", r"optim.groups.0.match.*Did you mean 0\.weight"),
        ("HalfGrouped", "run.seed=0", r"leaves out 2\.weight"),
        ("Unreduced", "run.seed=0", r"one-number tensor.*\(8,\)"),
        ("Regression", "task.train=0", "train split has no samples"),
        ("Thawing", "task.at=2", r"has unfrozen 0\.weight"),
        ("Forgetful", "run.seed=0", r"self\.vocabulary.*save_assets"),
    ],
)
def test_a_task_that_cannot_train_is_told_why(tmp_path, task, override, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, task, override)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["train.max_steps=null", "train.epochs=3"], 9),
        (["train.epochs=1.5"], 5),
        (["train.epochs=3"], 6),
        (["train.epochs=2", "data.drop_last=true"], 4),
        (["train.epochs=3", "train.limit_batches=1"], 3),
    ],
)
def test_stops_at_max_steps_or_epochs(tmp_path, overrides, steps):
    assert train(tmp_path, "Regression", *overrides).step == steps  # an epoch has 3 steps


def test_the_average_equals_the_weights_at_step_0(tmp_path):
    run = train(tmp_path, "Noisy", "train.max_steps=0", workers=2)
    torch.testing.assert_close(weights(run), weights(run, "ema"), rtol=0, atol=0)
    assert column(run, "val/base/loss")[0] == column(run, "val/ema/loss")[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", ["Regression", "Tokens"])
def test_half_precision_follows_fp32(tmp_path, task, precision):
    full = train(tmp_path / "full", task)
    half = train(
        tmp_path / "half", task, f"train.precision={precision}", "train.loss_scale.initial=1024", workers=2
    )
    assert_same_weights(full, half, rtol=0, atol=0.01)
    assert column(half, "train/grad_norm") == pytest.approx(column(full, "train/grad_norm"), rel=0.05)
    assert column(half, "train/loss") != pytest.approx(column(full, "train/loss"), rel=1e-6)
    assert {value.dtype for value in weights(half, "ema").values()} == {torch.float32}


@pytest.mark.parametrize("workers", [1, 2])
def test_an_overflow_moves_nothing_and_the_scale_adapts(tmp_path, workers):
    scale = f"train.loss_scale={{initial: {2**34}, backoff: {2**-12}, growth: 4, growth_interval: 2}}"
    settings = (
        "train.precision=fp16",
        scale,
        "checkpoint={every: 1, keep: null}",
        "train.max_nonfinite_steps=1",
    )
    run = train(tmp_path / "run", "Noisy", *settings, workers=workers)
    assert list(column(run, "train/loss_scale").values()) == [2**22, 2**10, 2**10, 2**12, 2**12, 2**14]
    start = weights(train(tmp_path / "start", "Noisy", "train.max_steps=0"))
    for name in ("base", "ema"):
        torch.testing.assert_close(weights(run, name, 2), start, rtol=0, atol=0)
        assert not torch.equal(weights(run, name, 3)["0.weight"], start["0.weight"])


def test_the_loss_scale_follows_torchs_rule():
    ours, scale, tracker = (
        LossScaler(8, 2, 0.25, 3, torch.device("cpu")),
        torch.tensor(8.0),
        torch.tensor(0).int(),
    )
    for overflow in torch.rand(200) < 0.15:
        ours.update(overflow)
        torch._amp_update_scale_(scale, tracker, overflow.float(), 2, 0.25, 3)
        assert ours.scale == scale.clamp_(min=2**-14)


def test_one_bad_batch_is_skipped(tmp_path):
    run = train(tmp_path, "NotFiniteOnce", "task.at=2", "checkpoint.every=2", workers=2)
    assert [step for step, loss in column(run, "train/loss").items() if loss is None] == [3]
    assert all(value.isfinite().all() for name in ("base", "ema") for value in weights(run, name).values())
    assert weights(run)["2.num_batches_tracked"] == 5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_stays_non_finite_stops_the_run(tmp_path, precision):
    with pytest.raises(
        RaywakeError, match=r"non-finite.* in steps 5 to 14\. The last good checkpoint, of step 3"
    ):
        train(
            tmp_path,
            "NotFinite",
            "task.at=4",
            "train.max_steps=50",
            f"train.precision={precision}",
            workers=2,
        )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]


def test_a_short_run_that_ends_non_finite_fails(tmp_path):
    with pytest.raises(RaywakeError, match="No checkpoint was saved"):
        train(tmp_path, "NotFinite")


def test_frozen_submodules_stay_frozen_and_in_eval_mode(tmp_path):
    run = train(tmp_path, "PartlyFrozen", workers=2)
    assert set(column(run, "train/frozen_mode").values()) == {0}
    assert set(column(run, "train/other_mode").values()) == {1}
    assert set(column(run, "val/ema/other_mode").values()) == {0}
    for name in ("0.0.weight", "0.1.running_mean"):
        assert torch.equal(weights(run, "base", 3)[name], weights(run, "ema", 6)[name])


def test_hooks_run_where_and_as_often_as_promised(tmp_path):
    calls = f"task.file={tmp_path / 'calls'}"
    train(tmp_path / "run", "Prepared", calls, workers=2)
    run = train(tmp_path / "run", "Prepared", calls, "train.max_steps=8")
    assert (tmp_path / "calls").read_text() == "prepare\n"
    assert column(run, "train/scale") == dict.fromkeys(range(1, 9), 2.5)
    assert len(set(column(run, "train/encoder").values())) == 1
    assert set(weights(run)) == set(tasks.mlp().state_dict())


def test_a_layer_can_rest_for_a_while(tmp_path):
    run = train(tmp_path / "two", "Resting", "task.at=3", workers=2)
    assert torch.equal(weights(run, "base", 3)["0.weight"], tasks.mlp()[0].weight)
    assert not torch.equal(weights(run)["0.weight"], tasks.mlp()[0].weight)
    assert_same_weights(run, train(tmp_path / "one", "Resting", "task.at=3"), **CLOSE)


def test_schedule_steps_and_tensorboard_keys(tmp_path):
    schedule = "optim={schedule: linear, schedule_steps: 4, final_factor: 0.2}"
    run = train(tmp_path, "Regression", schedule, "log.tensorboard=false")
    assert list(column(run, "train/lr").values()) == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002, 0.002])
    assert not (tmp_path / "tensorboard").exists()
