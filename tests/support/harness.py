"""Runs the real loop without Ray: in this process, or in several that gloo joins."""

import multiprocessing
import os
import queue
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load

from raywake.checkpoint import save_load
from raywake.checkpoint.retention import to_prune
from raywake.config.input_path import PathContext
from raywake.events import Message
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.tracebacks import as_raywake_error
from raywake.training import loop
from raywake.training.ray import checkpoint_fs
from raywake_service import Run
from raywake_service.config.compose import load_config, ready_configs
from raywake_service.launch import preflight
from raywake_service.launch.resume import plan_resume, with_declared_mode, with_stored_settings
from raywake_service.runs.run import RunRecord

SUPPORT = Path(__file__).parent  # the tests' tasks are here
REPOSITORY = SUPPORT.parents[1]

# Forked from a server that has done the imports, a rank starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        *("pytest", "hypothesis.strategies", "torch._dynamo", "transformers.modeling_utils"),
        *("raywake.training.parallel.fsdp", "raywake.training.loop", "raywake.training.metrics.tensorboard"),
        *(
            "raywake_service.config.compose",
            "raywake_service.launch.preflight",
            "raywake_service.launch.resume",
        ),
    ]
)


class PlainRuntime:
    """Asks to stop from the `stop_at`-th time that it is asked. Prunes only if it is given a job."""

    def __init__(self, stop_at=None, job=None, device="cpu"):
        self.job, self.listed = job, []
        self.device, self.streams, self.events = torch.device(device), {}, []
        self.stop_at, self.asked = stop_at, 0

    def register(self, checkpoints):
        if self.job is None or (dist.is_initialized() and dist.get_rank()):
            return
        self.listed += checkpoints
        for checkpoint in to_prune(self.listed, self.job.config):
            self.listed.remove(checkpoint)
            checkpoint_fs.filesystem(self.job.run).delete_dir(checkpoint.folder.path)

    def wait_for_pruning(self):
        pass

    def emit(self, event):
        self.events.append(event)

    def stop_requested(self):
        self.asked += 1
        return self.stop_at is not None and self.asked >= self.stop_at


def _rank(function, arguments, rank, size, store, results):
    torch.set_num_threads(1)
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a Ray worker
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    try:
        results.put((rank, function(*arguments), None))
    except Exception as error:
        results.put((rank, None, as_raywake_error(error, f"on worker {rank}")))
    else:
        dist.barrier()


def on_ranks(size, function, *arguments):
    """Each rank's result of `function(*arguments)`."""
    results, found = PROCESSES.Queue(), {}
    with tempfile.TemporaryDirectory() as folder:
        shared = size, f"{folder}/store", results
        ranks = [
            PROCESSES.Process(target=_rank, args=(function, arguments, rank, *shared)) for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            while len(found) < size:
                try:
                    rank, found[rank], error = results.get(timeout=1)
                except queue.Empty:
                    assert all(process.exitcode in (None, 0) for process in ranks), "a rank has crashed"
                    continue
                if error is not None:
                    raise error
        finally:
            for process in ranks:
                process.join(5 if len(found) == size else 0)
                process.kill()
    return [found[rank] for rank in range(size)]


def config_for(run_dir, task):
    """A short run of one of the tasks in tasks.py, or of a task's full name; or a config as it is."""
    if isinstance(task, dict):
        return task
    if task in ready_configs():
        return {"extends": task, "run": {"dir": str(run_dir)}}
    return {
        "run": {"dir": str(run_dir)},
        "task": {"name": f"tasks:{task}" if task[0].isupper() else task},
        "train": {"batch_size": 8, "max_steps": 6},
        "optim": {"lr": 0.01},
        "ema": {"decay": 0.8},
        "eval": {"every": 3},
        "checkpoint": {"every": 3},
        "log": {"every": 1},
    }


def train_here(job, stop_at, prune=False, device="cpu"):
    host = PlainRuntime(stop_at, job if prune else None, device)
    return loop.train(job, host), [event.text for event in host.events if isinstance(event, Message)]


def make_job(run_dir, task, *overrides, directory=SUPPORT):
    config = load_config(config_for(run_dir, task), overrides)
    return Job(config, PathContext(str(directory)), StoragePath.at(run_dir))


def train(
    run_dir,
    task,
    *overrides,
    workers=1,
    stop_at=None,
    prune=False,
    apart=False,
    directory=SUPPORT,
    device="cpu",
    rehearsal=None,
):
    """The run, with what it told the user as `notes`. One worker runs in this process, unless `apart`."""
    job = make_job(run_dir, task, f"workers.count={workers}", *overrides, directory=directory)
    start = plan_resume(job := with_declared_mode(with_stored_settings(job)))
    job = replace(job, init_source=start.init_source, rehearsal=rehearsal)
    record = RunRecord("failed", job.config.model_dump(mode="json"), job.paths.directory)
    record.write(job.run)
    if start.latest is None:
        preflight.prepare(job)
    arguments = job, stop_at, prune, device
    here = workers == 1 and not apart
    outcome, notes = train_here(*arguments) if here else on_ranks(workers, train_here, *arguments)[0]
    record.status, record.test = "finished" if outcome.finished else "stopped", outcome.test
    record.write(job.run)
    run = Run(run_dir)
    run.notes = "\n".join(notes)
    return run


def weights(run, name="base", which="last"):
    checkpoint = run.checkpoint(which)
    if checkpoint.ranks:
        return save_load.load_weights(checkpoint, name)
    return load(checkpoint.folder.read("model.safetensors" if name == "base" else "model-EMA.safetensors"))


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints]


def contents(folder):
    """Every file under a folder, by its path from there."""
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def column(run, name):
    """A metric by step."""
    return {row["step"]: row[name] for row in run.metrics if name in row}


def assert_same_weights(a, b, **tolerance):
    """Base and EMA of two runs; bit for bit, unless a tolerance is given."""
    for name in ("base", "ema"):
        torch.testing.assert_close(
            weights(a, name), weights(b, name), **(tolerance or {"rtol": 0, "atol": 0})
        )


def blocks(page, language):
    """The code of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
