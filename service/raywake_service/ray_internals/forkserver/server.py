"""Imports the modules that it is given, then forks a Ray worker for each request of `launch.py`."""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys


def await_fork(listener: socket.socket) -> socket.socket:
    """Returns only in a child, with its launcher's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        launcher, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return launcher
        launcher.close()
    os._exit(0)  # the driver has gone


def become_worker(launcher: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray ends a worker's whole group with it
    for number, descriptor in enumerate(socket.recv_fds(launcher, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    request = json.load(launcher.makefile("rb"))
    os.environ.update(request["variables"])
    os.chdir(request["directory"])
    sys.argv = request["arguments"]
    sys.modules["numpy"].random.seed()  # or all workers would draw the same numbers
    launcher.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()  # it would take a fifth of the time, and find nothing
    for name in ("numpy.random", *sys.argv[2:]):
        importlib.import_module(name)
    gc.freeze()  # or each collection in a child would copy the pages that it shares
    gc.enable()
    become_worker(await_fork(socket.socket(fileno=int(sys.argv[1]))))
