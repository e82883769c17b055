"""Mistakes in a task or its config that would otherwise train in silence."""

import re

import pytest

from harness import column, train
from raywake import InputError

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("workers", "strategy"),
    [(1, "ddp"), pytest.param(2, "zero", marks=slow), pytest.param(2, "fsdp", marks=slow)],
)
def test_parameters_outside_the_model_that_get_gradients_are_named(tmp_path, workers, strategy):
    run = train(tmp_path, "mistaken_tasks:HeadsOnTheTask", f"workers.strategy={strategy}", workers=workers)
    assert re.findall(r"self\.(\w+) gets gradients, but is neither trained", run.notes) == ["head", "scales"]


def test_methods_that_look_like_hooks_and_are_never_called_are_named(tmp_path):
    notes = train(tmp_path / "a", "mistaken_tasks:ForeignHooks").notes
    assert re.findall(r"never calls the task's (\w+)\(\)\. Use (.*?)\(\)", notes) == [
        ("after_steps", "after_step"),
        ("validation_step", "evaluate"),
        ("configure_optimizers", "the optim keys, or param_groups"),
    ]
    assert "never calls" not in train(tmp_path / "b", "mistaken_tasks:Helpers").notes


def test_metric_names_may_lack_its_comma(tmp_path):
    run = train(tmp_path, "mistaken_tasks:NoComma", "checkpoint.monitor=error")
    assert list(column(run, "val/ema/error")) == [3, 6]


@pytest.mark.parametrize("kind", ["Tuple", "Dict"])
def test_columns_are_not_taken_for_samples(tmp_path, kind):
    with pytest.raises(InputError, match=f"returned a {kind.lower()} of columns or splits.*TensorDataset"):
        train(tmp_path, f"mistaken_tasks:ColumnsInA{kind}")


def test_steps_after_the_end_of_a_schedule_at_a_rate_of_zero_get_a_warning(tmp_path):
    keys = "optim.schedule=cosine", "optim.schedule_steps=6"
    assert "learning rate is 0" not in train(tmp_path, "Regression", *keys).notes
    run = train(tmp_path, "Regression", *keys, "train.max_steps=8")
    assert "The learning rate is 0 after step 6" in run.notes
    assert [step for step, rate in column(run, "train/lr").items() if rate == 0] == [7, 8]
    run = train(tmp_path, "Regression", *keys, "train.max_steps=10", "optim.final_factor=0.1")
    assert "learning rate is 0" not in run.notes
