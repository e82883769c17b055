"""Jobs across two Ray nodes that have a network between them, and whose names resolve to loopback."""

import json
import re
import sys

import pytest

import harness
from harness import SUPPORT, assert_same_weights, config_for
from linked_hosts import can_make_hosts, linked_hosts
from raywake_service import Run

pytestmark = pytest.mark.ray
PORT = 6379


@pytest.fixture(scope="module")
def head(need, tmp_path_factory):
    """Each node has room for one worker."""
    need(can_make_hosts(), "needs iproute2, and the right to make namespaces and a veth pair")
    with linked_hosts(tmp_path_factory.mktemp("hosts")) as (first, second):
        as_head = "--head", f"--port={PORT}", "--include-dashboard=false"
        for host, role in {first: as_head, second: [f"--address={first.address}:{PORT}"]}.items():
            own_address = "import socket; print(socket.gethostbyname(socket.gethostname()))"
            assert host.run(sys.executable, "-c", own_address)[1] == "127.0.1.1\n"
            options = f"--node-ip-address={host.address}", "--num-cpus=1", f"--object-store-memory={2**27}"
            start = sys.executable, "-m", "ray.scripts.scripts", "start"
            host.run("env", f"PYTHONPATH={SUPPORT}", *start, *role, *options)
        yield first


def train(head, folder, *overrides):
    (job := folder / "job.yaml").write_text(json.dumps(config_for(folder / "run", "Regression")))
    command = sys.executable, "-m", "raywake_service", "train", job, "--address", f"{head.address}:{PORT}"
    return head.run("env", f"PYTHONPATH={SUPPORT}", *command, *overrides, check=False)


def test_gloo_finds_each_nodes_own_interface(head, tmp_path):
    status, output = train(head, tmp_path, "workers.strategy=zero")  # which makes a second group
    assert status == 0, output
    alone = harness.train(tmp_path / "alone", "Regression", "workers.strategy=zero", workers=2)
    assert_same_weights(Run(tmp_path / "run"), alone)


def test_an_interface_that_one_node_lacks_is_named_and_not_retried(head, tmp_path):
    status, output = train(head, tmp_path, f"workers.nccl.GLOO_SOCKET_IFNAME={head.interface}")
    assert (status, output.count("Starting 2 workers"), "memory" in output) == (1, 1, False), output
    assert re.search(
        r"Error: The workers cannot connect to each other\. The error of worker \d on second: .*"
        r"Unable to find address for: ens5\.\nGLOO_SOCKET_IFNAME .* that every node has",
        output,
    )
