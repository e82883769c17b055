"""`raywake tune` on Ray."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml

from harness import SUPPORT, assert_same_weights, config_for, timeless_history
from raywake.storage.path import StoragePath
from raywake_service import Run
from raywake_service.runs.sweep_record import SweepRecord

pytestmark = pytest.mark.ray


@pytest.fixture
def job(tmp_path, monkeypatch):
    config = config_for(tmp_path / "runs/job", "sweep_tasks:Tuned")
    config["task"]["file"] = str(tmp_path)
    config["train"]["max_steps"], config["log"]["tensorboard"] = 9, False
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.chdir(SUPPORT)
    return tmp_path / "job.yaml"


def statuses(folder):
    return [trial.status for trial in SweepRecord.read(StoragePath.at(folder)).trials]


def starts(folder):
    return [line.split() for line in (folder / "starts").read_text().splitlines()]


def test_a_killed_sweep_goes_on_past_a_failure_and_a_dead_process_and_repeats_no_trial(job, tmp_path):
    arguments = "tune", job, "task.act=choice(well,raise,wait,die)", "--no-asha", "--concurrent=1"
    command, folder = [sys.executable, "-m", "raywake_service", *arguments], tmp_path / "runs/job-sweep"
    (tmp_path / "hold").touch()
    with subprocess.Popen(command) as driver:
        while not (tmp_path / "waiting").exists():
            assert driver.poll() is None
            time.sleep(0.1)
        driver.kill()
    assert statuses(folder) == ["finished", "failed", "running"]
    assert len({process for _, process in starts(tmp_path)}) == 1
    while Run(folder / "trial-002").status == "running":  # its process ends with the sweep's Ray
        time.sleep(0.1)
    (tmp_path / "hold").unlink()

    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert statuses(folder) == ["finished", "failed", "finished", "finished"]
    assert "ArithmeticError: scripted" in done.stderr
    assert "trial-000" not in done.stderr
    assert [act for act, _ in starts(tmp_path)].count("well") == 1
    for name in ("trial-002", "trial-003"):
        assert_same_weights(Run(folder / name), Run(folder / "trial-000"))
        assert timeless_history(Run(folder / name)) == timeless_history(Run(folder / "trial-000"))


@pytest.mark.usefixtures("cluster")
class TestOnOneRay:
    def test_weak_trials_are_pruned_and_the_printed_command_trains_the_best(self, job, cli, tmp_path):
        folder = tmp_path / "sweep"
        arguments = "optim.lr=choice(0.01,1e-5,0.05)", "eval.every=1", f"run.dir={folder}", "--concurrent=1"
        status, out, err = cli("tune", job, *arguments, "checkpoint.monitor=val/base/loss")
        assert (status, statuses(folder)) == (0, ["finished", "pruned", "finished"]), err
        best, pruned = Run(folder / "trial-002"), Run(folder / "trial-001")
        assert (pruned.status, pruned.step) == ("stopped", 2)
        score = best.checkpoint("best").metrics["val/base/loss"]
        assert out.splitlines()[1].split() == ["trial-002", "finished", "9", f"{score:.4f}", "0.05"]
        assert cli("tune", job, *arguments, "checkpoint.monitor=val/base/loss") == (0, out, "")
        assert cli(*shlex.split(out.splitlines()[-1])[1:])[0] == 0
        assert_same_weights(Run(folder / "again/trial-002"), best)
        assert err.count("ema is too slow") == 1  # which each trial says

        record = SweepRecord.read(StoragePath.at(folder))
        record.code = dict.fromkeys(record.code, "other")
        record.write(StoragePath.at(folder))
        shutil.rmtree(folder / "trial-002")
        err = cli("tune", job, *arguments, "checkpoint.monitor=val/base/loss")[2]
        assert ("code has changed" in err, "the best trial, has been deleted" in err) == (True, True), err

    def test_a_signal_saves_a_trial_of_two_workers(self, job, cli, tmp_path, monkeypatch):
        from raywake_service.sweep.progress import SweepProgress

        validated, folder = SweepProgress.validated, tmp_path / "runs/job-sweep"

        def signal_at_the_first(self, trial, validation):
            monkeypatch.setattr(SweepProgress, "validated", validated)
            os.kill(os.getpid(), signal.SIGTERM)
            return validated(self, trial, validation)

        monkeypatch.setattr(SweepProgress, "validated", signal_at_the_first)
        arguments = "tune", job, "optim.lr=choice(0.01)", "workers.count=2", "train.max_steps=100000"
        status, _, err = cli(*arguments, "eval.every=50", "checkpoint.every=null", "log.every=50")
        run = Run(folder / "trial-000")
        assert (status, statuses(folder), run.status) == (143, ["stopped"], "stopped"), err
        assert run.checkpoint("last").step >= 50
        assert "2 CPU workers" in next((folder / "trial-000/logs").iterdir()).read_text()
