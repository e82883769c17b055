"""A head as `ray start --block` runs it in a pod, with Ray's real autoscaler and its fake node provider.

Ray's own `AutoscalingCluster` is not used, since it ends every Ray on the machine.
"""

import json
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ports import reserved_port
from raywake import InputError
from raywake_service import Client

PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider"


def autoscaler_config(port, head_id, node_type):
    provider = {
        "type": "external",  # under its own name it needs a file of defaults, which Ray's wheel lacks
        "module": f"{PROVIDER}.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "head_node_id": head_id,
        **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
    }
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    commands = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    return {
        **{"cluster_name": "test", "max_workers": node_type["max_workers"], "idle_timeout_minutes": 5},
        **{"provider": provider, "auth": {}, "file_mounts": {}, "cluster_synced_files": [], "docker": {}},
        "available_node_types": {"ray.head.default": head, "workers": node_type},
        "head_node_type": "ray.head.default",
        **{f"{name}_commands": [] for name in commands},
    }


class Autoscaled:
    """Its nodes have this Python's Raywake, and the tests' tasks.

    Attributes:
        head: the `ray start` process.
    """

    def __init__(self, folder, node_type, variables):
        from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as head_id

        self._temporary, self._log = TemporaryDirectory(dir="/tmp"), folder / "log"
        port, dashboard, self._token = reserved_port(), reserved_port(), secrets.token_hex(16)
        self._url = f"http://127.0.0.1:{dashboard}"
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for cloud metadata
        (folder / "autoscaler.json").write_text(json.dumps(autoscaler_config(port, head_id, node_type)))
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": str(folder), "RAY_TMPDIR": self._temporary.name, **variables}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token}
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        env |= {"RAY_enable_metrics_collection": "0", "REPORTER_UPDATE_INTERVAL_MS": "3600000"}
        env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        env |= {"RAY_CLOUD_INSTANCE_ID": head_id, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id}
        options = {
            **{"port": port, "dashboard-port": dashboard, "dashboard-agent-listen-port": 0},
            **{"ray-client-server-port": reserved_port(), "min-worker-port": 0, "max-worker-port": 0},
            **{"num-cpus": 0, "object-store-memory": 2**27, "autoscaling-config": folder / "autoscaler.json"},
        }
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += [f"--{name}={value}" for name, value in options.items()]
        with self._log.open("w") as log:
            self.head = psutil.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        self._started = {self.head}

    def client(self):
        """Waits for the dashboard."""
        while "Ray runtime started" not in self._log.read_text() or not self._answers():
            assert self.head.poll() is None, self._log.read_text()
            time.sleep(0.2)
        return Client(self._url, token=self._token)

    def _answers(self):
        with suppress(InputError):
            return Client(self._url, token=self._token)
        return None

    def terminate_head(self):
        """As Kubernetes does when it deletes the pod. Its children may outlive it, so they are noted."""
        self._note_family()
        self.head.terminate()

    def _note_family(self):
        for process in list(self._started):
            with suppress(psutil.Error):
                self._started.update(process.children(recursive=True))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._note_family()
        for process in self._started:
            with suppress(psutil.Error):
                process.kill()
        self.head.wait()
        with suppress(OSError):
            self._temporary.cleanup()
