"""Kills of a worker, of the driver and of everything: in a save, a prune and a registration."""

import subprocess
import sys

import pytest

from harness import REPOSITORY


@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_short_chaos_run():
    options = "--kills=4", "--steps=150", "--workers=2", "--nice=0"  # or other tests would starve it
    command = sys.executable, REPOSITORY / "benchmarks/chaos.py", *options
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "4 kills" in done.stdout
