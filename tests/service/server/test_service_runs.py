"""Reading runs through the service, with no cluster."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from harness import column, train, weights
from raywake.storage import metrics_log
from raywake.storage.path import StoragePath
from raywake_service.pages.curves import read_metrics, thinned
from serving import serving


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def service(store):
    with serving(store) as running:
        yield running


def assert_served_whole(service, name, run):
    found = service.read(f"runs/{name}")
    assert (found["status"], found["step"], found["best_step"]) == (run.status, run.step, run.best_step)
    kept = service.read(f"runs/{name}/checkpoints")
    assert [(item["step"], item["best"]) for item in kept] == [
        (item.step, item.step == run.best_step) for item in run.checkpoints
    ]
    series = service.read(f"runs/{name}/metrics")["series"]
    for metric in ("train/loss", "val/base/loss", "val/ema/loss"):
        assert dict(zip(*series[metric].values(), strict=True)) == column(run, metric)
    for kind, which in ("base", "last"), ("ema", "best"), ("ema", 3):
        sent = service.get(f"runs/{name}/checkpoints/{which}/weights/{kind}").content
        torch.testing.assert_close(load(sent), weights(run, kind, which), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_status_metrics_and_weights_are_those_of_the_run(service, store, strategy):
    run = train(store / strategy, "Regression", f"workers.strategy={strategy}", workers=2)
    assert_served_whole(service, strategy, run)


def test_damage_is_named_and_hides_no_other_run(service, store):
    run = train(store / "hurt", "Regression")
    with open(f"{run.checkpoint('last').path}/model.safetensors", "ab") as file:
        file.write(b"x")
    response = service.get("runs/hurt/checkpoints/last/weights/base")
    assert (response.status_code, "does not match its hash" in response.text) == (422, True)
    shutil.copytree(store / "hurt", store / "hurt-more")
    (store / "hurt-more/run.json").write_text("{")
    assert [item["status"] for item in service.read("runs", contains="HURT")["runs"]] == [
        "finished",
        "unreadable",
    ]


def test_no_route_leaves_the_store(tmp_path):
    train(tmp_path, "Regression")
    train(tmp_path / "store/one", "Regression")
    with serving(tmp_path / "store") as service:
        names = "%2e%2e", "one%2f%2e%2e%2f%2e%2e", "%00", "x" * 300, "one/checkpoints/last/weights/..%2fstate"
        assert {service.get(f"runs/{name}").status_code for name in names} == {404}
        assert service.read("runs/one")["name"] == "one"


def test_pages_of_the_list_give_each_run_once(service, store):
    train(store / "many-000", "Regression")
    for number in range(1, 25):
        shutil.copytree(store / "many-000", store / f"many-{number:03d}")
    names, page = [], {"next": ""}
    while page["next"] is not None:
        page = service.read("runs", contains="many", limit=10, after=page["next"])
        names.append([run["name"] for run in page["runs"]])
    assert names == [[f"many-{number:03d}" for number in range(25)[start:][:10]] for start in (0, 10, 20)]


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=300), st.integers(4, 50))
def test_thinning_keeps_the_ends_and_the_extremes(values, points):
    steps, kept = thinned(np.array([range(len(values)), values]), points)
    assert min(len(values), 2) <= len(steps) <= points
    assert kept.tolist() == [values[int(step)] for step in steps]
    assert (steps[0], steps[-1], kept.min(), kept.max()) == (0, len(values) - 1, min(values), max(values))


def test_a_long_history_comes_in_parts_and_ends_as_the_whole_one(tmp_path):
    run, chance = StoragePath.at(tmp_path), random.Random(0)
    for start, end in (0, 30_000), (20_000, 26_000), (25_000, 25_000), (24_000, 60_000):
        writer = metrics_log.HistoryWriter(run, start)
        for step in range(start + 1, end + 1):
            spike = {(0, 21_000): 99, (0, 777): 50}.get((start, step))  # the first is lost with its attempt
            rare = {"val/ema/loss": chance.choice([chance.random(), None])} if step % 1999 == 0 else {}
            writer.add({"step": step, "train/loss": spike or chance.random(), **rare})
        writer.flush()
    first = read_metrics(run, 100, seconds=0)
    assert (first.complete, first.restarts) == (False, [20_000, 25_000, 24_000])
    assert first.series["train/loss"].steps[-1] == metrics_log.last_step(run) == 60_000
    whole, rows = read_metrics(run, 100), {row["step"]: row for row in metrics_log.read_history(run)}
    assert read_metrics(run, 100, seconds=0) == whole
    loss, rare = whole.series["train/loss"], whole.series["val/ema/loss"]
    assert (whole.complete, len(loss.steps) <= 100, max(loss.values)) == (True, True, 50)
    assert loss.values == [rows[step]["train/loss"] for step in loss.steps]
    assert rare.steps == [step for step, row in rows.items() if row.get("val/ema/loss") is not None]


def test_sweeps_add_up_in_the_run(service, store, cli):
    train(store / "swept", "Regression", "ema.posthoc=true")
    scores = {}
    for widths in ("0.05,0.2", "0.1"):
        scores |= json.loads(cli("eval", store / "swept", "--sigma-rel", widths, "--json")[1])
    assert cli("eval", store / "swept", "task.val=5", "--sigma-rel", "0.1,0.15")[0] == 0  # of other data
    (sweep,) = service.read("runs/swept")["sweeps"]
    assert sweep["scores"] == {
        "loss": {width: scores[f"val/sigma-{width}/loss"] for width in ("0.05", "0.1", "0.2")}
    }
