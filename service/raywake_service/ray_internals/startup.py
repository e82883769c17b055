"""Changes to how `ray.init` starts a private Ray: some keep it private, and the others only save time."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

from raywake_service.ray_internals import forkserver

# Read when Ray is imported. Without a dashboard, Ray would log this line once a second.
IMPORT_VARIABLES = {"RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to query Ray Train Controller"}

# For any Ray that Raywake uses. A value that the user has set stays.
TUNING_VARIABLES = {
    # A dead worker is noticed at the controller's next poll, which by default comes every 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # The driver sees to notices of preemption, and asks for workers only when they fit.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # with it, the log has all that a task prints twice
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
    # The newer Parquet reader starts an actor for each pass, which costs seconds at every epoch.
    "RAY_DATA_USE_DATASOURCE_V2": "0",
}
PRIVATE_RAY_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds all of Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    # Nothing here is read without a dashboard, and idle workers would not have our runtime environment.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",  # Ray Data's workers are needed again next epoch
}

# Ray asks the cloud metadata addresses where it is, whatever its settings, unless this file is in its home.
CLOUD_LOOKUP_BLOCKER = "ray_bootstrap_config.yaml"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _patched(patches: Mapping[str, Any], optional: bool = False) -> Iterator[None]:
    """Replace what each dotted name stands for. An optional patch is skipped if Ray no longer has it."""
    with ExitStack() as undo:
        for target, value in patches.items():
            owner, _, name = target.rpartition(".")
            try:
                undo.enter_context(replaced(resolve_name(owner), name, value))
            except (ImportError, AttributeError):
                if not optional:
                    raise
                logging.getLogger(__name__).debug("Ray has no %s, so it starts more slowly.", target)
        yield


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def reread_environment() -> None:
    """Before 2.61, Ray keeps the RAY_AUTH_MODE that it first saw, while its daemons read the present one."""
    resolve_name("ray._raylet.Config").initialize("")


@contextmanager
def data_context_tuned(use_datasource_v2: bool) -> Iterator[None]:
    """Apply the Ray Data part of `TUNING_VARIABLES`, if Ray Data has read the environment already."""
    with ExitStack() as undo:
        if "ray.data" in sys.modules:
            context = sys.modules["ray.data"].DataContext.get_current()
            for name, value in {
                "use_datasource_v2": use_datasource_v2,
                "enable_progress_bars": False,
            }.items():
                if hasattr(context, name):
                    undo.enter_context(replaced(context, name, value))
        yield


def debugger_of_the_caller() -> dict[str, str]:
    """The variable that keeps `breakpoint()` on the user's own debugger. `ray.init` points it at Ray's."""
    hook = os.environ.get("PYTHONBREAKPOINT", "")
    return {"PYTHONBREAKPOINT": "" if hook.startswith("ray.") else hook}  # empty means pdb


@contextmanager
def without_sigterm_handler() -> Iterator[None]:
    """Ray's own handler would exit at once, without a checkpoint."""
    with _patched({"ray._private.utils.set_sigterm_handler": _do_nothing}):
        yield


@contextmanager
def bound_to_loopback() -> Iterator[None]:
    """Ray has read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER at import, before it was set."""
    with _patched({"ray._private.ray_constants.ENABLE_RAY_CLUSTER": False}):
        yield


@contextmanager
def workers_from_fork_server() -> Iterator[None]:
    with _patched({"ray._private.ray_constants.SETUP_WORKER_FILENAME": forkserver.LAUNCHER}, optional=True):
        yield


@contextmanager
def minimal_daemons(temp_dir: str) -> Iterator[dict[str, Any]]:
    """Around the `ray.init` of a private Ray. Yields further arguments for that call."""
    # A SIGTERM to our process group, as from `timeout`, must leave Ray the time to save. Only on Linux do
    # its daemons die with their parent from any group.
    popen = "ray._private.services.ConsolePopen"
    in_own_group = partial(resolve_name(popen), process_group=0 if sys.platform == "linux" else None)
    not_started = {
        # This makes the agent the minimal one. The full one starts slowly, and takes a fixed port without
        # which a cluster on this machine cannot run jobs.
        "ray._private.utils.get_dashboard_dependency_error": ImportError,
        "ray._private.node.Node.start_monitor": _do_nothing,  # the autoscaler
        "ray._private.node.Node.start_api_server": _do_nothing,  # without a dashboard, only usage statistics
    }
    with _patched({popen: in_own_group}), _patched(not_started, optional=True):
        yield {"_temp_dir": temp_dir}
