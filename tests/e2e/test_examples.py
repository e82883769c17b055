"""The tasks in examples/, against loops written in plain torch.

The loops take an example's layers and batches. Losses, teachers, optimizers and schedules are their own.
"""

import copy
import importlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from harness import REPOSITORY, assert_same_weights, column, train, weights
from raywake.data import Loader
from raywake.training.model.model_setup import new_model
from raywake.training.splits import make_dataset

pytestmark = pytest.mark.slow

EXAMPLES = REPOSITORY / "examples"
STEPS, BATCH = 20, 16
LENGTH = 30  # of the runs, which the comparisons stop after STEPS


def run_example(run_dir, name, *overrides, **options):
    settings = f"train.max_steps={LENGTH}", f"train.batch_size={BATCH}", "log.every=1", *overrides
    config = {"extends": str(EXAMPLES / f"{name}.yaml")}
    return train(run_dir, config, *settings, directory=EXAMPLES, **options)


def start_of(task):
    """The initial model and the batches of a run with seed 0."""
    task.prepare()
    loader = Loader(make_dataset(task, "train", 0, None), BATCH, drop_last=True, collate_fn=task.collate)
    return new_model(task, 0), list(itertools.islice(loader, STEPS))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def follow(average, model, decay):
    for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
        mine.mul_(decay).add_(theirs, alpha=1 - decay)


def byol(model, batches):
    student = torch.nn.Sequential(model.encoder, model.projector)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.05)
    losses = []
    for done, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 3e-3 * (done + 1) / 20  # the whole test is within the warm-up
        views = torch.cat([batch["first"], batch["second"]])
        p1, p2 = F.normalize(model.predictor(student(views))).chunk(2)
        z1, z2 = F.normalize(teacher(views)).chunk(2)
        loss = ((p1 - z2).square().sum(1) + (p2 - z1).square().sum(1)).mean() / 2
        losses.append(descend(optimizer, loss))
        follow(teacher, student, 1 - 0.03 * (1 + math.cos(math.pi * done / LENGTH)) / 2)
    return torch.nn.ModuleDict({"encoder": teacher[0], "projector": teacher[1]}), {"train/loss": losses}


def mean_teacher(model, batches):
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.05)
    losses = []
    for done, batch in enumerate(batches):
        logits = model(torch.cat([batch["x"], batch["student"]]))
        targets = F.softmax(teacher(batch["teacher"]) / 0.5, 1)
        consistency = -(targets * F.log_softmax(logits[BATCH:], 1)).sum() / BATCH
        loss = F.cross_entropy(logits[:BATCH], batch["y"]) + min(1, done / (LENGTH / 3)) * consistency
        losses.append(descend(optimizer, loss))
        follow(teacher, model, min(1 - 1 / (done + 1), 0.99))
    return teacher, {"train/loss": losses}


def gan(model, batches):
    generator, critic = model.generator, model.critic
    average = copy.deepcopy(generator).requires_grad_(False)
    for_critic = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.99))
    for_generator = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.99))
    is_real = torch.cat([torch.ones(BATCH, 1), torch.zeros(BATCH, 1)]).double()
    of_critic, of_generator = [], []
    for batch in batches:
        fake = generator(batch["noise"])
        verdicts = critic(torch.cat([batch["real"], fake.detach()]))
        of_critic.append(descend(for_critic, 2 * F.binary_cross_entropy_with_logits(verdicts, is_real)))
        fooled = F.binary_cross_entropy_with_logits(critic(fake), is_real[:BATCH])
        of_generator.append(descend(for_generator, fooled))
        follow(average, generator, 0.99)
    losses = {"train/critic/loss": of_critic, "train/generator/loss": of_generator}
    return torch.nn.ModuleDict({"generator": average}), losses


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("task", "loop"), [("Byol", byol), ("MeanTeacher", mean_teacher), ("Gan", gan)])
def test_an_example_equals_a_plain_loop_and_resumes_bit_for_bit(tmp_path, task, loop, workers):
    def run(folder, steps):
        named = f"task.name=example_tasks:{task}"
        return run_example(tmp_path / folder, loop.__name__, named, workers=workers, stop_at=steps)

    whole = run("whole", STEPS)
    model, batches = start_of(getattr(importlib.import_module("example_tasks"), task)())
    average, losses = loop(model, batches)

    close = {"rtol": 0, "atol": 1e-5}
    torch.testing.assert_close(weights(whole), dict(model.state_dict()), **close)
    averaged, expected = weights(whole, "ema"), dict(average.named_parameters())
    torch.testing.assert_close({key: averaged[key] for key in expected}, expected, **close)
    for key, values in losses.items():
        assert list(column(whole, key).values()) == pytest.approx(values, abs=1e-5)

    assert run("resumed", 8).step == 8
    assert_same_weights(run("resumed", STEPS - 8), whole)


@pytest.mark.parametrize(
    ("name", "metric", "low", "high"),
    [
        ("byol", "probe_accuracy", 0.5, 1),
        ("mean_teacher", "accuracy", 0.1, 1),
        ("gan", "frechet_distance", 1, 50),
    ],
)
def test_an_example_scores_its_average(tmp_path, name, metric, low, high):
    run = run_example(tmp_path, name, "eval.every=null", "eval.weights=ema")
    assert low < column(run, f"test/ema/{metric}")[LENGTH] < high


def test_the_frechet_distance_of_a_moved_and_scaled_copy():
    x = torch.randn(200, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x -= x.mean(0)
    distance = importlib.import_module("gan").frechet_distance(x, 3 * x + 2)
    assert distance == pytest.approx(5 * 2**2 + (3 - 1) ** 2 * x.var(0).sum().item())


def test_the_unet_logs_samples_of_its_average(tmp_path):
    run = run_example(tmp_path, "unet", "eval.every=15", "eval.limit_batches=1")
    assert column(run, "val/base/loss")[LENGTH] < column(run, "train/loss")[1]
    first, last = (Image.open(path) for path in sorted(tmp_path.glob("images/*ema_samples.png")))
    assert first.size == last.size == (96, 12)
    assert first.tobytes() != last.tobytes()
