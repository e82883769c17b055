"""A plain torch loop, for runs to be compared with."""

import pytest
import torch
from torch import nn

import tasks
from harness import column, weights
from raywake import Loss
from raywake.data import Loader
from raywake.data.collate import collate

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def plain_torch(
    task,
    steps=6,
    batch_size=8,
    groups=lambda model: model.parameters(),
    factor=lambda step: 1,
    optimizer=torch.optim.AdamW,
):
    """Whole batches in one process. Returns the weights, their average, and each step's loss and norm."""
    model = task.build_model()
    optimizer = optimizer(groups(model), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    average = {name: value.clone() for name, value in model.state_dict().items()}
    loader, losses, norms = Loader(task.dataset("train"), batch_size), [], []
    while len(losses) < steps:
        result = task.loss(model, next(iter(loader)))
        loss = result.total / result.count if isinstance(result, Loss) else result
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        scheduler.step()
        average = {name: 0.8 * average[name] + 0.2 * value for name, value in model.state_dict().items()}
    return model.state_dict(), average, losses, norms


def assert_matches(run, expected):
    base, average, losses, norms = expected
    torch.testing.assert_close([weights(run), weights(run, "ema")], [dict(base), average], **CLOSE)
    assert list(column(run, "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    assert list(column(run, "train/grad_norm").values()) == pytest.approx(norms, rel=1e-4)


def by_hand(state, split, count):
    """The metrics of `tasks.Counted`, from one batch in fp64."""
    model, batch = tasks.mlp().double(), collate(tasks.points(split, count))
    model.load_state_dict(state)
    errors, positive = (model(batch["x"].double()).squeeze(1) - batch["y"]).abs().detach(), batch["y"] > 0
    metrics = {
        "loss": errors.square().mean(),
        "positive": positive.double().mean(),
        "mean_id": (count - 1) / 2,
    }
    if positive.any():
        metrics["positive_error"] = errors[positive].mean()
    return {name: float(value) for name, value in metrics.items()} | {
        "samples": count,
        "ids": count,
        "in_order": 1,
    }


def assert_exact(run, row, split, count):
    for name in ("base", "ema"):
        expected = by_hand(weights(run, name, row["step"]), split, count)
        assert {key: row[f"{split}/{name}/{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)
