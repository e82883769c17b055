"""What `raywake doctor` finds on the machine, or the cluster, that it runs on."""

import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
import torch

from raywake.config.input_path import PathContext
from raywake.config.schema import Config, WorkersConfig
from raywake.errors import RaywakeError, counted
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.tracebacks import task_errors
from raywake.training import preflight
from raywake.training.ray.worker import SHARE_IT, storage_is_shared
from raywake_service.cluster import nodes
from raywake_service.cluster.resources import Node, WorkerResources, choose_resources
from raywake_service.cluster.scaling_policy import OneMachine
from raywake_service.doctor.rehearsal import rehearse
from raywake_service.doctor.result import CheckResult, attempt
from raywake_service.processes import local_gpus, usable_cores
from raywake_service.ray_internals.versions import untested_warning
from raywake_service.trackers.sinks import check_sinks

NODE_SECONDS = 300  # a node may have packages to install


def on_this_machine(config: Config | None, with_rehearsal: bool = False) -> Iterator[CheckResult]:
    yield CheckResult("versions", True, versions())
    if warning := untested_warning(ray.__version__):
        yield CheckResult("versions", True, warning)
    yield CheckResult("machine", True, f"{usable_cores()} cores, {local_gpus()} GPUs")
    yield CheckResult("kernel", True, f"on CPUs, {preflight.describe_update('cpu')}")
    if local_gpus():
        yield CheckResult("kernel", True, f"on GPUs, {preflight.describe_update('cuda')}")
    if config is not None:
        yield attempt("config", lambda: _check_task(config))
        yield attempt("storage", lambda: _check_storage(config))
        yield attempt("resources", lambda: _described(OneMachine(config.workers).chosen.count))
        if with_rehearsal:
            yield attempt("rehearsal", lambda: rehearse(config))


def on_the_cluster(config: Config | None) -> Iterator[CheckResult]:
    """Ray must be connected."""
    present = nodes.live_nodes()
    resources = choose_resources(config.workers if config else WorkersConfig(count=1), present)
    hosts = [node for node in present if resources.max_workers_that_fit([node]) or config is None]
    if config is None:
        yield from _visit(hosts, None, "")
        return
    yield attempt("config", lambda: _check_task(config))
    yield _room(resources, present)
    try:
        with _marked(config.run.dir) as (folder, mark):
            yield from _visit(hosts, folder, mark)
    except (RaywakeError, OSError) as error:
        yield CheckResult("storage", False, f"run.dir: the head node cannot write there: {error}")


def versions() -> str:
    return f"Python {platform.python_version()}, Ray {ray.__version__}, torch {torch.__version__}"


def _described(count: int) -> str:
    return f"room for {counted(count, 'worker')}"


def _check_task(config: Config) -> str:
    with task_errors("while starting"):
        preflight.check_job(Job(config, PathContext(os.getcwd()), StoragePath.for_runs(config.run.dir)))
    check_sinks(config.log.sinks, os.getcwd())
    return f"{config.task.name} takes its keys"


def _check_storage(config: Config) -> str:
    try:
        with _marked(config.run.dir) as (folder, _):
            return f"{folder} can be written, read and listed"
    except OSError as error:
        raise RaywakeError(f"run.dir: cannot write there: {error}") from None


@contextmanager
def _marked(location: str) -> Iterator[tuple[StoragePath, str]]:
    """A file that holds its own name: in the run or, on a disk, in the nearest folder that exists."""
    folder, mark = StoragePath.for_runs(location), f".raywake-doctor-{uuid.uuid4().hex}"
    while folder.is_local and not os.path.exists(folder.path):
        folder = folder.parent
    folder.write(mark, mark.encode())
    try:
        if folder.read(mark) != mark.encode() or mark not in folder.entries():
            raise RaywakeError(f"run.dir: {folder} does not show a file that was just written to it.")
        yield folder, mark
    finally:
        with suppress(RaywakeError, OSError):
            folder.delete(mark)


def _room(resources: WorkerResources, present: list[Node]) -> CheckResult:
    if (whole := resources.max_workers_that_fit(present)) < resources.workers.fewest:
        return CheckResult("resources", False, f"{resources.shortfall(present)} An autoscaler may add nodes.")
    kind = "on GPUs" if resources.gpu else "on CPUs"
    return CheckResult(
        "resources",
        True,
        f"{_described(whole)} {kind}, {resources.max_workers_that_fit(present, free=True)} free now",
    )


def _visit(hosts: list[Node], folder: StoragePath | None, mark: str) -> Iterator[CheckResult]:
    """Nodes with the same finding share a line."""
    all_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    look: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env=all_gpus)(_look)
    calls = [
        look.options(label_selector={nodes.NODE_ID: node.id}).remote(
            bool(node.total.get("GPU")), folder, mark
        )
        for node in hosts
    ]
    ray.wait(calls, num_returns=len(calls), timeout=NODE_SECONDS)
    found: dict[CheckResult, list[str]] = {}
    for node, call in zip(hosts, calls, strict=True):
        try:
            results = ray.get(call, timeout=0)
        except ray.exceptions.RayError as error:
            results = [CheckResult("node", False, f"no report: {str(error).strip().splitlines()[-1]}")]
        for result in results:
            found.setdefault(result, []).append(node.host)
    for result, names in sorted(found.items()):
        which = f"{len(names)} nodes" if result.ok and names[1:] else ", ".join(names)
        yield result._replace(text=f"{which}: {result.text}")


def _look(has_gpus: bool, folder: StoragePath | None, mark: str) -> list[CheckResult]:
    results = [
        CheckResult("versions", True, versions()),
        CheckResult("kernel", True, f"on CPUs, {preflight.describe_update('cpu')}"),
    ]
    if has_gpus and torch.cuda.is_available():
        results.append(CheckResult("kernel", True, f"on GPUs, {preflight.describe_update('cuda')}"))
    elif has_gpus:
        problem = (
            f"Ray lists GPUs, but torch {torch.__version__} finds none. Install a CUDA build, and the driver."
        )
        results.append(CheckResult("gpu", False, problem))

    def shared(folder: StoragePath) -> str:
        if not storage_is_shared(folder, mark, mark):
            raise RaywakeError(f"cannot see what the head wrote to {folder}. {SHARE_IT}")
        return f"{folder} is shared with the head"

    return results + ([attempt("storage", lambda: shared(folder))] if folder else [])
