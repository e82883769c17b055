"""No step is lost with the terminal, or with the reader of a run's output."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from harness import SUPPORT, column, config_for, steps
from raywake_service import Run

pytestmark = pytest.mark.slow
COUNTS = [0, pytest.param(2, marks=pytest.mark.ray)]
# Takes the terminal that is its standard input, as a login shell does, and becomes the command.
IN_TERMINAL = """import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])"""


def command(folder, count, length):
    keys = config_for(folder / "run", "fault_tasks:Talkative") | {"checkpoint": {"every": None}}
    (folder / "job.yaml").write_text(json.dumps(keys))
    settings = f"workers.count={count}", f"train.max_steps={length}", f"task.file={folder}/begun"
    return [sys.executable, "-m", "raywake_service", "train", str(folder / "job.yaml"), *settings]


def with_default_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def assert_stopped_with_all_steps(folder):
    run = Run(folder / "run")
    assert (run.status, steps(run)[-1]) == ("stopped", int((folder / "begun").read_text()) + 1)


def test_a_run_whose_reader_has_gone_finishes(tmp_path):
    options = {"cwd": SUPPORT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(tmp_path, 0, 30), **options) as process:
        next(line for line in process.stdout if line.startswith(b"step 1/"))
        process.stdout.close()
    run = Run(tmp_path / "run")
    assert (process.returncode, run.status, list(column(run, "train/loss"))) == (
        0,
        "finished",
        [*range(1, 31)],
    )


@pytest.mark.parametrize("count", COUNTS)
def test_ctrl_c_saves_although_it_has_ended_tee(tmp_path, count):
    options = {"cwd": SUPPORT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command(tmp_path, count, 3000), preexec_fn=with_default_signals, **options
    ) as process:
        next(line for line in process.stdout if line.startswith(b"step 1/"))
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert_stopped_with_all_steps(tmp_path)


@pytest.mark.parametrize("count", COUNTS)
def test_a_terminal_that_closes_stops_the_run_with_a_checkpoint(tmp_path, count):
    window, terminal = pty.openpty()
    arguments = [sys.executable, "-c", IN_TERMINAL, *command(tmp_path, count, 3000)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    options = {"cwd": SUPPORT, "start_new_session": True, "preexec_fn": with_default_signals}
    with subprocess.Popen(arguments, **streams, **options) as process:
        os.close(terminal)
        shown = b""
        while b"samples/s" not in shown:
            shown += os.read(window, 4096)
        os.close(window)
        time.sleep(0.01)
        process.send_signal(signal.SIGHUP)  # as the shell does too
    assert process.returncode == 128 + signal.SIGHUP
    assert_stopped_with_all_steps(tmp_path)
