"""Raywake's driver side: configs, the launcher, the jobs client, runs in storage and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raywake_service.inference.load import load
    from raywake_service.jobs.client import Client
    from raywake_service.jobs.info import JobInfo
    from raywake_service.launch.train import train
    from raywake_service.runs.rollback import rollback
    from raywake_service.runs.run import Run

__all__ = ["Client", "JobInfo", "Run", "load", "rollback", "train"]

# Imported on first use, so that `raywake --help` loads neither torch nor Ray.
_HOMES = {
    "train": "launch.train",
    "load": "inference.load",
    "rollback": "runs.rollback",
    "Run": "runs.run",
    "Client": "jobs.client",
    "JobInfo": "jobs.info",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raywake_service' has no attribute {name!r}")
    return getattr(import_module(f"raywake_service.{_HOMES[name]}"), name)
