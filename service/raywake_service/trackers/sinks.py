"""Finds and checks the sinks that a config names, without importing a tracker's library."""

import inspect
import os
from collections.abc import Sequence
from importlib.util import find_spec

from raywake.errors import InputError
from raywake.job import import_object
from raywake.sink import Sink

BUILT_IN = {
    "mlflow": "raywake_service.trackers.mlflow_sink:MlflowSink",
    "wandb": "raywake_service.trackers.wandb_sink:WandbSink",
}
_PACKAGES = {"mlflow": "mlflow-skinny", "wandb": "wandb"}


def check_sinks(names: Sequence[str], directory: str, key: str = "log.sinks") -> None:
    """Raise for a sink that can never work from this machine. No tracker is contacted."""
    check_classes(names, directory, key)
    for name in filter(BUILT_IN.__contains__, names):
        if not ((spec := find_spec(name)) and spec.origin):  # W&B leaves a folder of its own name
            fix = f"pip install {_PACKAGES[name]}, or submit with --pip {_PACKAGES[name]}"
            raise InputError(f"{key}: {name} is not installed: {fix}.")
    if "mlflow" in names and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError(
            f"{key}: mlflow needs its server's address. Set MLFLOW_TRACKING_URI, as to "
            "http://127.0.0.1:5000; for a submitted job, with --env."
        )


def check_classes(names: Sequence[str], directory: str, key: str = "log.sinks") -> None:
    """The part of that which holds on any machine."""
    for name in names:
        if name not in BUILT_IN:
            _check_class(name, directory, key)


def _check_class(name: str, directory: str, key: str) -> None:
    if ":" not in name:
        raise InputError(
            f"{key}: there is no sink {name}. Choose mlflow, wandb or your own my_module:MySink."
        )
    found = import_object(name, key, directory)
    if not (isinstance(found, type) and issubclass(found, Sink)):
        raise InputError(f"{key}: {name} must be a subclass of raywake.Sink.")
    try:
        inspect.signature(found).bind()
    except TypeError:
        raise InputError(f"{key}: the __init__ of {name} must take no arguments.") from None
