"""Workers die on real Ray. Each run must equal one without failures, and take no finished step again."""

from collections import Counter

import pytest

import harness
from harness import column, config_for, steps, timeless_history, training_state
from raywake import RaywakeError
from raywake_service import Run, train
from recovery_tasks import PHASES, begun, script, unmet

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

SETTINGS = [
    "train.max_steps=14",
    "train.batch_size=24",
    "log.every=4",
    "eval.batch_size=4",
    "checkpoint.keep=null",
]


def outlast(tmp_path, task, failures, *more, workers=3):
    """Returns the run with those failures, after comparing it with one that had none."""
    task, folder = f"recovery_tasks:{task}", tmp_path / "script"
    straight = harness.train(
        tmp_path / "straight", task, script(tmp_path / "none"), *SETTINGS, *more, workers=workers
    )
    settings = [script(folder, *failures), *SETTINGS, f"workers.count={workers}", *more]
    run = train(config_for(tmp_path / "run", task), settings)
    assert (run.status, unmet(folder)) == ("finished", [])
    assert training_state(run.checkpoint("last")) == training_state(straight.checkpoint("last"))
    assert timeless_history(run) == timeless_history(straight)
    scores = [
        {item.step: item.metrics for item in one.checkpoints if item.metrics} for one in (run, straight)
    ]
    assert scores[0] == scores[1]
    for rank in range(workers):
        taken = [step for _, step in begun(folder, rank)]
        assert taken == sorted(taken), "a finished step was taken again"
        assert max(Counter(taken).values()) <= 2
    return run


def test_no_step_is_lost_with_any_rank_and_the_others_keep_their_processes(tmp_path, capfd):
    failures = "loss-2-1", "backward-5-0", "evaluate-6-1", "saving-9-0", "evaluate-14-0"
    run = outlast(tmp_path, "Plain", failures, "ema.posthoc={every: 1}")
    assert len({process for process, _ in begun(tmp_path / "script", 2)}) == 1
    assert len(list((tmp_path / "run" / "snapshots").iterdir())) == 15
    assert {2, 5} < set(steps(run))
    assert "A worker was lost (rank 1). Going on from step 2, which is saved." in capfd.readouterr().err


def test_phases_and_hooks_that_a_death_cuts_short_are_undone(tmp_path):
    failures = "lossB-1-0", "after_step-5-2", "after_validation-6-0", "lossA-7-0", "lossA-7-1", "saving-9-0"
    outlast(tmp_path, "Hooked", failures, PHASES)


def test_the_survivor_that_saves_may_die_too_with_ddps_buckets_and_a_tasks_state(tmp_path):
    outlast(tmp_path, "Stateful", ["loss-4-0", "saving-4-1", "backward-7-2"], "workers.bucket_size=200B")


def test_state_that_the_task_has_not_declared_survives_with_two_workers(tmp_path):
    outlast(tmp_path, "Undeclared", ["loss-3-1", "loss-4-0", "loss-7-1"], workers=2)


def test_a_task_that_cannot_be_set_up_twice_gets_new_processes(tmp_path, capfd):
    outlast(tmp_path, "SetUpOnce", ["loss-4-1"], "workers.max_failures=1", workers=2)
    assert "cannot be set up a second time" in capfd.readouterr().err


def test_a_stream_of_ray_data_goes_on_when_the_rank_that_reads_it_dies(tmp_path):
    task, settings = "recovery_tasks:Streamed", [*SETTINGS, "eval.every=null", "train.max_steps=7"]
    straight = train(config_for(tmp_path / "straight", task), [script(tmp_path / "none"), *settings])
    failures = script(tmp_path / "script", "loss-2-0", "loss-5-1")
    run = train(config_for(tmp_path / "run", task), [failures, *settings])
    assert {2, 5} < set(steps(run))
    assert training_state(run.checkpoint("last")) == training_state(straight.checkpoint("last"))


def test_an_error_on_one_rank_saves_the_steps_before_it(tmp_path, capfd):
    task, settings = "recovery_tasks:Stateful", [script(tmp_path / "script", "loss-5-1-error"), *SETTINGS]
    with pytest.raises(RaywakeError, match=r"(?s)failed on worker 1.*scripted, in loss"):
        train(config_for(tmp_path / "run", task), settings)
    assert (steps(Run(tmp_path / "run")), "Step 5 is saved." in capfd.readouterr().err) == ([3, 5], True)
    run, straight = (
        harness.train(tmp_path / name, task, *settings, workers=2) for name in ("run", "straight")
    )
    assert timeless_history(run) == timeless_history(straight)
    assert training_state(run.checkpoint("last")) == training_state(straight.checkpoint("last"))


@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_all_ranks_halve_the_micro_batch_when_one_runs_out_of_memory(tmp_path, capfd, strategy):
    task = "recovery_tasks:Hungry"
    settings = [script(tmp_path / "script"), *SETTINGS, f"workers.strategy={strategy}"]
    auto = "train.micro_batch_size=auto", "workers.max_failures=0"
    run = train(config_for(tmp_path / "run", task), [*settings, *auto])
    said = capfd.readouterr().err
    assert "Step 3 ran out of memory with 12 samples at a time" in said
    assert "Step 5 ran out of memory with 6 samples at a time" in said
    for size, last in (12, 2), (6, 4), (3, 14):
        sizes = f"train.micro_batch_size={size}", f"train.max_steps={last}"
        by_hand = harness.train(tmp_path / "by-hand", task, *settings, *sizes, workers=2)
    harness.assert_same_weights(run, by_hand)
    assert column(run, "train/loss")[14] == column(by_hand, "train/loss")[14]
