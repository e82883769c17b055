"""Reading runs through the service, with no cluster."""

import json
import math
import os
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
from raywake_service.pages.curves import read_metrics
from raywake_service.pages.history_parts import thinned
from raywake_service.runs import posthoc_scores
from raywake_service.server import rolling_cache
from raywake_service.server.run_index import RunIndex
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
        for folder in ("..", "one/../..", str(tmp_path), "/", "one/", "\0", "x/" * 3000):
            for name in ("store", "one", "%2e%2e"):
                assert service.get(f"runs/{name}", params={"folder": folder}).status_code == 404
        for key in ("..%2f..%2frun.json", "%00", "x" * 300):
            assert service.get(f"runs/one/images/{key}/1").status_code == 404


def test_pages_of_the_list_give_each_run_once(service, store):
    train(store / "many-000", "Regression")
    for number in range(1, 25):
        shutil.copytree(store / "many-000", store / f"many-{number:03d}")
    names, page = [], {"next": ""}
    while page["next"] is not None:
        page = service.read("runs", contains="many", limit=10, after=page["next"])
        names.append([run["name"] for run in page["runs"]])
    assert names == [[f"many-{number:03d}" for number in range(25)[start:][:10]] for start in (0, 10, 20)]


def test_the_list_counts_only_runs_and_sorts_nested_ones_across_its_pages(service, store):
    scores = {}
    for name, rate in {"tree": 0.01, "tree/inner": 0.03, "tree-group/a/logs": 0.001}.items():
        run = train(store / name, "Regression", f"optim.lr={rate}")
        scores[name] = run.checkpoint("best").metrics["val/ema/loss"]
    train(store / "tree-group/0-unscored", "Regression", "eval.every=null")
    (store / "tree-data/pictures").mkdir(parents=True)
    (store / os.fsdecode(b"tree-data/\xff.jpg")).touch()
    (store / "tree-group/circle").symlink_to(store)

    def listed(**query):
        names, page = [], {"next": ""}
        while page["next"] is not None:
            page = service.read("runs", contains="tree", limit=1, after=page["next"], **query)
            names += [run["name"] for run in page["runs"]]
        assert page["total"] == len(names)
        return names

    while not service.read("runs", contains="tree", nested=True, sort="best")["complete"]:
        pass
    best_first = sorted(scores, key=scores.get)
    assert listed() == ["tree"]
    assert listed(nested=True) == sorted([*scores, "tree-group/0-unscored"])
    assert listed(nested=True, sort="best") == [*best_first, "tree-group/0-unscored"]
    assert listed(nested=True, sort="-best") == [*reversed(best_first), "tree-group/0-unscored"]
    assert service.read("runs/logs", folder="tree-group/a")["best_score"] == scores["tree-group/a/logs"]
    refused = service.post("runs/inner/resume", params={"folder": "tree"})
    assert (refused.status_code, "is in a folder" in refused.text) == (409, True)


def test_a_store_too_large_for_one_request_is_found_and_followed_in_several(tmp_path, monkeypatch):
    monkeypatch.setattr(rolling_cache, "NEW_SECONDS", -1)
    monkeypatch.setattr(rolling_cache, "RENEW_SECONDS", -1)
    monkeypatch.setattr(rolling_cache, "SLOW_SECONDS", math.inf)
    names = {f"group/{number}" for number in range(40)}
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    index = RunIndex(StoragePath.at(tmp_path), threads=1)
    assert [index.at_any_depth() for _ in range(3)] == [(set(), False), (set(), False), (set(), True)]
    for name in names:
        (tmp_path / name / "run.json").touch()
    found = [index.at_any_depth()[0] for _ in range(3)]
    assert (len(found[0]), found[-1]) == (rolling_cache.REQUESTS_AT_ONCE, names)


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


def write_history(run, start, end, value_at):
    writer = metrics_log.HistoryWriter(run, start)
    for step in range(start + 1, end + 1):
        writer.add({"step": step, "train/loss": value_at(step)})
    writer.flush()


def test_a_span_has_every_point_and_the_means_are_not_those_of_the_peaks(tmp_path):
    write_history(run := StoragePath.at(tmp_path), 0, 10_000, lambda step: 100 if step % 25 == 0 else 0)
    whole, close = read_metrics(run, 40), read_metrics(run, span=(4990, 5010))
    assert np.mean(whole.series["train/loss"].values) > 40
    assert whole.means["train/loss"].values == pytest.approx([4] * 40)
    assert (close.series["train/loss"].steps, close.means) == ([*range(4989, 5012)], {})


def test_steps_that_are_not_finite_are_given_unless_a_resume_has_undone_them(tmp_path):
    run = StoragePath.at(tmp_path)
    write_history(run, 0, 3000, lambda step: math.nan if step < 50 or step >= 1234 else 1)
    marks = read_metrics(run, 20).not_finite["train/loss"]
    assert ({1, 1234, 3000} <= {*marks} <= {*range(50), *range(1234, 3001)}, len(marks) <= 21) == (True, True)
    write_history(run, 1000, 1100, lambda step: 1)
    assert read_metrics(run).not_finite == {"train/loss": [*range(1, 50)]}


@pytest.mark.parametrize(("file", "kept_bytes", "lost"), [(1, -5, [1000]), (0, 9, range(1, 501))])
def test_a_cut_file_loses_only_its_own_broken_rows(tmp_path, file, kept_bytes, lost):
    write_history(run := StoragePath.at(tmp_path), 0, 1200, float)
    path = sorted(tmp_path.glob("metrics/*"))[file]
    path.write_bytes(path.read_bytes()[:kept_bytes])
    metrics = read_metrics(run, 2000)
    assert metrics.series["train/loss"].values == [step for step in range(1, 1201) if step not in lost]
    assert [warning.partition(" is damaged")[0] for warning in metrics.warnings] == [str(path)]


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


def test_the_best_width_follows_the_monitors_direction_and_a_damaged_sweep_is_named(service, store):
    train(store / "widths", "Regression", "checkpoint.mode=max")
    scores = {f"val/sigma-{width}/loss": loss for width, loss in {0.05: math.nan, 0.1: 3, 0.2: 2}.items()}
    posthoc_scores.record(StoragePath.at(store / "widths"), 6, "val", False, scores)
    (damaged := store / "widths/sweeps/00000003-val.json").write_text("{")
    found = service.read("runs/widths")
    assert [sweep["best"] for sweep in found["sweeps"]] == [{"width": "0.1", "metric": "loss"}]
    assert [warning.partition(" is damaged")[0] for warning in found["warnings"]] == [str(damaged)]
