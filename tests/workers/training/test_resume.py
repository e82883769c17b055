"""Going on from a checkpoint."""

import shutil

import pytest
import torch

import raywake_service
import tasks
from harness import assert_same_weights, column, config_for, contents, steps, train, weights
from raywake import InputError
from raywake.checkpoint import save_load
from raywake_service import Run


@pytest.mark.slow
@pytest.mark.quick("1-2", "2-0")
@pytest.mark.parametrize(("workers", "loaders"), [(1, 0), (1, 2), (2, 0), (3, 2)])
def test_a_resume_in_mid_epoch_is_bit_identical(tmp_path, workers, loaders):
    settings = "task.train=40", "train.max_steps=12", "train.micro_batch_size=2", "ema.warmup=ratio"
    straight = train(tmp_path / "straight", "Noisy", *settings, workers=workers)
    settings = *settings, f"data.loader_workers={loaders}"
    stopped = train(tmp_path / "run", "Noisy", *settings, workers=workers, stop_at=2)
    assert (stopped.status, stopped.step) == ("stopped", 2)
    resumed = train(tmp_path / "run", "Noisy", *settings, workers=workers)
    assert_same_weights(straight, resumed)
    for name in ("train/loss", "val/ema/loss"):
        assert column(resumed, name) == column(straight, name)


def test_the_loss_scale_resumes(tmp_path):
    settings = "train.precision=fp16", "train.loss_scale={initial: 16, growth_interval: 4}"
    straight = train(tmp_path / "straight", "Noisy", *settings)
    train(tmp_path / "run", "Noisy", *settings, stop_at=2)
    resumed = train(tmp_path / "run", "Noisy", *settings)
    assert column(resumed, "train/loss_scale") == column(straight, "train/loss_scale")
    assert_same_weights(straight, resumed)


def test_another_worker_count_goes_on_with_the_same_batches(tmp_path):
    straight = train(tmp_path / "straight", "Regression")
    train(tmp_path / "run", "Regression", workers=3, stop_at=2)
    assert_same_weights(straight, train(tmp_path / "run", "Regression", workers=2), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_stop_during_validation_records_no_score_and_the_resume_makes_up_for_it(tmp_path):
    straight = train(tmp_path / "straight", "Regression", "eval.batch_size=2", workers=2)
    stopped = train(tmp_path / "run", "Regression", "eval.batch_size=2", workers=2, stop_at=8)
    assert [(item.step, item.metrics) for item in stopped.checkpoints] == [(3, {})]
    assert not column(stopped, "val/base/loss")
    resumed = train(tmp_path / "run", "Regression", "eval.batch_size=2", workers=2)
    assert resumed.checkpoint(3).metrics == straight.checkpoint(3).metrics


@pytest.mark.slow
def test_tied_weights_masks_and_extra_state_resume(tmp_path):
    straight = train(tmp_path / "straight", "Unusual")
    train(tmp_path / "run", "Unusual", stop_at=2)
    resumed = train(tmp_path / "run", "Unusual")
    assert_same_weights(straight, resumed)
    state = save_load.load_weights(resumed.checkpoint("last"), "ema")
    tasks.Stateful().load_state_dict(state, strict=True)
    assert state["_extra_state"] == {"calls": 6, "shape": (1, 2)}


@pytest.mark.parametrize(
    "change", ["run.seed=1", "train.batch_size=4", "task.train=30", "data.shuffle=false", "optim.name=sgd"]
)
def test_a_change_that_would_spoil_a_resume_is_refused(tmp_path, change):
    train(tmp_path, "Regression", stop_at=2)
    with pytest.raises(InputError, match=f"^{change.partition('=')[0]} was"):
        train(tmp_path, "Regression", change)
    assert Run(tmp_path).status == "stopped"


def test_every_key_that_would_spoil_a_resume_is_named(tmp_path):
    train(tmp_path, "Regression", stop_at=2)
    with pytest.raises(InputError, match=r"(?s)run\.seed was 0.*train\.batch_size was 8"):
        train(tmp_path, "Regression", "run.seed=1", "train.batch_size=4")


def test_changed_data_is_refused(tmp_path):
    (tmp_path / "size").write_text("20")
    train(tmp_path / "run", "FromFile", "task.file=size", stop_at=2, directory=tmp_path)
    (tmp_path / "size").write_text("30")
    with pytest.raises(InputError, match="samples was 20 and is 30"):
        train(tmp_path / "run", "FromFile", "task.file=size", directory=tmp_path)


def test_a_new_learning_rate_takes_effect_on_resume(tmp_path):
    train(tmp_path, "Regression", stop_at=2)
    run = train(tmp_path, "Regression", "optim.lr=0", "task.train=21")
    assert list(column(run, "train/lr").values()) == [0.01, 0.01, 0, 0, 0, 0]
    torch.testing.assert_close(weights(run, "base", 2), weights(run), rtol=0, atol=0)


def test_resume_never_and_must(tmp_path):
    with pytest.raises(InputError, match="has no checkpoint"):
        train(tmp_path, "Regression", "run.resume=must")
    train(tmp_path, "Regression", "run.resume=never", stop_at=2)
    with pytest.raises(InputError, match="has checkpoints"):
        train(tmp_path, "Regression", "run.resume=never")
    assert train(tmp_path, "Regression", "run.resume=must").step == 6


def test_a_directory_with_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "assets").mkdir()
    with pytest.raises(InputError, match="is not a run, but holds assets"):
        train(tmp_path, "Regression")
    assert [path.name for path in tmp_path.iterdir()] == ["assets"]


def test_an_error_in_validation_does_not_lose_the_training_before_it(tmp_path):
    (bug := tmp_path / "bug").touch()
    with pytest.raises(InputError, match="declares the metric mae"):
        train(tmp_path / "run", "Misnamed", f"task.file={bug}", workers=2)
    assert [item.step for item in Run(tmp_path / "run").checkpoints] == [3]
    bug.unlink()
    assert list(column(train(tmp_path / "run", "Misnamed", f"task.file={bug}"), "val/ema/mae")) == [3, 6]


@pytest.mark.parametrize("shorter", ["train.max_steps=5", "train.epochs=1"])
def test_a_run_that_is_past_the_configs_end_is_left_as_it_is(tmp_path, capfd, shorter):
    record = train(tmp_path, "Regression").to_dict()
    assert raywake_service.train(config_for(tmp_path, "Regression"), [shorter]).to_dict() == record
    assert "already at step 6, past" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_killed_run_ends_bit_identical(tmp_path, workers):
    (bomb := tmp_path / "bomb").touch()
    settings = (
        "task.train=40",
        "train.max_steps=12",
        "data.loader_workers=2",
        "task.at=8",
        f"task.file={bomb}",
    )
    settings = *settings, "optim.schedule=cosine", "ema.averages.slow={decay: 0.95, warmup: ratio}"
    with pytest.raises(AssertionError, match="a rank has crashed"):
        train(tmp_path / "run", "Killed", *settings, workers=workers, apart=True)
    bomb.unlink()
    resumed = train(tmp_path / "run", "Killed", *settings, workers=workers)
    assert "Resuming from step" in resumed.notes
    straight = train(tmp_path / "straight", "Killed", *settings, workers=workers)
    assert resumed.checkpoint("last").files == straight.checkpoint("last").files  # the hash of all state
    assert [row["step"] for row in resumed.metrics] == list(range(1, 13))
    assert column(resumed, "train/loss") == column(straight, "train/loss")


def test_a_resume_reads_no_sample_that_it_skips(tmp_path):
    reads = tmp_path / "reads"
    settings = "task.train=48", f"task.file={reads}"
    train(tmp_path / "run", "Reads", *settings, stop_at=2)
    assert len(reads.read_text().split()) == 16
    train(tmp_path / "run", "Reads", *settings)
    assert sorted(map(int, reads.read_text().split())) == list(range(48))


def test_a_finished_run_is_extended_on_the_schedule_that_it_had(tmp_path):
    schedule = "optim.schedule=linear", "optim.final_factor=0.1"
    longer = *schedule, "train.max_steps=9", "optim.schedule_steps=6"
    first = column(train(tmp_path / "run", "Noisy", *schedule), "train/lr")
    extended = train(tmp_path / "run", "Noisy", *longer)
    assert column(extended, "train/lr") == pytest.approx(first | dict.fromkeys((7, 8, 9), 0.001))
    assert_same_weights(extended, train(tmp_path / "straight", "Noisy", *longer))


def test_a_new_schedule_takes_effect(tmp_path):
    straight = column(train(tmp_path / "straight", "Regression", "optim.schedule=cosine"), "train/lr")
    train(tmp_path / "run", "Regression", stop_at=2)
    resumed = column(train(tmp_path / "run", "Regression", "optim.schedule=cosine"), "train/lr")
    assert resumed == straight | {1: 0.01, 2: 0.01}
    assert resumed[6] < 0.002


def test_a_new_decay_and_loss_scale_take_effect(tmp_path):
    train(tmp_path, "Regression", "train.precision=fp16", "train.loss_scale.initial=16", stop_at=2)
    run = train(tmp_path, "Regression", "train.precision=fp16", "train.loss_scale.initial=4", "ema.decay=0")
    torch.testing.assert_close(weights(run, "ema"), weights(run, "base"), rtol=0, atol=0)
    assert list(column(run, "train/loss_scale").values()) == [16, 16, 4, 4, 4, 4]


def test_another_model_is_refused_and_nothing_is_lost(tmp_path):
    (tmp_path / "edited.py").write_text(
        "import pathlib, tasks, torch\n"
        "class Task(tasks.Regression):\n"
        "    def build_model(self): return torch.nn.Linear(4, 1, bias=pathlib.Path('bias').exists())\n"
    )
    train(tmp_path / "run", "edited:Task", stop_at=2, directory=tmp_path)
    before = contents(tmp_path / "run/checkpoints")
    (tmp_path / "bias").touch()
    with pytest.raises(InputError, match=r"(?s)do not fit the task's model.*bias"):
        train(tmp_path / "run", "edited:Task", directory=tmp_path)
    assert contents(tmp_path / "run/checkpoints") == before


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_run_that_was_moved_or_copied_shows_exports_and_resumes(cli, tmp_path, carry):
    settings = f"task.file={tmp_path / 'calls'}", "ema.posthoc=true"
    straight = train(tmp_path / "straight", "Prepared", *settings)
    train(tmp_path / "old", "Prepared", *settings, stop_at=2)
    carry(tmp_path / "old", new := tmp_path / "else/where")
    left = contents(tmp_path / "old")
    assert f"{new}/checkpoints/step-00000002" in cli("show", new)[1]
    assert cli("export", new, "-o", tmp_path / "model")[0] == 0
    resumed = train(new, "Prepared", *settings)
    assert steps(resumed) == [2, 3, 6]
    assert_same_weights(straight, resumed)
    assert contents(tmp_path / "old") == left


def test_a_finished_run_whose_checkpoints_were_removed_is_not_trained_again(tmp_path):
    train(tmp_path, "Regression")
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    assert raywake_service.train(config_for(tmp_path, "Regression")).final.step == 6
    with pytest.raises(InputError, match="no checkpoint left"):
        raywake_service.train(config_for(tmp_path, "Regression"), ["train.max_steps=9"])
    assert contents(tmp_path) == before
