"""This process's cores, GPUs and children."""

import math
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores() -> int:
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota; "max" means that there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def local_gpus() -> int:
    from raywake.devices import gpu_count  # late: it imports torch

    return gpu_count()


def process_space() -> str:
    """Equal for processes that can see each other by id: on one machine, and in one container."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def end_processes(processes: set[psutil.Process], seconds: float = 5) -> None:
    """Kill them with their children, and wait. psutil makes sure that an id has not been used again."""
    family = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    for _ in range(round(seconds / 0.05)):
        family = {process for process in psutil.wait_procs(family, timeout=0.05)[1] if _is_alive(process)}
        if not family:
            break


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
