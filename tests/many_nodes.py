"""A real cluster on loopback: a head with its dashboard, and nodes that are Ray processes of their own.

A child process holds it, since this one may be connected to another Ray. It runs in a Python that has
Raywake's dependencies, and neither Raywake nor the S3 credentials.
"""

import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import sysconfig
import time
import uuid
import venv
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def bare_python(folder):
    """A path in a .pth file does not bring that directory's own .pth files, such as an editable install's."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(packages, "parent.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def kill_family(parent):
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()


class ManyNodes:
    def __init__(self, folder):
        self.token, self.port, self._temporary = (
            secrets.token_hex(16),
            free_port(),
            TemporaryDirectory(dir="/tmp"),
        )
        self.url, self.logs = (
            f"http://127.0.0.1:{self.port}",
            Path(self._temporary.name, "ray/session_latest/logs"),
        )
        hidden = "RAY_", "PYTHONPATH", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
        env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for cloud metadata
        env |= {"HOME": str(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        # Nothing reads Ray's metrics here, and each node would spend time on them.
        env |= {"RAY_enable_metrics_collection": "0", "REPORTER_UPDATE_INTERVAL_MS": "3600000"}
        env["RAY_TMPDIR"] = self._temporary.name
        with (folder / "log").open("w") as log:
            self._keeper = psutil.Popen(
                [bare_python(folder / "venv"), "-P", __file__],
                cwd=folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        # By default the agent that runs jobs has a fixed port, which a second cluster would find taken.
        ports = {"dashboard_port": self.port, "dashboard_agent_listen_port": free_port()}
        self.add(num_cpus=0, include_dashboard=True, **ports)

    def add(self, own_folder=None, **options):
        """Returns the node's id. Where the others have `own_folder`, it has an empty one of its own."""
        return self._order("add", own_folder and str(own_folder), {"num_cpus": 1, **options})

    def kill(self, node):
        self._order("kill", node)

    def give_notice(self, node):
        self._order("give_notice", node)

    def _order(self, *order):
        print(json.dumps(order), file=self._keeper.stdin, flush=True)
        return next(json.loads(line[1:]) for line in self._keeper.stdout if line.startswith("="))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        kill_family(self._keeper)
        self._keeper.communicate()
        with suppress(OSError):
            self._temporary.cleanup()


class Keeper:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self.cluster, self.nodes = Cluster(enable_token_auth=True), {}

    def add(self, own_folder, options):
        from ray._private import services

        start = services.ConsolePopen
        if own_folder:
            mount = f'mount -t tmpfs none {shlex.quote(own_folder)} && exec "$@"'
            wrapper = ["unshare", "--mount", "sh", "-c", mount, "-"]
            services.ConsolePopen = lambda command, **more: start([*wrapper, *command], **more)
        try:
            files = (
                f"files-{uuid.uuid4().hex[:8]}"  # as on a machine of its own, or pip installs would collide
            )
            node = self.cluster.add_node(object_store_memory=2**27, runtime_env_dir_name=files, **options)
        finally:
            services.ConsolePopen = start
        self.nodes[node.node_id] = node
        return node.node_id

    def kill(self, node):
        """All its processes at once, as when a machine goes."""
        if node not in self.nodes:
            return
        raylet = self.nodes[node].all_processes["raylet"][0].process
        with suppress(psutil.Error):  # a drained node ends by itself
            kill_family(psutil.Process(raylet.pid))
        self.cluster.worker_nodes.remove(self.nodes.pop(node))

    def give_notice(self, node):
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = round((time.time() + 120) * 1000)
        gcs = GcsClient(address=self.cluster.address)
        assert gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "a test", deadline)[0]


if __name__ == "__main__":
    keeper = Keeper()
    for name, *arguments in map(json.loads, sys.stdin):
        print("=" + json.dumps(getattr(keeper, name)(*arguments)), flush=True)
