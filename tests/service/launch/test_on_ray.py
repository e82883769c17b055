"""Whole jobs through Ray Train, on the shared cluster."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import ray

import harness
from harness import SUPPORT, assert_same_weights, column, config_for
from raywake import InputError, RaywakeError
from raywake_service import Run, train
from reference import assert_exact

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def test_digits(cli, tmp_path):
    pytest.importorskip("sklearn")
    status, out, err = cli("train", "digits", f"run.dir={tmp_path}")
    assert status == 0, err
    run = Run(tmp_path)
    assert min(run.checkpoint("last").metrics[f"val/{name}/accuracy"] for name in ("base", "ema")) >= 0.97
    assert "val accuracy" in out
    assert json.loads(cli("eval", tmp_path, "--json")[1]) == pytest.approx(run.checkpoint().metrics)


def test_top_k_with_the_latest_across_a_resume_from_relative_paths(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "size.txt").write_text("21")
    (tmp_path / "own_module.py").write_text(
        "import tasks\nclass Own(tasks.FromFile, tasks.Worsening): pass\n"
    )
    config = config_for("runs/a b", "own_module:Own")
    settings = ["task.file=size.txt", "eval.every=2", "checkpoint={every: 1, keep: 2, monitor: distance}"]

    first = train(config, [*settings, "train.max_steps=7"])
    assert (first.path, first.status) == (str(tmp_path / "runs/a b"), "finished")
    assert [item.step for item in first.checkpoints] == [2, 4, 7]
    assert first.metrics[-1]["step"] == first.best_step == 4

    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/**/*")}
    train(config, [*settings, "train.max_steps=7"])
    assert "already finished" in capfd.readouterr().err
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/**/*")}

    (tmp_path / "runs/a b/checkpoint_manager_snapshot.json").write_text("")  # as a kill can leave it
    second = train(config, [*settings, "train.max_steps=10"])
    assert sorted(path.name[-2:] for path in tmp_path.glob("runs/*/checkpoints/*")) == ["02", "04", "10"]
    assert list(column(second, "train/loss")) == list(range(1, 11))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_ray_data_counts_each_row_once_and_keeps_one_order(tmp_path, workers):
    settings = [
        "task.train=17",
        "task.test=1",
        "eval.batch_size=3",
        "data.shuffle_rows=16",
        "train.max_steps=7",
    ]
    # Resumes a run of one worker, in mid-epoch. The reference is one worker throughout.
    harness.train(tmp_path / "run", "FromRay", *settings, stop_at=1)
    run = train(config_for(tmp_path / "run", "FromRay"), [*settings, f"workers.count={workers}"])
    assert_exact(run, run.metrics[-2], "val", 11)
    assert_exact(run, run.metrics[-1], "test", 1)
    assert_same_weights(run, harness.train(tmp_path / "alone", "FromRay", *settings), rtol=1e-4, atol=1e-5)
    means = list(column(run, "train/mean_id").values())
    for epoch in (means[:3], means[3:6]):
        assert 8 * epoch[0] + 8 * epoch[1] + epoch[2] == pytest.approx(sum(range(17)))
    assert means[:3] != means[3:6]


def test_an_exception_in_a_task_is_shown_once_and_not_retried(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    (tmp_path / "job.yaml").write_text(json.dumps(config_for(tmp_path / "run", "Raises")))
    status, out, err = cli("train", tmp_path / "job.yaml", "task.at=4", f"task.file={tmp_path / 'tries'}")
    assert (status, out) == (1, "")
    assert (tmp_path / "tries").read_text() == "try\n"
    # This cluster outlives the command and its log, so Ray may still be passing on what its actors printed.
    lines = [line for line in err.splitlines() if " pid=" not in line]
    frames = [line for line in lines if line.startswith("  File")]
    assert [("tasks.py" in line, line.split()[-1]) for line in frames] == [(True, "loss"), (True, "look_up")]
    assert sum("shapes cannot be multiplied" in line for line in lines) == 1
    run = Run(tmp_path / "run")
    assert (run.status, [item.step for item in run.checkpoints]) == ("failed", [3, 4])


def test_a_killed_worker_is_restarted_and_loses_nothing(tmp_path, capfd):
    settings = ["task.at=7", f"task.file={tmp_path / 'died'}", "train.max_steps=10", "checkpoint.keep=2"]
    run = train(config_for(tmp_path / "run", "DiesOnce"), settings)
    assert "A worker was lost" in capfd.readouterr().err
    straight = harness.train(tmp_path / "straight", "DiesOnce", *settings, workers=2)
    assert_same_weights(run, straight)
    assert column(run, "train/loss") == column(straight, "train/loss")
    ranked = sorted(straight.checkpoints, key=lambda item: item.metrics["val/ema/loss"])
    assert {item.step for item in run.checkpoints} == {10, *(item.step for item in ranked[:2])}


def test_an_error_in_a_ray_data_pipeline_names_the_users_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SUPPORT / "tasks.py", "piped.py")
    with open("piped.py", "a") as file:
        file.write(
            "\nclass Piped(FromRay):\n    def dataset(self, split):\n"
            "        return super().dataset('train').map(lambda row: row['missing'])\n"
        )
    with pytest.raises(RaywakeError, match=r"(?s)piped\.py.*<lambda>.*KeyError: 'missing'$"):
        train(config_for("run", "piped:Piped"))


@pytest.mark.parametrize(
    ("override", "message"), [("workers.count=999", "CPUs"), ("workers.gpu=true", "GPU each")]
)
def test_more_than_the_cluster_has_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(config_for(tmp_path, "Regression"), ["workers.count=99", "workers.wait_seconds=0", override])


def test_another_process_trains_at_the_clusters_address_with_its_own_pipeline(tmp_path):
    (tmp_path / "doubled.py").write_text(
        "import ray.data, raywake, torch\n"
        "def double(row): return {'x': 2.0 * row['id']}\n"
        "class Task(raywake.Task):\n"
        "    def build_model(self): return torch.nn.Linear(1, 1)\n"
        "    def dataset(self, split): return ray.data.range(8).map(double) if split == 'train' else None\n"
        "    def loss(self, model, batch): return 0 * model.bias.sum() + batch['x'].mean()\n"
    )
    (tmp_path / "job.yaml").write_text(json.dumps(config_for("run", "doubled:Task")))
    address = ray.get_runtime_context().gcs_address
    command = sys.executable, "-P", "-m", "raywake_service", "train", "job.yaml", "--address", address
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert column(Run(tmp_path / "run"), "train/loss") == dict.fromkeys(range(1, 7), 7)


def test_a_stuck_rank_is_named_and_replaced(tmp_path, capfd):
    (tmp_path / "hang").touch()
    settings = ["task.at=4", f"task.file={tmp_path / 'hang'}", "workers={count: 3, timeout_seconds: 10}"]
    run = train(config_for(tmp_path / "run", "wide_tasks:Hangs"), settings)
    said = [line for line in capfd.readouterr().err.splitlines() if "workers.timeout_seconds" in line]
    assert len(said) == 1
    assert re.search(
        r": rank 1 on \S+ is stuck at \S+wide_tasks.py, line \d+, in wait_for_nothing\. .*Restarting", said[0]
    )
    assert_same_weights(run, harness.train(tmp_path / "straight", "wide_tasks:Hangs", *settings, workers=3))


def test_a_range_of_workers_leaves_a_cpu_to_ray_data(tmp_path, capfd):
    train(config_for(tmp_path, "FromRay"), ["workers={count: [1, 99], threads: 2}"])
    assert f"Starting {int(ray.cluster_resources()['CPU'] - 1) // 2} workers" in capfd.readouterr().err


def test_losses_beyond_the_limit_end_the_run(tmp_path):
    settings = ["task.at=1", f"task.file={tmp_path / 'died'}", "workers.max_failures=0"]
    with pytest.raises(RaywakeError, match=r"^A worker was lost.*workers.max_failures \(0\)"):
        train(config_for(tmp_path / "run", "DiesOnce"), settings)
