"""Starts a private Ray's workers by forking one process that has done their imports.

A run starts some ten workers, many of them one after another, and each would spend seconds on importing
Ray Train, Ray Data and torch. Ray runs `launch.py` in place of its own launcher, and that hands its command
line to `server.py`.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.version import Version

LAUNCHER = str(Path(__file__).with_name("launch.py"))
SOCKET_VARIABLE = "RAYWAKE_FORK_SOCKET"


def is_wanted() -> bool:
    """macOS does not allow a fork once some of its libraries are loaded.

    Before 2.61, Ray reads a worker's job from the environment at import, which is before the fork.
    """
    if Version(metadata.version("ray")).release < (2, 61):
        return False
    return sys.platform == "linux" and os.environ.get("RAYWAKE_FORK_WORKERS") != "0"


@contextmanager
def fork_server(path: str, modules: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Takes requests at once, and serves them when its imports are done. It ends with this process."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("server.py"), str(listener.fileno()), *modules],
            env={"OMP_NUM_THREADS": "1", **os.environ},  # Ray would set it too late
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            process_group=0,
        )
    with server:
        try:
            yield server
        finally:
            server.kill()
