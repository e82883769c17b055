"""The Ray that a command uses: one that this process is connected to, one at an address, or a private one."""

import logging
import os
import secrets
import signal
import site
import socket
import threading
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Self
from urllib.parse import urlsplit

import psutil

from raywake.environment import LOOPBACK, environment
from raywake.errors import InputError, RaywakeError
from raywake_service.processes import descendants, end_processes, local_gpus, usable_cores
from raywake_service.ray_internals import forkserver, startup

with environment(startup.IMPORT_VARIABLES):
    import ray

_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process
_LONGEST_TEMP_DIR = 20  # Ray adds some 80 characters to it for its sockets, whose paths have 103 at most
_PRIVATE_VARIABLES = {
    **startup.PRIVATE_RAY_VARIABLES,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,  # or Ray writes one into the home directory
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}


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
        enter = self._cleanup.enter_context
        enter(
            environment(
                {name: os.environ.get(name, value) for name, value in startup.TUNING_VARIABLES.items()}
            )
        )
        enter(startup.data_context_tuned(os.environ["RAY_DATA_USE_DATASOURCE_V2"] != "0"))
        enter(environment(startup.debugger_of_the_caller()))
        # Making a Ray dataset calls ray.init(), which would start a Ray that is open to the network.
        enter(startup.replaced(ray, "init", lambda *args, **kwargs: self.start()))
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
            with startup.without_sigterm_handler(), environment(startup.debugger_of_the_caller()):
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
                target = urlsplit(f"//{address}")
                if "://" in address or not target.port:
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
        self._cleanup.callback(startup.reread_environment)
        enter(environment(_PRIVATE_VARIABLES))
        startup.reread_environment()
        enter(startup.bound_to_loopback())
        if forkserver.is_wanted():
            path = os.path.join(self.scratch, "forks")
            server = enter(forkserver.fork_server(path, self._modules_to_preload()))
            self._started.add(psutil.Process(server.pid))
            enter(environment({forkserver.SOCKET_VARIABLE: path}))
            enter(startup.workers_from_fork_server())

    def _modules_to_preload(self) -> list[str]:
        if not self._workers:
            return ["ray.data"]
        if local_gpus():  # a forked process cannot use CUDA if an import of torch has touched it
            return ["ray.data", "ray.train"]
        return ["ray.data", "raywake.training.ray.worker", "torch._dynamo"]  # optimizers import the last

    def _start_private(self) -> None:
        self.warm_up()
        assert self.scratch is not None
        # Ray's daemons get this directory as their home, and the workers get the user's back.
        Path(self.scratch, startup.CLOUD_LOOKUP_BLOCKER).write_text("{}")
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
            startup.minimal_daemons(scratch) as arguments,
        ):
            self._init(
                address="local",
                num_cpus=self._workers + max(2, usable_cores()),  # Ray Data needs some beside the workers'
                num_gpus=local_gpus(),
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": for_workers},
                **arguments,
            )

    def _stop_private(self) -> None:
        family = {child for item in self._started if item.is_running() for child in item.children(True)}
        try:
            ray.shutdown()
        finally:
            end_processes(self._started | family)
