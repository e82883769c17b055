"""`log.sinks` and `raywake send`, with sinks that a user could write."""

import json
import subprocess
import sys

import psutil
import pytest

import raywake_service
from harness import blocks, config_for, train
from raywake import RaywakeError
from raywake.job import Rehearsal
from raywake_service.launch import tracking
from raywake_service.trackers import sinks as finding
from sinks import calls
from tracked import KEYS, ODD, SECRET, TASK, comparable, killed_after, pictures, points, until

JOURNAL = "log.sinks=sinks:Journal"


@pytest.fixture(autouse=True)
def _journal(tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path))
    monkeypatch.setattr(tracking, "LAST_SECONDS", 240)  # for a busy machine


def ids(folder):
    return list(dict.fromkeys(run_id for run_id, *_ in calls(folder, "open")))


def sent(folder, run_id):
    return comparable(call[1:] for call in calls(folder, "metric") if call[0] == run_id)


def recorded_step(run, sink="sinks-Journal"):
    path = run / "trackers" / f"{sink}.sink.json"
    return json.loads(path.read_text())["sent"].get("metric", {}).get("train/loss") if path.exists() else None


def test_a_sink_gets_everything_once_through_a_kill_and_a_stop(tmp_path):
    folder, keys = tmp_path / "run", (JOURNAL, "train.max_steps=9", "checkpoint.every=6")
    with killed_after(2, folder, *keys):  # before any checkpoint
        until(lambda: recorded_step(folder) == 2)
    assert train(folder, TASK, *KEYS, *keys, stop_at=4).status == "stopped"
    run = train(folder, TASK, *KEYS, *keys)

    (run_id,) = ids(tmp_path)
    assert sent(tmp_path, run_id) == points(run)
    assert (ODD, 2, None) in points(run)
    images = sorted(calls(tmp_path, "image"))
    assert [(name, step) for _, name, step, _ in images] == pictures(run)
    assert all(pixel == [step] * 3 for *_, step, pixel in images)
    _, name, config = calls(tmp_path, "open")[-1]
    assert (name, config["optim"]["lr"], config["task"]["api_key"]) == ("run", 0.01, "<secret>")
    assert SECRET not in (tmp_path / "calls.jsonl").read_text()
    (_, first, _), (_, last, summary) = calls(tmp_path, "finish")
    assert (first, last, summary["best_step"]) == ("stopped", "finished", run.best_step)
    assert summary["test/ema/loss"] == run.metrics[-1]["test/ema/loss"]


def test_steps_that_were_lost_before_they_were_sent_are_not_sent(tmp_path):
    folder = tmp_path / "run"
    with killed_after(5, folder):
        until(lambda: raywake_service.Run(folder).step == 5)
    run = train(folder, TASK, *KEYS, JOURNAL, "optim.lr=0.1", apart=True)
    assert sent(tmp_path, *ids(tmp_path)) == points(run)


def test_other_curves_make_another_run_in_the_tracker(tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(RaywakeError, match="finite"):
        train(folder, "NotFinite", JOURNAL, "task.at=1", "train.max_nonfinite_steps=1")
    ((_, status, summary),) = calls(tmp_path, "finish")
    assert (status, summary["best_step"], "finite" in summary["error"]) == ("failed", None, True)

    expected = [points(train(folder, TASK, *KEYS, JOURNAL))]  # with no checkpoint, it takes another config
    raywake_service.rollback(folder, to=3, skip="4")
    expected.append(points(train(folder, TASK, *KEYS, JOURNAL)))
    expected.append(points(train(folder, TASK, *KEYS, JOURNAL, overwrite=True)))
    assert [sent(tmp_path, run_id) for run_id in ids(tmp_path)[1:]] == expected
    assert expected[0] != expected[1]


def test_sinks_that_fail_harm_neither_the_run_nor_each_other(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("BOARD_API_KEY", "a-key-of-the-board")
    (tmp_path / "down").touch()
    run = train(tmp_path / "run", TASK, *KEYS, "log.sinks=['sinks:Refuses','sinks:Crashes']")
    assert run.status == "finished"
    assert comparable(call[1:] for call in calls(tmp_path, "metric")) == points(run)
    assert "sinks:Crashes does not" not in run.notes
    assert "ConnectionError: refused for <secret:BOARD_API_KEY>. To send the rest" in run.notes
    (log,) = (tmp_path / "run/logs").iterdir()
    assert ("sinks:Refuses: Traceback" in log.read_text(), "a-key-of" in log.read_text()) == (True, False)

    command = run.notes.rpartition("run: raywake ")[2].split()
    status, _, said = cli(*command)
    assert (status, "ConnectionError" in said, "Traceback" in said) == (1, True, False)
    (tmp_path / "down").unlink()
    assert cli(*command)[:2] == (0, "Up to date: sinks:Refuses\n")
    assert [sent(tmp_path, run_id) for run_id in ids(tmp_path)] == [points(run)] * 2


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_sink_that_hangs_holds_up_nothing_and_ends_with_the_driver(tmp_path, monkeypatch, cli):
    with killed_after(4, tmp_path / "run", "log.sinks=sinks:Hangs"):
        until(lambda: any(tmp_path.glob("*.pid")))
        process = psutil.Process(int(next(tmp_path.glob("*.pid")).stem))
        status, _, said = cli("send", tmp_path / "run")
        assert (status, "is being trained" in said) == (2, True)
    until(lambda: has_ended(process))

    monkeypatch.setattr(tracking, "LAST_SECONDS", 0)
    before = set(psutil.Process().children())
    run = train(tmp_path / "run", TASK, *KEYS, "log.sinks=sinks:Hangs")
    assert (run.status, "it has not answered in time" in run.notes) == ("finished", True)
    assert set(psutil.Process().children()) <= before


def test_a_stored_run_is_sent_once_without_its_damaged_image(tmp_path, cli):
    run = train(tmp_path / "run", TASK, *KEYS)
    status, _, said = cli("send", run.path)
    assert (status, "has no log.sinks" in said) == (2, True)
    whole = [picture for picture in pictures(run) if picture != ("val/ema/step", 3)]
    (tmp_path / "run/images/step-00000003-val.ema.step.png").write_bytes(b"cut")
    for _ in range(2):
        assert cli("send", run.path, "sinks:Journal")[0] == 0
    assert sent(tmp_path, *ids(tmp_path)) == points(run)
    assert sorted((name, step) for _, name, step, _ in calls(tmp_path, "image")) == whole

    record = tmp_path / "run/trackers/sinks-Journal.sink.json"
    newer = json.dumps(json.loads(record.read_text()) | {"version": 2})
    for text, fix in ((newer, "Upgrade Raywake"), ("{", "Delete it")):
        record.write_text(text)
        status, _, said = cli("send", run.path, "sinks:Journal")
        assert (status, fix in said) == (1, True)


def test_a_run_on_s3(tmp_path, s3):
    train(s3.uri, TASK, *KEYS, JOURNAL, stop_at=4)
    run = train(s3.uri, TASK, *KEYS, JOURNAL)
    assert sent(tmp_path, *ids(tmp_path)) == points(run)
    assert len(calls(tmp_path, "image")) == 6


def test_a_rehearsal_reaches_no_tracker(tmp_path):
    train(tmp_path / "run", TASK, JOURNAL, rehearsal=Rehearsal(str(tmp_path), 2))
    assert calls(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("mlfow", "Choose mlflow, wandb or"),
        ("tensorboard", "log.tensorboard"),
        ("absent:Sink", "there is no module absent"),
        ("sinks:Jornal", "Did you mean Journal?"),
        ("sinks:Path", "subclass of raywake.Sink"),
        ("sinks:NeedsArguments", "must take no arguments"),
        ("mlflow", "Set MLFLOW_TRACKING_URI"),
        ("wandb", "pip install wandb"),
    ],
)
def test_a_wrong_sink_is_refused_before_anything_is_written(tmp_path, monkeypatch, cli, name, fix):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(finding, "find_spec", {"mlflow": json.__spec__}.get)
    (tmp_path / "job.yaml").write_text(json.dumps(config_for(tmp_path / "run", TASK)))
    status, _, said = cli("train", tmp_path / "job.yaml", "workers.count=0", f"log.sinks={name}")
    assert (status, "log.sinks" in said, fix in said, "Traceback" in said) == (2, True, True, False), said
    assert not (tmp_path / "run").exists()


def test_the_manuals_sink(tmp_path):
    (tmp_path / "my_sinks.py").write_text(blocks("docs/trackers.md", "python")[0])
    run = train(tmp_path / "run", TASK, *KEYS, "log.sinks=my_sinks:Table", directory=tmp_path)
    (table,) = tmp_path.glob("run-*.csv")
    assert len(table.read_text().splitlines()) == len(points(run))


def test_a_sinks_process_imports_neither_torch_nor_ray():
    modules = (
        f"raywake_service.trackers.{name}" for name in ("process", "sender", "mlflow_sink", "wandb_sink")
    )
    code = (
        f"import sys, {', '.join(modules)}; print(sys.modules.keys() & {{'torch', 'ray', 'mlflow', 'wandb'}})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
