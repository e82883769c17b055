"""Errors in a step, micro-batches that do not fit, saves by the clock, and who saves after a failure."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from harness import assert_same_weights, column, steps, timeless_history, train, training_state
from raywake import distributed
from raywake.training import save_clock
from raywake.training.ray.roster import Roster
from raywake.training.recovery.offers import Offer, Point, Rescue
from raywake.training.recovery.replica import buddies_of
from raywake_service import Run
from recovery_tasks import PHASES, Plain, script

SETTINGS = "train.max_steps=8", "train.batch_size=24", "log.every=4", "checkpoint.keep=null"


@pytest.mark.parametrize(
    ("task", "failure", "saved", "more"),
    [
        ("Plain", "loss-5", 5, ()),
        ("Plain", "backward-5", 5, ("train.micro_batch_size=8",)),
        ("Stateful", "loss-5", 5, ()),
        ("Undeclared", "loss-3", 3, ("checkpoint.every=6",)),
        ("Undeclared", "loss-7", 7, ()),
        ("Hooked", "after_step-5", 4, ()),
        ("Hooked", "after_validation-6", 6, ()),
        ("Hooked", "after_validation-8", 8, ()),
        ("WritesData", "loss-5", 5, ("task.how=replace",)),
        ("WritesData", "loss-5", 5, ("task.how=in place",)),
        ("WritesData", "loss-5", 5, ("task.how=at times",)),
        ("WritesData", "loss-2", None, ("task.how=at times",)),
        ("WritesData", "loss-5", 5, ("task.how=unsaved buffer",)),
        ("WritesData", "loss-5", 5, ("task.how=growing buffer",)),
        ("NotFinite", "loss-6", 6, ()),
        ("Hooked", "lossB-5", 5, (PHASES,)),
    ],
)
def test_an_error_saves_the_steps_before_it_and_the_run_goes_on_exactly(tmp_path, task, failure, saved, more):
    settings = f"recovery_tasks:{task}", script(tmp_path / "script", f"{failure}-0-error"), *SETTINGS, *more
    with pytest.raises(ArithmeticError, match="scripted"):
        train(tmp_path / "run", *settings)
    assert max(steps(Run(tmp_path / "run")), default=None) == saved
    run, straight = (train(tmp_path / name, *settings) for name in ("run", "straight"))
    assert training_state(run.checkpoint("last")) == training_state(straight.checkpoint("last"))
    assert timeless_history(run) == timeless_history(straight)
    assert (run.final.step, run.final.files) == (straight.final.step, straight.final.files)
    scored = [
        {item.step: item.metrics for item in one.checkpoints if item.metrics} for one in (run, straight)
    ]
    assert scored[0] == scored[1]


def test_an_optimizer_that_draws_random_numbers_keeps_the_ranks_equal(tmp_path):
    settings = script(tmp_path / "script"), "optim.name=recovery_tasks:NoisySGD"
    run = train(tmp_path / "run", "recovery_tasks:ComparesRanks", *settings, workers=2)
    assert set(column(run, "train/differ").values()) == {0}


def test_recovery_can_be_turned_off(tmp_path):
    more = ["workers.recovery=false"]
    with pytest.raises(ArithmeticError):
        train(
            tmp_path / "run",
            "recovery_tasks:Undeclared",
            script(tmp_path / "s", "loss-5-0-error"),
            *SETTINGS,
            *more,
        )
    assert steps(Run(tmp_path / "run")) == [3]


def test_a_logged_mean_covers_all_ranks_and_the_steps_before_a_resume(tmp_path):
    settings = "recovery_tasks:LogsInputs", script(tmp_path / "script"), *SETTINGS, "data.shuffle=false"
    train(tmp_path / "run", *settings, workers=3, stop_at=2)
    run = train(tmp_path / "run", *settings, workers=2)
    assert 0 < steps(run)[0] < 4
    mean = (torch.arange(96.0).mean()).item()
    for name in "train/early", "train/late":
        assert column(run, name) == pytest.approx({4: mean, 8: mean}, rel=1e-6)


def test_without_auto_the_error_names_the_key(tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        train(tmp_path / "run", "recovery_tasks:Hungry", script(tmp_path / "script"), *SETTINGS)
    assert (
        "train.micro_batch_size=12, or train.micro_batch_size=auto"
        in (tmp_path / "run" / "run.json").read_text()
    )


def test_auto_halves_the_micro_batch_and_any_checkpoint_resumes_with_the_sizes_of_then(tmp_path):
    settings = "recovery_tasks:Hungry", script(tmp_path / "script"), *SETTINGS
    run = train(tmp_path / "run", *settings, "train.micro_batch_size=auto")
    for size, last in (12, 2), (6, 4), (3, 8):
        by_hand = train(
            tmp_path / "by-hand", *settings, f"train.micro_batch_size={size}", f"train.max_steps={last}"
        )
    assert_same_weights(run, by_hand)

    for checkpoint in run.checkpoints[1:]:
        (tmp_path / "run" / "checkpoints" / checkpoint.folder.name / "state.json").write_text("damaged")
    again = train(tmp_path / "run", *settings, "train.micro_batch_size=auto", "log.tensorboard=false")
    assert "Resuming from step 2" in again.notes
    assert "ran out of memory" not in again.notes
    assert_same_weights(again, by_hand)

    fresh = train(tmp_path / "run", *settings, "train.micro_batch_size=auto", overwrite=True)
    assert fresh.notes.count("ran out of memory") == 3


def test_auto_gives_up_at_one_sample(tmp_path, monkeypatch):
    def loss(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Plain, "loss", loss)
    with pytest.raises(torch.OutOfMemoryError):
        train(tmp_path / "run", "recovery_tasks:Plain", script(tmp_path / "s"), "train.micro_batch_size=auto")
    assert "Even one sample at a time does not fit" in (tmp_path / "run" / "run.json").read_text()


@pytest.mark.parametrize(("stall", "interval"), [(0.01, 60), (2, 240), (50, 1200), (600, 1800)])
def test_the_interval_is_youngs_within_limits(stall, interval):
    assert save_clock.best_interval(stall) == pytest.approx(interval)


@pytest.mark.parametrize(
    ("settings", "saves_by_the_clock"),
    [
        (["checkpoint.every=auto", "eval.every=null"], True),
        (["checkpoint.every=50"], True),
        (["checkpoint.every=50", "eval.every=null"], False),
        (["checkpoint.every=50", "checkpoint.keep=null"], False),
        (["checkpoint.every=50", "checkpoint.every_seconds=null"], False),
    ],
)
def test_by_default_the_clock_saves_where_that_does_no_harm(
    tmp_path, monkeypatch, settings, saves_by_the_clock
):
    minutes = iter(range(0, 10**6, 61))  # each look at the clock takes a minute
    monkeypatch.setattr(save_clock, "time", SimpleNamespace(monotonic=lambda: next(minutes)))
    run = train(tmp_path, "Regression", *settings)
    assert steps(run) == ([1, 6] if saves_by_the_clock else [6])


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5))
def test_a_ranks_state_outlives_its_node_and_any_one_other_rank(sizes):
    ranks = iter(range(sum(sizes)))
    nodes = [[next(ranks) for _ in range(size)] for size in sizes]
    buddies = buddies_of(nodes)
    for node in nodes:
        for rank in node:
            assert len(set(buddies[rank]) - {rank}) == min(2, sum(sizes) - 1)
            assert len(nodes) == 1 or set(buddies[rank]) - set(node)


def formed(size):
    roster = Roster(size)
    for rank in range(size):
        roster.ready(rank)
    assert roster.has_formed(1)
    return roster


def test_the_latest_step_with_every_ranks_state_is_saved_whoever_dies_meanwhile():
    roster, old, new = formed(3), Point(4, False, 7), Point(5, False, 8)
    roster.lose([0])
    roster.offer(1, Offer([old, new], {(7, 0): b"a", (7, 1): b"b", (8, 1): b"B"}))
    assert (roster.duty(1), roster.breakdown().awaited) == ("wait", [2])
    roster.offer(2, Offer([old], {(7, 2): b"c", (8, 2): b"C"}))  # no one has rank 0's state of step 5
    assert roster.duty(1) == Rescue(1, old, [b"a", b"b", b"c"])
    roster.lose([1])
    assert roster.duty(2) == Rescue(2, old, [b"a", b"b", b"c"])
    roster.rescued(2, 4)
    assert roster.breakdown() == (1, [0, 1], [], True, 4)
    for rank in range(3):
        roster.ready(rank)
    assert not roster.has_formed(2)
    roster.allow_next_group()
    assert (roster.has_formed(2), roster.breakdown()) == (True, None)


def test_a_step_is_not_applied_once_nccl_is_aborted(monkeypatch):
    """NCCL is imitated: its wait ends because of the abort, and reports no error."""

    class Group:
        aborts = 0

        def name(self):
            return "nccl"

        def _get_backend(self, device):
            return SimpleNamespace(_group_start=lambda: None, _group_end=lambda: None)

        def abort(self):
            self.aborts += 1

    group, ranks = Group(), distributed.Ranks(torch.device("cpu"), alone=True)
    ranks._world, ranks._is_on_nccl = group, True
    stream = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    ranks.confirm_collectives()
    stream.synchronize = lambda: distributed.hang_up([group])
    with pytest.raises(dist.DistNetworkError, match="aborted"):
        ranks.confirm_collectives()
    assert group.aborts == 1
