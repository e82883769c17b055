"""Stands in for Ray's launcher of workers. It imports only the standard library, and so starts at once."""

import json
import os
import socket
import sys
from contextlib import suppress

CONTEXT = "--serialized-runtime-env-context="


def forked(arguments: list[str]) -> bool:
    """Whether the server has run this worker. It takes none that needs a process of its own."""
    context = json.loads(
        next((item.removeprefix(CONTEXT) for item in arguments if item.startswith(CONTEXT)), "{}")
    )
    variables, python = context.pop("env_vars", {}), context.pop("py_executable", sys.executable)
    is_plain = python == sys.executable and all(
        name.startswith("RAY_") or name == "HOME" for name in variables
    )
    if not (is_plain and arguments[0].endswith("default_worker.py")) or any(context.values()):
        return False
    request = {
        "arguments": [item for item in arguments if not item.startswith((CONTEXT, "--language="))],
        "variables": dict(os.environ) | variables,
        "directory": os.getcwd(),
    }
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["RAYWAKE_FORK_SOCKET"])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode())
        server.shutdown(socket.SHUT_WR)
        return bool(server.makefile("rb").read())  # a byte when the worker starts, and the end when it ends
    return False


if __name__ == "__main__" and not forked(sys.argv[1:]):
    import runpy

    runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")
