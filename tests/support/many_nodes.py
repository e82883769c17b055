"""A real cluster on loopback: a head with its dashboard, and nodes that are Ray processes of their own.

A child process holds it, since this one may be connected to another Ray. It runs in a Python that has
Raywake's dependencies, and neither Raywake nor the S3 credentials.
"""

import json
import os
import secrets
import subprocess
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import node_keeper
from ports import reserved_port


def bare_python(folder):
    """A path in a .pth file does not bring that directory's own .pth files, such as an editable install's."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(packages, "parent.pth").write_text(sysconfig.get_path("purelib"))
    Path(packages, "quicker_imports.pth").write_text("import gc; gc.set_threshold(20_000)")
    return folder / "bin/python"


class ManyNodes:
    def __init__(self, folder):
        self.token, self.port, self._temporary = (
            secrets.token_hex(16),
            reserved_port(),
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
                [bare_python(folder / "venv"), "-P", node_keeper.__file__],
                cwd=folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        # By default the agent that runs jobs has a fixed port, which a second cluster would find taken.
        ports = {"dashboard_port": self.port, "dashboard_agent_listen_port": reserved_port()}
        self.add(num_cpus=0, include_dashboard=True, **ports)

    def add(self, own_folder=None, **options):
        """Returns the node's id. Where the others have `own_folder`, it has an empty one of its own."""
        return self._order("add", own_folder and str(own_folder), {"num_cpus": 1, **options})

    def kill(self, node):
        self._order("kill", node)

    def await_deaths(self):
        """Ray lists a killed node as alive for some seconds more."""
        self._order("await_deaths")

    def give_notice(self, node):
        self._order("give_notice", node)

    def _order(self, *order):
        print(json.dumps(order), file=self._keeper.stdin, flush=True)
        return next(json.loads(line[1:]) for line in self._keeper.stdout if line.startswith("="))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        node_keeper.kill_family(self._keeper)
        self._keeper.communicate()
        with suppress(OSError):
            self._temporary.cleanup()
