"""The driver's work before any worker starts: checks, the task's `prepare`, and its Ray datasets."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from raywake.checkpoint import save_load
from raywake.checkpoint.assets import remove_assets, store_assets
from raywake.checkpoint.manifest import Checkpoint
from raywake.config import name_template
from raywake.data.ingest.ray_materialize import write_rows
from raywake.data.sampling.order import SampleOrder, without_lanes
from raywake.data.sources.iterable import is_iterable_dataset
from raywake.data.sources.map_style import is_indexable
from raywake.data.sources.ray_data import is_ray_dataset
from raywake.data.sources.streaming import open_source
from raywake.errors import InputError, suggest
from raywake.events import Message
from raywake.job import Job, overrides
from raywake.optim.kernels.dispatch import describe_kernel
from raywake.optim.kernels.table import Algorithm
from raywake.seeds import SeedDomain, derive, host_generators_kept, seed_all
from raywake.storage.run_layout import ASSET_MANIFEST, ASSETS, WORK
from raywake.task import Task, recorded
from raywake.tracebacks import task_errors
from raywake.training.metrics.metric_names import built_metrics, built_mode, known_names, may_give
from raywake.training.optimization.optimizer_classes import optimizer_classes
from raywake.training.splits import (
    check_sizes,
    make_dataset,
    make_sampler,
    ray_shards_folder,
    split_names,
    train_order,
)


def check_job(job: Job) -> None:
    """Refuse what is wrong in the config and the code that it names."""
    config, task = job.config, job.new_task()
    if config.monitor is not None:
        _check_metric(job, task, "checkpoint.monitor", config.monitor, "Set the monitor to null")
    for name in name_template.metrics_in(config.checkpoint.name):
        _check_metric(job, task, "checkpoint.name", config.full_name(name), "Use {step} and {epoch} only")
    if config.eval.predictions:
        require_hook(job, "write_predictions", "eval.predictions: ")
    optimizer_classes(job)


def describe_update(device: str) -> str:
    """Which kernel the optimizer's update would run on, for "cpu" or "cuda"."""
    return describe_kernel(torch.device(device), 1, Algorithm.ADAM)


def require_hook(job: Job, hook: str, lead: str = "") -> None:
    if not overrides(job.task_class(), hook):
        raise InputError(f"{lead}The task {job.config.task.name} has no {hook}() method.")


def _check_metric(job: Job, task: Task, key: str, metric: str, fix: str) -> None:
    config = job.config
    if config.eval.every is None:
        raise InputError(f"{key}: eval.every is null, so nothing is scored. {fix}.")
    own, short = ["loss", *task.metric_names], metric.split("/", 2)[-1]
    if short not in own:
        built = _built_metrics(job, task)
        own += [short] if built is None or may_give(built, short) else known_names(built)
    names = [
        f"{split}/{weights}/{name}"
        for split in config.eval.splits
        for weights in config.scored_weights
        for name in own
    ]
    if metric not in names:
        hint = f"{suggest(metric, names)} A task declares its own metrics in metric_names or build_metrics()."
        raise InputError(f"{key}: this run has no metric {metric}. {hint}")


def monitored_mode(job: Job, task: Task) -> Literal["min", "max"] | None:
    """The direction that one of the task's torchmetrics objects gives the monitor."""
    if job.config.monitor is None or (name := job.config.monitored_name) == "loss":
        return None
    return built_mode(task, _built_metrics(job, task) or {}, name)


def _built_metrics(job: Job, task: Task) -> dict[str, Any] | None:
    """None if the hook fails here. It may need the assets or setup(), so the workers check again."""
    try:
        with host_generators_kept(), job.task_environment():
            return built_metrics(task)
    except InputError:
        raise
    except Exception:
        return None


def prepare(job: Job) -> list[Message]:
    """Run the task's `prepare`, and store its assets in the run. Returns what it has to say."""
    _clear_prepared(job)
    errors = task_errors("in prepare()", plain=job.config.workers.in_process)
    with (
        errors,
        host_generators_kept(),
        job.task_environment(),
        TemporaryDirectory(prefix="raywake-") as assets,
    ):
        task = job.new_task()
        if overrides(type(task), "prepare") and job.run.is_local:
            Path(task.context.work_dir).mkdir(parents=True)
        before = set(vars(task))
        seed_all(derive(job.config.run.seed, SeedDomain.TASK), task.context.device)
        task.prepare()
        made = sorted(set(vars(task)) - before)
        if made and not overrides(type(task), "load_assets"):
            raise InputError(
                f"The task's prepare() sets self.{made[0]}, which workers would not have. Write it in "
                "save_assets() and read it in load_assets(), or make it in setup()."
            )
        task.save_assets(Path(assets))
        store_assets(job.run, Path(assets))
    return recorded(task.context).take_messages()


def _clear_prepared(job: Job) -> None:
    """Delete what `prepare` made in an earlier start of this run."""
    job.run.delete(WORK)
    if job.run.has(ASSET_MANIFEST):
        remove_assets(job.run)
    elif overrides(job.task_class(), "save_assets"):  # from Raywake 0.1, or from a start that was killed
        job.run.delete(ASSETS)


def steps_in_epoch(checkpoint: Checkpoint) -> int:
    """The length of an epoch in the run that saved this checkpoint."""
    data = save_load.describe_components(checkpoint)["data"]
    order = SampleOrder(
        (data["samples"],), data["batch_size"], drop_last=data["drop_last"], limit=data["limit"]
    )
    return order.batches


def ray_datasets(
    job: Job, assets: Path, local_workers: int | None, counted: Callable[..., None]
) -> dict[str, tuple[Any, int]]:
    """The splits that Ray Data is to stream, each with its row count. Checks all splits.

    `local_workers` is their number on a private Ray, where all of them share one cache.
    """
    found: dict[str, tuple[Any, int]] = {}
    sizes: dict[str, int | None] = {}
    with task_errors("while making its datasets"), job.task_environment():
        task = job.open_task(assets)
        seed, ray_shards = job.config.run.seed, ray_shards_folder(job.config, job.run)
        for split in split_names(job.config):
            try:
                dataset = make_dataset(task, split, seed, ray_shards)
            except Exception as error:
                if isinstance(error, InputError) or not overrides(type(task), "setup"):
                    raise
                return found  # it may need setup(), which only workers run: they make it, and check again
            if is_ray_dataset(dataset) and ray_shards is not None:
                report = partial(counted, f"Writing {split} as shards")
                write_rows(dataset, ray_shards / split, report)
                dataset = make_dataset(task, split, seed, ray_shards)
                report(len(dataset), 1)
            if split == "train" and is_indexable(dataset):
                source = open_source(dataset, task.collate, 0, job.config.data.loader_workers)
                workers = local_workers or job.config.workers.fewest
                # A sampler may need setup(), which only workers run.
                sampler = None if overrides(type(task), "setup") else make_sampler(task, source, seed)
                train_order(job.config, source, sampler, workers, range(local_workers or 1))
            if is_ray_dataset(dataset):
                without_lanes(job.config.data.model_dump() if split == "train" else {})
                sizes[split] = rows = dataset.count()
                found[split] = dataset, rows
            elif is_iterable_dataset(dataset):
                without_lanes(job.config.data.model_dump() if split == "train" else {})
                sizes[split] = sys.maxsize  # counting takes a pass, so only the workers do it
            else:
                sizes[split] = None if dataset is None else len(dataset)
    check_sizes(job.config, sizes)
    return found
