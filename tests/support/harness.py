"""Runs the real launcher and loop without Ray: in this process, or in several that gloo joins."""

import multiprocessing
import os
import queue
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load

import shadow
from raywake.checkpoint import save_load
from raywake.config.input_path import PathContext
from raywake.events import Message
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.tracebacks import as_raywake_error
from raywake.training import loop
from raywake.training.in_process import InProcessRuntime
from raywake_service import Run
from raywake_service.config.compose import load_config, ready_configs
from raywake_service.launch.in_process import InProcess
from raywake_service.launch.train import launch

SUPPORT = Path(__file__).parent  # the tests' tasks are here
REPOSITORY = SUPPORT.parents[1]

# Forked from a server that has done the imports, a rank starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        *("pytest", "hypothesis.strategies", "torch._dynamo", "transformers.modeling_utils"),
        *("raywake.training.parallel.fsdp", "raywake.training.loop", "raywake.training.metrics.tensorboard"),
        *("raywake_service.launch.train", "raywake.optim.kernels.triton"),
    ]
)


class StopsAt:
    """Asks to stop from the `count`-th time that it is asked."""

    def __init__(self, count):
        self.count, self.asked = count, 0

    def __call__(self):
        self.asked += 1
        return self.count is not None and self.asked >= self.count


class Here(InProcess):
    """The backend of `workers.count=0`. It keeps what the loop tells the user, and stops without a signal."""

    def __init__(self, stop_at=None):
        self.stop_at, self.notes = stop_at, []

    def fit(self, job, driver):
        driver.stop_requested, driver.display.show = StopsAt(self.stop_at), self.note
        return super().fit(job, driver)

    def note(self, message):
        self.notes.append(message.text)


class OverGloo(Here):
    """The same, with each rank in a process of its own."""

    def __init__(self, size, stop_at=None, device="cpu"):
        super().__init__(stop_at)
        self.size, self.device = size, device

    def fit(self, job, driver):
        outcome, self.notes = on_ranks(self.size, train_as_rank, job, self.stop_at, self.device)[0]
        return outcome


def train_as_rank(job, stop_at=None, device="cpu"):
    events = []
    outcome = loop.train(job, InProcessRuntime(job, torch.device(device), events.append, StopsAt(stop_at)))
    return outcome, [event.text for event in events if isinstance(event, Message)]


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
    """Each rank's result of `function(*arguments)`. Under a shadow GPU, each rank has one of its own."""
    if not (gpu := shadow.active()):
        return _on_ranks(size, function, *arguments)
    results, logs = zip(*_on_ranks(size, shadow.on_shadow, function, *arguments), strict=True)
    gpu.log.ranks += logs
    return list(results)


def _on_ranks(size, function, *arguments):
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


def make_job(run_dir, task, *overrides, directory=SUPPORT):
    config = load_config(config_for(run_dir, task), overrides)
    return Job(config, PathContext(str(directory)), StoragePath.at(run_dir))


def train(
    run_dir,
    task,
    *overrides,
    workers=1,
    stop_at=None,
    apart=False,
    directory=SUPPORT,
    device="cpu",
    rehearsal=None,
    overwrite=False,
):
    """The run, with what it told the user as `notes`. One worker runs in this process, unless `apart`."""
    is_here = workers == 1 and not apart
    backend = Here(stop_at) if is_here else OverGloo(workers, stop_at, device)
    defaults = [
        f"workers.count={0 if is_here else workers}",
        "workers.threads=1",
        f"workers.gpu={is_here and device != 'cpu'}",  # ranks are given the device, and may share it
    ]
    config = load_config(config_for(run_dir, task), [*defaults, *overrides])
    config.run.dir = str(run_dir) if "://" in str(run_dir) else os.path.abspath(run_dir)
    with chdir(directory):
        launch(config, rehearsal=rehearsal, overwrite=overwrite, backend=backend)
    run = Run(run_dir)
    run.notes = "\n".join(backend.notes)
    return run


def weights(run, name="base", which="last"):
    checkpoint = run.checkpoint(which)
    if not checkpoint.is_plain:
        return save_load.load_weights(checkpoint, name)
    return load(checkpoint.folder.read("model.safetensors" if name == "base" else "model-EMA.safetensors"))


def training_state(checkpoint):
    """A checkpoint's hashes and plain state, without the run's length and its count of validations."""
    components = save_load.describe_components(checkpoint)
    del components["early_stopping"], components["total_steps"]
    return {**checkpoint.files, "state.json": components}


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


def timeless_history(run):
    timed = "_ms", "_per_s", "data_wait"
    return [{name: value for name, value in row.items() if not name.endswith(timed)} for row in run.metrics]


def assert_same_weights(a, b, **tolerance):
    """Base and EMA of two runs; bit for bit, unless a tolerance is given."""
    for name in ("base", "ema"):
        torch.testing.assert_close(
            weights(a, name), weights(b, name), **(tolerance or {"rtol": 0, "atol": 0})
        )


def blocks(page, language):
    """The code of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
