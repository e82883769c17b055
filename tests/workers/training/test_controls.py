"""Patience, `context.stop`, a task's schedulers, and its hooks after a step and after a validation."""

import pytest
import torch

import method_tasks
import tasks
from harness import assert_same_weights, column, contents, steps, train, weights
from raywake import InputError
from raywake.checkpoint import save_load
from raywake.data import Loader
from reference import CLOSE

slow = pytest.mark.slow
EACH_STEP = "train.max_steps=12", "eval.every=1", "eval.weights=ema", "eval.limit_batches=1"
PATIENT = "method_tasks:Scripted", *EACH_STEP, "train.patience=3", "checkpoint.every=auto", "task.test=5"


def history(run):
    return [{key: row[key] for key in row if key.endswith(("loss", "lr", "step"))} for row in run.metrics]


def test_patience_finishes_the_run_and_a_rerun_changes_nothing(tmp_path, cli):
    run = train(tmp_path, *PATIENT)
    assert (run.status, run.step) == ("finished", 7)  # an equal score and a NaN are no better
    assert run.stop_reason == "val/ema/loss has not improved in 3 validations since step 4 (train.patience)"
    assert run.final.step == run.best_step == run.metrics[-1]["step"] == 5
    assert run.metrics[-1]["test/ema/loss"] == 3.0
    assert run.stop_reason in cli("show", run.path)[1]
    before = contents(tmp_path)
    assert train(tmp_path, *PATIENT).stop_reason == run.stop_reason
    assert contents(tmp_path) == before
    assert train(tmp_path, *PATIENT, "train.max_steps=11").step == 7
    longer = train(tmp_path, *PATIENT, "train.patience=5")
    assert (longer.step, longer.stop_reason) == (12, None)


@pytest.mark.parametrize("settings", [PATIENT, ("Regression",)], ids=["out of patience", "at its last step"])
def test_a_finished_run_keeps_the_config_that_it_was_trained_with(tmp_path, capfd, settings):
    train(tmp_path, *settings)
    before = contents(tmp_path)
    train(tmp_path, *settings, "optim.lr=0.123", "ema.decay=0.5", "log.every=7")
    assert contents(tmp_path) == before
    said = capfd.readouterr().err
    assert "no step is left for the new optim.lr, ema.decay: nothing to do" in said
    assert "choose another run.dir" in said
    longer = train(tmp_path, *settings, "optim.lr=0.123", "train.max_steps=12", "train.patience=9")
    assert (longer.step, column(longer, "train/lr")[12]) == (12, 0.123)


# The loop asks once in each step and once in each validation.
@pytest.mark.parametrize("stop_at", [7, 8, 11, 13, 14])
def test_a_resumed_run_loses_its_patience_at_the_same_step(tmp_path, stop_at):
    assert train(tmp_path / "b", *PATIENT, stop_at=stop_at).status == "stopped"
    straight, resumed = (train(tmp_path / name, *PATIENT) for name in "ab")
    assert (resumed.step, resumed.stop_reason) == (7, straight.stop_reason)
    assert history(resumed) == history(straight)
    assert_same_weights(resumed, straight)


@pytest.mark.parametrize(
    ("task", "hook", "at"),
    [
        ("Stops", "loss", 4),
        ("Stops", "summarize", 3),
        ("StopsInHooks", "after_step", 4),
        ("StopsInHooks", "after_validation", 3),
    ],
)
@pytest.mark.parametrize(
    ("workers", "key"),
    [
        (1, "run.seed=0"),
        pytest.param(2, "run.seed=0", marks=slow),
        pytest.param(2, "workers.bucket_size=1KB", marks=slow),
    ],
)
def test_one_ranks_stop_finishes_the_run_at_that_step(tmp_path, task, hook, at, workers, key):
    keys = f"method_tasks:{task}", f"task={{file: {hook}, at: {at}, test: 5}}", key, "checkpoint.every=5"
    run = train(tmp_path / "a", *keys, workers=workers)
    assert (run.status, run.stop_reason, steps(run)) == ("finished", f"enough, says {hook}", [at])
    assert run.final.step == max(column(run, "val/ema/loss")) == max(column(run, "test/ema/loss")) == at
    assert train(tmp_path / "a", *keys, "train.max_steps=9", workers=workers).step == at


def test_a_signal_in_the_step_that_the_task_stops_does_not_lose_the_reason(tmp_path):
    keys = "method_tasks:Stops", "task={file: loss, at: 2}"
    assert train(tmp_path / "a", *keys, stop_at=2).status == "stopped"
    run = train(tmp_path / "a", *keys)
    assert (run.status, run.stop_reason, steps(run)) == ("finished", "enough, says loss", [2])
    assert "val/ema/loss" in run.checkpoint("last").metrics
    assert train(tmp_path / "b", *keys, f"init.checkpoint={run.path}").step == 6


def scheduled_by_hand(name, count=6):
    task = tasks.Regression()
    model, loader, rates = task.build_model(), Loader(task.dataset("train"), 8), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = method_tasks.SCHEDULERS[name](optimizer, count)
    for step in range(count):
        optimizer.zero_grad()
        task.loss(model, next(iter(loader))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*[method_tasks.SCORES[step]] if name == "plateau" else [])
    return dict(model.state_dict()), rates


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [(name, "adamw") for name in ("one_cycle", "restarts", "cyclic", "lambda", "sequence")]
    + [("one_cycle", "torch.optim.AdamW")],
)
def test_a_torch_scheduler_runs_as_by_hand_and_resumes(tmp_path, name, optimizer):
    keys = "method_tasks:Scheduled", f"task.file={name}", f"optim.name={optimizer}"
    run = train(tmp_path / "a", *keys)
    state, rates = scheduled_by_hand(name)
    assert list(column(run, "train/lr").values()) == rates
    torch.testing.assert_close(weights(run), state, **CLOSE)
    train(tmp_path / "b", *keys, stop_at=3)
    assert_same_weights(train(tmp_path / "b", *keys), run)


@pytest.mark.parametrize("stop_at", [None, 11, 12, 13])
def test_a_plateau_scheduler_gets_each_monitored_score_once(tmp_path, stop_at):
    keys = "method_tasks:OnPlateau", "task.file=plateau", *EACH_STEP
    train(tmp_path, *keys, stop_at=stop_at)
    rates = scheduled_by_hand("plateau", 12)[1]
    assert len(set(rates)) == 4
    assert list(column(train(tmp_path, *keys), "train/lr").values()) == rates


def test_a_scheduler_follows_a_new_length_and_rate_after_a_resume(tmp_path):
    keys = "method_tasks:Scheduled", "task.file=one_cycle"
    train(tmp_path, *keys)
    rates = column(train(tmp_path, *keys, "train.max_steps=10", "optim.lr=0.02"), "train/lr")
    expected = scheduled_by_hand("one_cycle", 10)[1]
    assert [rates[step] for step in range(7, 11)] == pytest.approx([2 * rate for rate in expected[6:]])


def test_a_plateau_run_that_is_extended_equals_a_straight_one(tmp_path):
    keys = "method_tasks:OnPlateau", "task.file=plateau", *EACH_STEP, "eval.every=2"
    train(tmp_path / "b", *keys, "train.max_steps=5")
    assert_same_weights(train(tmp_path / "b", *keys), train(tmp_path / "a", *keys))


def test_a_rate_that_is_set_by_hand_is_refused(tmp_path):
    with pytest.raises(InputError, match="has changed an optimizer's learning rate"):
        train(tmp_path, "method_tasks:SetsRateByHand")


def test_warm_up_stable_decay(tmp_path):
    keys = "optim={schedule: wsd, warmup: 2, final_factor: 0.2, cooldown: 4}", "train.max_steps=10"
    rates = list(column(train(tmp_path, "Regression", *keys), "train/lr").values())
    assert rates == pytest.approx([0.005, *[0.01] * 6, 0.008, 0.006, 0.004])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("task.file=text",), "must return one of torch.optim.lr_scheduler's"),
        (("task.file=plateau_max",), "Give it mode='min'"),
        (("task.file=plateau", "checkpoint.monitor=null"), "steps on a score"),
        (("task.file=plateau", "task.val=null"), "has no val split"),
        (("task.file=lambda", "train.patience=2", "task.val=null"), "train.patience needs validation"),
        (("train.patience=2", "eval.every=null"), "needs eval.every"),
    ],
)
def test_controls_that_cannot_work_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "method_tasks:Scheduled", *keys)


@pytest.mark.parametrize(
    ("workers", "keys"),
    [
        (1, ()),
        (1, ("task.val=null",)),
        pytest.param(2, ("workers.strategy=zero",), marks=slow),
        pytest.param(2, ("workers.strategy=fsdp", "ema.match=encoder.*"), marks=slow),
    ],
    ids=str,
)
def test_hooks_run_once_for_each_applied_step_and_each_validation(tmp_path, workers, keys):
    keys = "method_tasks:Hooked", "task.at=2", "train.max_steps=null", "train.epochs=2", *keys
    run = train(tmp_path / "a", *keys, workers=workers)
    applied = [["step", step, 6] for step in (1, 3, 4, 5, 6)]
    expected = [*applied[:2], ["validation", 3], *applied[2:], ["validation", 6]]
    states = save_load.load_component(run.checkpoint("last"), save_load.WORKER_STATES)
    assert [state["task"]["state"]["calls"] for state in states] == [expected] * workers
    assert weights(run)["head.weight"].abs().max() == pytest.approx(0.3)
    for name, stored in (("student", "base"), ("teacher", "ema")):
        model = method_tasks.Student()
        model.load_state_dict(weights(run, stored))
        assert column(run, f"val/{name}")[6] == pytest.approx(model(torch.ones(1, 4)).item(), rel=1e-5)
    for stop_at in (3, 4):
        train(tmp_path / str(stop_at), *keys, workers=workers, stop_at=stop_at)
        resumed = train(tmp_path / str(stop_at), *keys, workers=workers)
        assert_same_weights(resumed, run)
        assert column(resumed, "train/draw") == column(run, "train/draw")
        assert save_load.first_workers_state(resumed.checkpoint("last"))["task"]["state"]["calls"] == expected
