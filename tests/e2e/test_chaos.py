"""Short runs of the benchmarks that kill things. Each compares its runs with an uninterrupted one."""

import subprocess
import sys

import pytest

from harness import REPOSITORY
from linked_hosts import can_make_hosts

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]


def benchmark(name, *options):
    done = subprocess.run(
        [sys.executable, REPOSITORY / "benchmarks" / name, *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_kills_of_a_worker_the_driver_and_everything_in_a_save_a_prune_and_a_registration():
    options = "--kills=4", "--steps=150", "--workers=2", "--nice=0"  # or other tests would starve it
    assert "4 kills" in benchmark("crashes.py", *options)


def test_random_kills_and_a_silent_partition_cost_no_finished_step(need):
    need(can_make_hosts(), "needs iproute2, and the right to make namespaces and a veth pair")
    options = "--parts", "kills", "partition", "--kills=4", "--stock-kills=0", "--task=Stateful"
    output = benchmark("chaos.py", *options)
    assert "4 kills, 0 finished steps redone" in output
    assert "partition: 0 finished steps redone" in output
