"""The installed command with a Ray of its own, as a user runs it."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT

from harness import REPOSITORY, SUPPORT, column, config_for
from raywake_service import Run

pytestmark = pytest.mark.ray
RAYWAKE = sys.executable, "-m", "raywake_service"
LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


class Command:
    """In an empty home and its own process group, without the settings that keep a test's Ray quiet."""

    def __init__(self, folder, *arguments, wrapper=()):
        self.home, self.errors = folder / "home", folder / "stderr"
        self.home.mkdir(exist_ok=True)
        env = {
            key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_", "NCCL_"))
        }
        with self.errors.open("w") as errors:
            self.process = psutil.Popen(
                [*wrapper, *RAYWAKE, *arguments],
                cwd=folder,
                env=env | {"HOME": str(self.home)},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        self.family, self.listening = set(), set()

    def watch(self, until=lambda: False):
        for turn in itertools.count():
            if self.process.poll() is not None or until():
                break
            with suppress(psutil.Error):
                self.family.update(self.process.children(recursive=True))
            for process in (self.process, *self.family) if turn % 20 == 19 else ():  # this is slow
                with suppress(psutil.Error):
                    self.listening.update(item.laddr for item in process.net_connections() if not item.raddr)
            time.sleep(1)

    def finish(self):
        self.watch()
        return self.process.wait(), self.process.stdout.read(), self.errors.read_text()

    def left_behind(self):
        return [item for item in self.family if item.is_running() and item.status() != psutil.STATUS_ZOMBIE]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in (self.process, *self.left_behind()):
            with suppress(psutil.Error):
                process.kill()
        self.process.stdout.close()


def test_lm_tiny_reaches_its_loss_and_keeps_to_itself(tmp_path):
    posthoc = "ema.posthoc=true", "ema.averages.direct.sigma_rel=0.08"  # these do not change base or EMA
    with Command(tmp_path, "train", "lm-tiny", *posthoc) as command:
        status, out, err = command.finish()
        assert status == 0, err
        assert len(command.family) > 5
        assert not command.left_behind()
    assert command.listening
    assert {item.ip for item in command.listening} <= set(LOOPBACK)
    assert DEFAULT_DASHBOARD_AGENT_LISTEN_PORT not in {item.port for item in command.listening}
    assert not list(command.home.iterdir())

    run = Run(tmp_path / "runs/lm-tiny")
    base, ema = (run.checkpoint("last").metrics[f"val/{name}/loss"] for name in ("base", "ema"))
    assert ema + 0.02 <= base < 1.6
    assert re.search(rf"val loss +{base:.4f} +{ema:.4f}", out)
    assert 3 <= len(run.checkpoints) <= 4
    assert all(item.path in out for item in run.checkpoints)
    assert re.search(r"step \d+/\d+  loss \S+  lr \S+  \S+ samples/s  \S+ tokens/s  \S+ left", err)
    assert "pid=" not in out + err
    assert "pid=" in next((tmp_path / "runs/lm-tiny/logs").iterdir()).read_text()

    measured = subprocess.check_output(
        [sys.executable, REPOSITORY / "benchmarks/posthoc.py", run.path], text=True
    )
    assert float(re.fullmatch(r"sigma_rel 0.08: off by (\S+)% .*\n", measured)[1]) < 5


def test_ctrl_c_saves_and_the_same_command_resumes_without_calling_out(tmp_path, need):
    for name in ("diffusion.py", "diffusion.yaml"):
        shutil.copy(REPOSITORY / "examples" / name, tmp_path)
    arguments = "train", "diffusion.yaml", "log.every=1", "checkpoint.every=null"
    with Command(tmp_path, *arguments, "train.max_steps=1000000") as command:
        command.watch(until=lambda: "samples/s" in command.errors.read_text())
        second = subprocess.run([*RAYWAKE, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert (second.returncode, f"Process {command.process.pid} on" in second.stderr) == (2, True)
        os.killpg(command.process.pid, signal.SIGINT)  # as a terminal does
        status, _, err = command.finish()
        assert status == 130, err
        assert not command.left_behind()
    assert "Traceback" not in err
    run = Run(tmp_path / "runs/diffusion")
    assert (run.status, [item.step for item in run.checkpoints]) == (
        "stopped",
        [max(column(run, "train/loss"))],
    )

    need(shutil.which("strace"), "needs strace")
    trace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        "calls",
    )
    with Command(tmp_path, *arguments, f"train.max_steps={run.step + 5}", wrapper=trace) as command:
        status, _, err = command.finish()
    assert status == 0, err
    assert list(column(Run(run.path), "train/loss")) == list(range(1, run.step + 6))
    called = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
    )
    assert called
    assert called <= set(LOOPBACK)


def test_sigterm_to_the_whole_group_in_a_long_validation_saves_the_step_without_a_score(tmp_path):
    shutil.copy(SUPPORT / "tasks.py", tmp_path)
    (tmp_path / "job.yaml").write_text(json.dumps(config_for("run", "Endless")))
    with Command(tmp_path, "train", "job.yaml") as command:
        command.watch(until=(tmp_path / "validating").exists)
        command.watch(until=lambda: "samples/s" in command.errors.read_text())  # the driver knows of a step
        os.killpg(command.process.pid, signal.SIGTERM)  # as `timeout` does
        status, _, err = command.finish()
        assert status == 143, err
        assert not command.left_behind()
    run = Run(tmp_path / "run")
    assert (run.status, [(item.step, item.metrics) for item in run.checkpoints]) == ("stopped", [(3, {})])
    assert (list(column(run, "train/loss")), column(run, "val/base/loss")) == ([1, 2, 3], {})


def test_a_frozen_rank_is_named_and_sigterm_then_ends_the_run(tmp_path):
    for name in ("tasks.py", "fault_tasks.py"):
        shutil.copy(SUPPORT / name, tmp_path)
    (tmp_path / "job.yaml").write_text(json.dumps(config_for("run", "fault_tasks:Freezes")))
    with Command(tmp_path, "train", "job.yaml", "task.at=5", "workers.count=2") as command:
        command.watch(until=lambda: "has waited" in command.errors.read_text())
        command.process.terminate()
        status, _, err = command.finish()
        assert status == 143, err
        assert not command.left_behind()
    assert re.search(
        r"Warning: A collective has waited for 20 s: rank 1 on \S+ is stuck, and its process", err
    )
    assert Run(tmp_path / "run").status == "stopped"


def test_sigterm_during_start_up_leaves_nothing_behind(tmp_path):
    with Command(tmp_path, "train", "lm-tiny") as command:
        command.watch(until=lambda: len(command.family) > 4)
        command.process.terminate()
        status, _, err = command.finish()
        assert status == 143, err
        assert not command.left_behind()
    assert "Traceback" not in err
    assert json.loads((tmp_path / "runs/lm-tiny/run.json").read_text())["status"] == "stopped"


UNSTEADY = """
import itertools
from ray._private.node import Node
import tasks

start, tries = Node.start_raylet, itertools.count()

def start_then_fail(*arguments, **options):
    start(*arguments, **options)
    if next(tries) < FAILURES:
        raise Exception("The current node timed out during startup.")

Node.start_raylet = start_then_fail

class Talks(tasks.Regression):
    def setup(self):
        print("a word from the task")
"""


def train_on_unsteady_ray(folder, failures):
    shutil.copy(SUPPORT / "tasks.py", folder)
    (folder / "unsteady.py").write_text(UNSTEADY.replace("FAILURES", str(failures)))
    (folder / "job.yaml").write_text(json.dumps(config_for("run", "unsteady:Talks")))
    with Command(folder, "train", "job.yaml", "workers.count=1") as command:
        status, _, err = command.finish()
        assert not command.left_behind()
    assert "Traceback" not in err
    return status, err


def test_a_ray_that_does_not_start_gets_a_second_try_and_a_print_is_logged_once(tmp_path):
    status, err = train_on_unsteady_ray(tmp_path, failures=1)
    assert status == 0, err
    (log,) = tmp_path.glob("run/logs/*")
    assert len(re.findall(r"pid=\d+\) a word from the task", log.read_text())) == 1


def test_a_ray_that_never_starts_gets_one_message(tmp_path):
    status, err = train_on_unsteady_ray(tmp_path, failures=2)
    assert (status, "Error: Ray did not start on this machine in two tries" in err) == (1, True)
