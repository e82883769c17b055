"""The Ray that a command uses: one that this process is connected to, one at an address, or a private one."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, Self
from urllib.parse import urlsplit

import psutil

from raywake.errors import InputError, RaywakeError
from raywake_service.cluster import forkserver
from raywake_service.processes import descendants, end_processes, environment, local_gpus, usable_cores

# Read at import. Without a dashboard, Ray would log this line once a second.
with environment({"RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to query Ray Train Controller"}):
    import ray
    from ray._private import ray_constants, services, utils
    from ray._private.node import Node

_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONGEST_TEMP_DIR = 20  # Ray adds some 80 characters to it for its sockets, whose paths have 103 at most
# A SIGTERM to our process group, as from `timeout`, must leave Ray the time to save. Only on Linux do its
# daemons die with their parent from any group.
_DAEMON = partial(services.ConsolePopen, process_group=0 if sys.platform == "linux" else None)

_FOR_TRAINING = ["raywake.training.ray.worker", "torch._dynamo"]  # optimizers and DDP import the second

_TUNED = {
    # `ray.train.report` waits for the controller's next poll, which by default comes every 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # The driver sees to notices of preemption, and asks for workers only when there is room for them.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # with it, the log has all that a task prints twice
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
    # The newer Parquet reader starts an actor for each pass, which costs seconds at every epoch.
    "RAY_DATA_USE_DATASOURCE_V2": "0",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds all of Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,  # or Ray writes one into the home directory
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Nothing here is read without a dashboard, and idle workers would not have our runtime environment.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",  # Ray Data's workers are needed again next epoch
}


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _left_out(*arguments: Any, **keywords: Any) -> None:
    pass


class Cluster:
    """Inside the `with` block, Ray starts when it is first needed. What was started ends with the block.

    Attributes:
        scratch: the temporary directory of a private Ray; None on any other cluster.
    """

    def __init__(self, workers: int, address: str | None = None) -> None:
        self._workers, self._address = workers, address
        self.is_private = address is None and not ray.is_initialized()
        self.scratch: str | None = None
        self._cleanup = ExitStack()
        self._started: set[psutil.Process] = set()
        self._init = ray.init

    def __enter__(self) -> Self:
        self._cleanup.enter_context(
            environment({name: os.environ.get(name, v) for name, v in _TUNED.items()})
        )
        if data := sys.modules.get("ray.data"):  # it has read the environment already
            newer = os.environ["RAY_DATA_USE_DATASOURCE_V2"] != "0"
            for name, value in {"use_datasource_v2": newer, "enable_progress_bars": False}.items():
                self._cleanup.enter_context(_replaced(data.DataContext.get_current(), name, value))
        # Making a Ray dataset calls ray.init(), which would start a Ray that is open to the network.
        self._cleanup.enter_context(_replaced(ray, "init", lambda *args, **kwargs: self.start()))
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def start(self) -> None:
        if ray.is_initialized():
            return
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with _replaced(utils, "set_sigterm_handler", lambda handler: None):
                if self._address is None:
                    self._start_private()
                else:
                    self._connect(self._address)
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray's C++ has put in its own

    def _connect(self, address: str) -> None:
        try:
            if address != "auto":  # Ray itself tries for minutes
                if "://" in address or not (target := urlsplit(f"//{address}")).port:
                    raise ValueError(
                        "give the head node as HOST:PORT, or auto. `raywake submit` takes a URL."
                    )
                socket.create_connection((target.hostname, target.port), timeout=10).close()
            self._cleanup.callback(ray.shutdown)
            self._init(address=address, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            problem = " ".join(str(error).split())
            if problem.startswith("Version mismatch"):
                problem += " Install the cluster's Ray and Python here, or use `raywake submit`."
            raise InputError(f"--address: cannot use a Ray cluster at {address}: {problem}") from None

    def warm_up(self) -> None:
        """For a private Ray: set up what it needs, and begin its workers' imports in the background."""
        if self.scratch is not None:
            return
        enter = self._cleanup.enter_context
        parent = gettempdir() if len(gettempdir()) <= _LONGEST_TEMP_DIR else "/tmp"
        self.scratch = enter(TemporaryDirectory(prefix="rw-", dir=parent, ignore_cleanup_errors=True))
        enter(environment(_PRIVATE))
        enter(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read from the environment at import
        if forkserver.is_wanted():
            # Not torch where there are GPUs: a forked process cannot use CUDA if an import has touched it.
            trains = ["ray.train"] if self._workers and local_gpus() else _FOR_TRAINING * bool(self._workers)
            path = os.path.join(self.scratch, "forks")
            server = enter(forkserver.fork_server(path, ["ray.data", *trains]))
            self._started.add(psutil.Process(server.pid))
            enter(environment({forkserver.SOCKET_VARIABLE: path}))
            enter(_replaced(ray_constants, "SETUP_WORKER_FILENAME", forkserver.LAUNCHER))

    def _start_private(self) -> None:
        self.warm_up()
        assert self.scratch is not None
        # Ray asks the cloud metadata addresses where it is, whatever its settings, unless this file is in
        # its home. So its daemons get a home of their own, and the workers get the user's back.
        Path(self.scratch, "ray_bootstrap_config.yaml").write_text("{}")
        self._cleanup.callback(self._stop_private)
        for _ in range(2):  # Ray gives its agents 15 seconds, which a busy machine or a cold disk can exceed
            before = descendants()
            try:
                return self._init_private(self.scratch)
            except Exception as error:  # Ray raises no narrower kind
                problem = " ".join(str(error).split()).rstrip(".")
                ray.shutdown()
                end_processes(descendants() - before)
            finally:
                self._started |= descendants() - before
        raise RaywakeError(
            f"Ray did not start on this machine in two tries: {problem}. "
            "The machine may be too busy. Run the same command again."
        )

    def _init_private(self, scratch: str) -> None:
        for_workers = {"HOME": os.path.expanduser("~")}
        with (
            environment({"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}),
            _replaced(services, "ConsolePopen", _DAEMON),
            # So the agent is the minimal one. The full one starts slowly, and takes a fixed port without
            # which a cluster on this machine cannot run jobs.
            _replaced(utils, "get_dashboard_dependency_error", ImportError),
            _replaced(Node, "start_monitor", _left_out),  # the autoscaler
            _replaced(Node, "start_api_server", _left_out),  # without a dashboard, only usage statistics
        ):
            self._init(
                address="local",
                num_cpus=self._workers + max(2, usable_cores()),  # Ray Data needs some beside the workers'
                num_gpus=local_gpus(),
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": for_workers},
                _temp_dir=scratch,
            )

    def _stop_private(self) -> None:
        family = {child for item in self._started if item.is_running() for child in item.children(True)}
        try:
            ray.shutdown()
        finally:
            end_processes(self._started | family)
