"""`build_metrics`, against the same objects in one process and against scikit-learn."""

import json

import pytest
import torch

from harness import column, train, weights
from raywake import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")]
SHORT = "train.max_steps=2", "eval.every=1", "optim.lr=0.3", "eval.batch_size=5", "log.tensorboard=false"


def expected(run, name, split):
    from sklearn.metrics import roc_auc_score

    from metric_tasks import Scored, every_kind, feed, samples

    count = {"val": 23, "few": 8}[split]
    model, metrics, batch = Scored().build_model().requires_grad_(False), every_kind(), samples(count)
    model.load_state_dict(weights(run, name))
    feed(metrics, logits := model(batch[0]), batch)
    results = {name: metric.compute() for name, metric in metrics.items() if name != "matrix"}
    scores = {"samples": count, "auc": roc_auc_score(batch[1], logits.softmax(1), multi_class="ovr")}
    scores["square"] = logits[:, 0].sum() ** 2
    for key, result in results.items():
        if isinstance(result, torch.Tensor) and not result.ndim:
            scores.setdefault(key, result)
        else:
            items = result.items() if isinstance(result, dict) else enumerate(result)
            scores |= {f"{key}_{part}": value for part, value in items}
    return {f"{split}/{name}/{key}": float(value) for key, value in scores.items()}


def assert_exact(run, found, name, split):
    own = {key: value for key, value in found.items() if f"{split}/{name}/" in key and "loss" not in key}
    assert own == pytest.approx(expected(run, name, split), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        (1, ["task.call=true"]),
        (2, ["task.call=true", "workers.strategy=fsdp", "workers.gather_limit=1"]),  # a padding batch
        (3, []),  # a worker has no batch of the smaller split
    ],
)
def test_each_sample_counts_once(tmp_path, workers, settings):
    run = train(tmp_path, "metric_tasks:Scored", *SHORT, "eval.splits=[val,few]", *settings, workers=workers)
    for name in ("base", "ema"):
        for split in ("val", "few"):
            assert_exact(run, run.metrics[-1], name, split)


def test_the_eval_command_gives_them_too(cli, tmp_path):
    run = train(tmp_path, "metric_tasks:Scored", *SHORT)
    status, out, _ = cli("eval", run.path, "--checkpoint", "last", "--json")
    assert status == 0
    assert_exact(run, json.loads(out), "ema", "val")


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        (["checkpoint.monitor=right"], "highest"),
        (["checkpoint.monitor=right", "checkpoint.mode=min"], "lowest"),
        (["checkpoint.monitor=val/base/each_1"], "highest"),
        (["checkpoint.monitor=all_wrong"], "lowest"),
        (["checkpoint.monitor=range_raw"], "highest"),
    ],
)
def test_the_direction_is_the_metrics_own(tmp_path, settings, best):
    run = train(tmp_path, "metric_tasks:Scored", *SHORT, *settings)
    assert f"has the {best} val/" in run.notes
    assert "not a known one" not in run.notes


def test_the_tasks_declared_direction_wins(tmp_path, monkeypatch):
    monkeypatch.setattr("metric_tasks.Scored.metric_modes", {"right": "min"})
    assert (
        "has the lowest" in train(tmp_path, "metric_tasks:Scored", *SHORT, "checkpoint.monitor=right").notes
    )


def test_an_object_that_training_uses_too_starts_each_validation_empty(tmp_path):
    run = train(tmp_path, "metric_tasks:Faulty", *SHORT, "task.fault=unused")
    assert column(run, "val/base/seen") == column(run, "val/ema/seen") == {1: 23, 2: 23}
    assert "right has no score on val" in run.notes


def test_metrics_that_need_setup(tmp_path):
    settings = "task.fault=late", "checkpoint.monitor=right", "checkpoint.mode=max"
    assert column(train(tmp_path, "metric_tasks:Faulty", *SHORT, *settings), "val/ema/right")


@pytest.mark.parametrize(
    ("fault", "monitor", "message"),
    [
        ("none", "rihgt", "Did you mean val/ema/right"),
        ("none", "right_0", "gave no val/ema/right_0"),
        ("unused", "right", "gave no val/ema/right"),
        ("late", "rihgt", "Did you mean right"),
        ("late", "right", "Set checkpoint.mode=max"),
        ("training", "loss", "only in evaluation"),
        ("twice", "loss", "count each sample twice"),
        ("typo", "loss", "Did you mean seen"),
        ("taken", "loss", "Rename one"),
        ("list", "loss", "must return a dict"),
        ("function", "loss", "must be a torchmetrics Metric"),
        ("shared", "loss", "share a SumMetric"),
        ("running", "loss", "running window"),
    ],
)
def test_slips_are_named(tmp_path, fault, monitor, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "metric_tasks:Faulty", *SHORT, f"task.fault={fault}", f"checkpoint.monitor={monitor}")
