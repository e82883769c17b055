"""The driver's work before any worker starts: checks, the task's `prepare`, and its Ray datasets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raywake.checkpoint.assets import store_assets
from raywake.config import name_template
from raywake.config.schema import Config
from raywake.data.ingest.ray_materialize import write_rows
from raywake.data.sampling.order import without_lanes
from raywake.data.sources.map_style import is_indexable
from raywake.data.sources.ray_data import is_ray_dataset
from raywake.data.sources.streaming import open_source
from raywake.errors import InputError, suggest
from raywake.events import Message
from raywake.job import Job, overrides
from raywake.seeds import SeedDomain
from raywake.storage.run_layout import ASSET_MANIFEST, ASSETS, WORK
from raywake.task import Task
from raywake.tracebacks import as_raywake_error
from raywake.training.optimization.torch_optimizer import optimizer_class
from raywake.training.splits import check_sizes, make_dataset, shards_of, split_names, train_order


@contextmanager
def task_errors(where: str) -> Iterator[None]:
    """Around a call into the user's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise as_raywake_error(error, where) from None


def check_job(job: Job) -> None:
    """What can be told from the config and the code that it names."""
    config, task = job.config, job.new_task()
    if config.monitor is not None:
        _check_metric(config, task, "checkpoint.monitor", config.monitor, "Set the monitor to null")
    for name in name_template.metrics_in(config.checkpoint.name):
        _check_metric(config, task, "checkpoint.name", config.full_name(name), "Use {step} and {epoch} only")
    if config.eval.predictions:
        require_hook(job, "write_predictions", "eval.predictions: ")
    if not job.config.optim.is_fused:
        optimizer_class(job)


def require_hook(job: Job, hook: str, lead: str = "") -> None:
    if not overrides(job.task_class(), hook):
        raise InputError(f"{lead}The task {job.config.task.name} has no {hook}() method.")


def _check_metric(config: Config, task: Task, key: str, metric: str, fix: str) -> None:
    if config.eval.every is None:
        raise InputError(f"{key}: eval.every is null, so nothing is scored. {fix}.")
    names = [
        f"{split}/{weights}/{name}"
        for split in config.eval.splits
        for weights in config.scored_weights
        for name in ("loss", *task.metric_names)
    ]
    if metric not in names:
        hint = f"{suggest(metric, names)} A task declares its own metrics in metric_names."
        raise InputError(f"{key}: this run has no metric {metric}. {hint}")


def prepare(job: Job) -> list[Message]:
    """Run the task's `prepare`, and store its assets in the run. Returns what it has to say."""
    for name in (ASSET_MANIFEST, ASSETS, WORK):
        job.run.delete(name)  # of an earlier start that saved no checkpoint
    with task_errors("in prepare()"), job.task_environment(), TemporaryDirectory(prefix="raywake-") as assets:
        task = job.new_task()
        if overrides(type(task), "prepare") and job.run.is_local:
            Path(task.context.work_dir).mkdir(parents=True)
        before = set(vars(task))
        job.seed(SeedDomain.TASK, task.context)
        task.prepare()
        if (made := sorted(set(vars(task)) - before)) and not overrides(type(task), "load_assets"):
            raise InputError(
                f"The task's prepare() sets self.{made[0]}, which workers would not have. Write it in "
                "save_assets() and read it in load_assets(), or make it in setup()."
            )
        task.save_assets(Path(assets))
        store_assets(job.run, Path(assets))
    return [Message(*note) for note in task.context._take_notes()]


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
        for split in split_names(job.config):
            try:
                dataset = make_dataset(job, task, split)
            except Exception as error:
                if isinstance(error, InputError) or not overrides(type(task), "setup"):
                    raise
                return found  # it may need setup(), which only workers run: they make it, and check again
            if is_ray_dataset(dataset) and job.config.data.ray_data == "shards":
                report = partial(counted, f"Writing {split} as shards")
                write_rows(dataset, shards_of(job, split), report)
                report(len(dataset := make_dataset(job, task, split)), 1)
            if split == "train" and is_indexable(dataset):
                source = open_source(dataset, task.collate, 0, job.config.data.loader_workers)
                workers = local_workers or job.config.workers.fewest
                train_order(job.config, source, workers, range(local_workers or 1))
            if is_ray_dataset(dataset):
                without_lanes(job.config.data.model_dump() if split == "train" else {})
                sizes[split] = rows = dataset.count()
                found[split] = dataset, rows
            else:
                sizes[split] = None if dataset is None else len(dataset)
    check_sizes(job.config, sizes)
    return found
