"""`workers.count=0`: the loop in the calling process."""

import bdb
import importlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import raywake
import raywake_service
import tasks
from harness import SUPPORT, assert_same_weights, config_for, contents, steps, train
from raywake_service import Run
from raywake_service.config.compose import load_config
from raywake_service.jobs.submission import Submission

TASK = """
import torch, raywake

class Line(raywake.Task):
    def build_model(self):
        return torch.nn.Linear(2, 1)

    def dataset(self, split):
        return None if split == "test" else [torch.full((2,), float(index)) for index in range(8)]

    def loss(self, model, batch):
        {loss}
        return model(batch).square().mean()

    def predict(self, model, source, output):
        {predict}
        output.write_text("done")
"""
TRAIN = "train", "job.yaml"


def command(folder, *arguments, typed=""):
    result = subprocess.run(
        [sys.executable, "-m", "raywake_service", *arguments],
        cwd=folder,
        input=typed,
        text=True,
        capture_output=True,
    )
    return result.returncode, result.stdout, result.stderr


def write_job(folder, loss="pass", predict="pass"):
    (folder / "line.py").write_text(TASK.format(loss=loss, predict=predict))
    keys = {
        "task": {"name": "line:Line"},
        "train": {"batch_size": 8, "max_steps": 2},
        "workers": {"count": 0},
    }
    (folder / "job.yaml").write_text(json.dumps(keys))


def stored_tensors(run):
    return {name: data for name, data in contents(run).items() if name.endswith(".safetensors")}


def test_a_breakpoint_in_the_loss_gets_a_prompt_and_no_slow_import_is_made(tmp_path):
    report = (
        "import atexit, sys; atexit.register(lambda: print(sys.modules.keys() & {'ray', 'torch._dynamo'}))"
    )
    write_job(
        tmp_path, f"if self.context.step == 1 and model.training: print('mine'); {report}; breakpoint()"
    )
    status, out, _ = command(tmp_path, *TRAIN, typed="p batch.sum() + 1000\nc\n")
    assert status == 0
    assert "mine\n" in out
    assert "(Pdb) tensor(1056.)" in out
    assert out.endswith("\nset()\n")
    assert Run(tmp_path / "runs/job").status == "finished"


@pytest.mark.slow
def test_eval_and_predict_pass_on_prints_and_pdb_and_keep_their_results_clean(tmp_path):
    write_job(tmp_path)
    assert command(tmp_path, *TRAIN)[0] == 0
    write_job(tmp_path, loss="print('mine'); breakpoint()", predict="1 / 0")
    status, out, err = command(
        tmp_path, "eval", "runs/job", "--json", "--weights", "ema", typed="p 6 * 7\nc\n"
    )
    assert (status, list(json.loads(out))) == (0, ["val/ema/loss"])
    assert "mine\n" in err
    assert "(Pdb) 42" in err
    status, out, err = command(tmp_path, "predict", "runs/job", "job.yaml", "-o", "out.txt")
    assert (status, out) == (1, "")
    assert "Traceback (most recent call last)" in err
    assert err.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("kind", [KeyError, FileNotFoundError])
def test_the_tasks_own_error_reaches_the_caller_and_the_record(tmp_path, kind):
    class Fails(tasks.Regression):
        def loss(self, model, batch):
            raise kind("the culprit")

    with pytest.raises(kind, match="the culprit") as caught:
        raywake_service.train(config_for(tmp_path, "Regression"), ["workers.count=0"], task=Fails)
    assert caught.traceback[-1].name == "loss"
    record = Run(tmp_path).to_dict()
    assert record["status"] == "failed"
    assert "in loss" in record["error"]


def test_the_callers_process_is_left_as_it_was(tmp_path):
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate()
        handlers = signal.getsignal(signal.SIGINT), sys.excepthook
        settings = (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            dist.is_initialized(),
        )
        return generators, handlers, settings, os.getcwd(), dict(os.environ)

    train(tmp_path / "first", "Noisy")  # imports set variables of their own
    before = state()
    with torch.no_grad():
        run = raywake_service.train(
            config_for(tmp_path / "run", "Noisy"), ["workers.count=0", "workers.threads=2"]
        )
    assert run.step == 6
    assert state() == before


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_saves_and_resumes_exactly(tmp_path, number):
    keys = config_for(tmp_path / "run", "Slow") | {"workers": {"count": 0, "threads": 1}}
    keys |= {"data": {"loader_workers": 2}, "checkpoint": {"every": None}}
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    arguments = [
        sys.executable,
        "-m",
        "raywake_service",
        "train",
        tmp_path / "job.yaml",
        "train.max_steps=40",
    ]
    with subprocess.Popen(
        arguments, cwd=SUPPORT, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        next(line for line in process.stderr if line.startswith("step 1/"))
        time.sleep(0.1)
        os.killpg(process.pid, number)
        said = process.stderr.read()
    assert process.returncode == 128 + number, said
    assert "Stopping, with a checkpoint" in said
    assert 1 <= steps(Run(tmp_path / "run"))[-1] < 40
    resumed = train(tmp_path / "run", "Slow", "train.max_steps=40")
    assert_same_weights(resumed, train(tmp_path / "straight", "Slow", "train.max_steps=40"))


@pytest.mark.ray
@pytest.mark.parametrize(
    ("task", "more"), [("Noisy", []), ("FromRay", []), ("FromRay", ["data.ray_data=shards"])]
)
def test_checkpoints_are_those_of_one_ray_worker_bit_for_bit(cluster, tmp_path, task, more):
    for name, count in (("here", 0), ("ray", 1)):
        keys = [
            f"workers.count={count}",
            "workers.threads=1",
            "checkpoint.keep=2",
            "checkpoint.every=1",
            *more,
        ]
        raywake_service.train(config_for(tmp_path / name, task), keys)
    assert len(stored_tensors(tmp_path / "here")) >= 6
    assert stored_tensors(tmp_path / "here") == stored_tensors(tmp_path / "ray")


@pytest.mark.ray
def test_ray_registers_and_prunes_the_checkpoints_that_were_saved_without_it(cluster, tmp_path):
    keys = ["checkpoint.keep=2", "checkpoint.every=1", "checkpoint.monitor=null", "workers.threads=1"]
    train(tmp_path / "run", "Noisy", *keys, stop_at=3)
    run = raywake_service.train(config_for(tmp_path / "run", "Noisy"), [*keys, "workers.count=1"])
    assert steps(run) == [5, 6]
    assert_same_weights(run, train(tmp_path / "straight", "Noisy", *keys))


@pytest.mark.ray
def test_a_task_that_uses_ray_data_gets_a_private_ray_that_ends_with_the_run(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, sys, psutil, raywake_service, tasks

class Watched(tasks.FromRay):
    def loss(self, model, batch):
        import ray
        assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1" and len(ray.nodes()) == 1
        assert ray.get_runtime_context().gcs_address and "RAY_AUTH_TOKEN" in os.environ
        assert not os.environ["PYTHONBREAKPOINT"]
        return super().loss(model, batch)

assert "ray" not in sys.modules
run = raywake_service.train({config_for(tmp_path / "run", "FromRay")}, ["workers.count=0"], task=Watched)
print(run.status, sys.modules["ray"].is_initialized(), psutil.Process().children())
""")
    variables = os.environ | {"PYTHONPATH": str(SUPPORT)}
    out = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=variables, text=True)
    assert out.splitlines()[-1] == "finished False []"


def test_it_is_refused_for_a_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(raywake.InputError, match="count=0 trains in the calling process"):
        raywake_service.train("lm-tiny", ["workers.count=0"], address="auto")
    with pytest.raises(raywake.InputError, match="For a cluster, set 1 or more"):
        Submission.of(load_config("lm-tiny", ["workers.count=0", f"run.dir={tmp_path}/run"]), [], {}, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_killed_run_leaves_no_loader_worker_and_no_lock(tmp_path):
    write_job(tmp_path, "print('training', flush=True); __import__('time').sleep(600)")
    large = "\n    def collate(self, samples):\n        return torch.stack(samples), b'x' * 2**20\n"
    (tmp_path / "line.py").write_text((tmp_path / "line.py").read_text() + large)
    arguments = [sys.executable, "-m", "raywake_service", *TRAIN, "data.loader_workers=1"]
    with psutil.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "training\n"
        loaders = process.children()
        process.kill()
    assert loaders
    assert Run(tmp_path / "runs/job").status == "failed"
    _, left = psutil.wait_procs(loaders, timeout=20)
    assert [item for item in left if item.status() != psutil.STATUS_ZOMBIE] == []


def test_a_breakpoint_goes_to_pdb_after_the_callers_own_ray_init(tmp_path, monkeypatch):
    class Breaks(tasks.Regression):
        def loss(self, model, batch):
            sys.__breakpointhook__()
            return super().loss(model, batch)

    importlib.import_module("ray")
    monkeypatch.setenv("PYTHONBREAKPOINT", "ray.util.rpdb._driver_set_trace")
    monkeypatch.setattr("pdb.set_trace", lambda: prompts.append("pdb"))
    prompts, keys = [], ["workers.count=0", "eval.every=null", "checkpoint.monitor=null"]
    raywake_service.train(config_for(tmp_path, "Regression"), keys, task=Breaks)
    assert prompts == ["pdb"] * 6


def test_leaving_the_debugger_stops_the_run(tmp_path):
    class Quits(tasks.Regression):
        def loss(self, model, batch):
            raise bdb.BdbQuit

    with pytest.raises(KeyboardInterrupt):
        raywake_service.train(config_for(tmp_path, "Regression"), ["workers.count=0"], task=Quits)
    assert Run(tmp_path).status == "stopped"
