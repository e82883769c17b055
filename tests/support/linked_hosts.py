"""Two hosts on this machine, joined by one cable and with no way out. Each is a set of Linux namespaces.

As on stock Ubuntu, a host's own name resolves to 127.0.1.1.
"""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

import psutil

NAMESPACES = "--net", "--uts", "--mount", "--pid"


def can_make_hosts():
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return False
    command = "unshare", *NAMESPACES, "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"
    return subprocess.run(command, capture_output=True).returncode == 0


class Host:
    """Its first process waits on a pipe. When that closes, the kernel ends all the others."""

    def __init__(self, name, interface, address, folder, env):
        self.interface, self.address, self._folder, self.environment = interface, address, folder, env
        (hosts := folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        script = (
            'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs none "$RAY_TMPDIR" '
            "&& ip link set lo up && echo ready && read line"
        )
        self._holder = psutil.Popen(
            ["unshare", *NAMESPACES, "--fork", "--mount-proc", "sh", "-c", script, "-", name, hosts],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        (first,) = self._holder.children()
        self.pid = first.pid

    def command(self, *command):
        """The same command, on this host."""
        return ["nsenter", f"--target={self.pid}", *NAMESPACES, f"--wd={self._folder}", *command]

    def run(self, *command, check=True):
        """The exit status and the output. That goes to a file, since a daemon would keep a pipe open."""
        with (log := self._folder / f"{secrets.token_hex(4)}.log").open("w") as file:
            status = subprocess.call(self.command(*command), env=self.environment, stdout=file, stderr=file)
        assert status == 0 or not check, log.read_text()
        return status, log.read_text()

    def close(self):
        self._holder.communicate()


@contextmanager
def linked_hosts(folder):
    """Yields the two. They share this machine's files, but for Ray's temporary directory."""
    hidden = "RAY_", "GLOO_", "NCCL_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for cloud metadata
    env |= {"HOME": str(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_metrics_collection": "0"}
    env["RAY_worker_niceness"] = "0"  # or on a busy machine the workers hardly run
    with ExitStack() as cleanup:
        env["RAY_TMPDIR"] = cleanup.enter_context(TemporaryDirectory(dir="/tmp"))
        hosts = []
        for name, interface, address in ("first", "ens5", "192.0.2.1"), ("second", "enp3s0", "192.0.2.2"):
            hosts.append(Host(name, interface, address, folder, env))
            cleanup.callback(hosts[-1].close)
        ends = [("name", host.interface, "netns", str(host.pid)) for host in hosts]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", host.interface)
            host.run("ip", "link", "set", host.interface, "up")
        yield hosts
