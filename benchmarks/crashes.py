"""Kills a job's workers, its driver or all its processes at seeded random moments, and checks each result.

Every run uses the real command and a Ray of its own. After each kill the store must be readable, with
every checkpoint sound and none lost. Each run that ends must equal an uninterrupted one bit for bit.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import raywake
from raywake_service import Run

# Ray's controller does the pruning and registering, so only a kill of all processes cuts those short.
KILLS = [
    ("worker", "save"),
    ("all", "prune"),
    ("all", "registration"),
    ("driver", "training"),
    ("worker", "training"),
    ("driver", "save"),
    ("all", "save"),
    ("worker", "prune"),
    ("all", "prune"),
    ("driver", "start-up"),
]
MARKERS = {"save": ".saving", "prune": ".removing"}
SNAPSHOT = "checkpoint_manager_snapshot.json"
PATIENCE = 300  # seconds, after which a job counts as hung


class Jittered:
    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index] + 0.1 * torch.randn(64), self.inputs[index, :8].argmax()


class Task(raywake.Task):
    """With dropout, BatchNorm and augmentation. A checkpoint has 18 MB."""

    def build_model(self) -> nn.Module:
        first = nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(0.2)
        return nn.Sequential(*first, nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 8))

    def dataset(self, split: str) -> Jittered:
        inputs = torch.randn(1200, 64)
        return Jittered(inputs[:1000] if split == "train" else inputs[1000:])

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if model.training and not hasattr(self, "announced"):
            self.announced = Path("workers", str(os.getpid()))
            self.announced.touch()
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class Job:
    """One run, with whichever driver it has now."""

    def __init__(self, home: Path, name: str, options: argparse.Namespace) -> None:
        self.home, self.run, self.workers, self.nice = home, home / name, options.workers, options.nice
        self.driver: psutil.Popen | None = None
        self.seen: set[psutil.Process] = set()
        self.newest = 0

    def start(self) -> None:
        self.forget_workers()
        self.old_snapshot = self.snapshot_time()
        environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parent.resolve()),
            "TMPDIR": str(self.home),
        }
        command = (
            "nice",
            f"-n{self.nice}",
            sys.executable,
            "-m",
            "raywake_service",
            "train",
            "job.yaml",
            f"run.dir={self.run}",
        )
        with (self.home / "output").open("a") as output:
            self.driver = psutil.Popen(command, cwd=self.home, env=environment, stdout=output, stderr=output)

    def forget_workers(self) -> None:
        for path in (self.home / "workers").iterdir():
            path.unlink()

    def family(self) -> list[psutil.Process]:
        """The controller first, so that it cannot finish what it is doing while the others die."""
        found = {}
        with suppress(psutil.Error):
            for process in self.driver.children(recursive=True):
                with suppress(psutil.Error):
                    found[process] = "TrainController" not in " ".join(process.cmdline())
        self.seen.update(found)
        return [*sorted(found, key=found.get), self.driver]

    def training(self) -> list[psutil.Process]:
        """The workers that have begun their first step."""
        ids = {int(path.name) for path in (self.home / "workers").iterdir()}
        return [item for item in self.family() if item.pid in ids] if len(ids) >= self.workers else []

    def snapshot_time(self) -> int | None:
        with suppress(FileNotFoundError):
            return (self.run / SNAPSHOT).stat().st_mtime_ns
        return None

    def is_in(self, moment: str) -> bool:
        with suppress(FileNotFoundError):
            folders = os.scandir(self.run / "checkpoints")
            return any([os.path.exists(f"{folder.path}/{MARKERS[moment]}") for folder in folders])  # noqa: C419
        return False

    def wait(self, until: Callable[[], object], pause: float = 0.05) -> bool:
        """Returns false if the run has ended first."""
        give_up = time.monotonic() + PATIENCE
        while self.driver.poll() is None:
            if until():
                return True
            require(time.monotonic() < give_up, f"{self.run} hangs")
            time.sleep(pause)
        require(self.driver.returncode == 0, f"{self.run} has failed:\n{(self.home / 'output').read_text()}")
        return False

    def sleep(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        return self.wait(lambda: time.monotonic() > end, 0.005)

    def kill(self, victim: str, moment: str, chance: random.Random) -> str | None:
        """Returns the moment that it really was, or None if the run has ended first."""
        fresh = self.driver is None or self.driver.poll() is not None
        if fresh:
            self.start()
        if moment == "start-up":
            alive = self.sleep(chance.uniform(0, 15))
        elif moment == "registration" and fresh and self.newest:
            alive = self.wait(lambda: self.snapshot_time() != self.old_snapshot and self.family())
            family = self.family()
            alive = alive and self.wait(lambda: self.snapshot_time() is not None, 0.002)
        else:
            moment = "training" if moment == "registration" else moment
            alive = self.wait(self.training) and self.sleep(chance.uniform(0, 1.5))
        if moment != "registration":
            family = self.family()
        workers = self.training()
        if alive and moment in MARKERS:
            alive = self.wait(lambda: self.is_in(moment), 0.0002)
            if moment == "save":
                time.sleep(chance.uniform(0, 0.03))
        if not alive or (victim == "worker" and not workers):
            return None
        inside = moment not in MARKERS or self.is_in(moment)
        for process in {"worker": workers and [chance.choice(workers)], "driver": [self.driver]}.get(
            victim, family
        ):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if victim == "all" and moment in MARKERS:
            inside = self.is_in(moment)  # the marker outlives a save or a prune that was cut short
        self.forget_workers()
        if victim != "worker":
            self.driver.wait()
        return moment if inside else "training"

    def check_store(self) -> None:
        if not (self.run / "run.json").exists():
            return require(not self.newest, f"{self.run} has lost its record")
        run = Run(self.run)
        require(run.metrics is not None and not (self.run / "damaged").exists(), f"{self.run} is damaged")
        for checkpoint in run.checkpoints:
            try:
                checkpoint.verify()
            except raywake.InputError:  # what outlives the kill may still prune
                require(not Path(checkpoint.path, "manifest.json").exists(), f"{checkpoint.path} is damaged")
        before, self.newest = self.newest, max((item.step for item in run.checkpoints), default=0)
        return require(self.newest >= before, f"{self.run} has lost step {before}")

    def finish(self) -> dict[str, Any]:
        """All that must not depend on the kills."""
        if self.driver is None or self.driver.poll() not in (None, 0):
            self.start()
        self.wait(lambda: False)
        self.check_store()
        # Ray's agents can linger if the kill came as they started. They touch no storage.
        orphans = [process for process in self.survivors() if "Agent" not in process.name()]
        require(not orphans, f"processes outlive their driver: {orphans}")
        run = Run(self.run)
        paths = (path for part in ("checkpoints", "final") for path in (self.run / part).rglob("*"))
        timeless = "step", "train/loss", "train/grad_norm", "val/", "test/"
        return {
            "status": run.status,
            # A step that a survivor saves before its validation has another count of validations.
            "hashes of all tensors": [
                item.files | {"state.json": None} for item in (*run.checkpoints, run.final)
            ],
            "file names": sorted(path.relative_to(self.run) for path in paths),
            "metrics": [{key: row[key] for key in row if key.startswith(timeless)} for row in run.metrics],
        }

    def survivors(self) -> list[psutil.Process]:
        found = []
        for process in self.seen:
            with suppress(psutil.Error):
                found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return found

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        for process in (*(self.family() if self.driver else ()), *self.survivors()):
            with suppress(psutil.Error):
                process.kill()


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def plan(chance: random.Random) -> Iterator[tuple[str, str]]:
    """The first round is in the listed order, so that a short run has the hardest kinds."""
    yield from KILLS
    while True:
        yield from chance.sample(KILLS, len(KILLS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 100, "seed": 0, "steps": 300, "workers": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--nice", type=int, default=10, help="of the job, so that a kill can be well timed")
    options = parser.parse_args()
    config = {
        "task": {"name": "crashes:Task"},
        "workers": {"count": options.workers, "gpu": False, "threads": 1, "max_failures": -1},
        "data": {"loader_workers": 1},
        "train": {"batch_size": 48, "max_steps": options.steps},
        "optim": {"lr": 1e-3, "schedule": "cosine", "warmup": 20},
        "ema": {"decay": 0.95, "warmup": "ratio"},
        "eval": {"every": 6},
        "checkpoint": {"every": 6, "keep": 3},
        "log": {"every": 1},
    }
    chance, done, runs = random.Random(options.seed), Counter(), 0
    kills = plan(chance)
    with tempfile.TemporaryDirectory(prefix="rw", dir="/tmp", ignore_cleanup_errors=True) as folder:
        home = Path(folder)  # short, so that Ray's own files go there too
        (home / "workers").mkdir()
        (home / "job.yaml").write_text(json.dumps(config))
        with Job(home, "uninterrupted", options) as job:
            expected = job.finish()
        victim, moment = next(kills)
        while done.total() < options.kills:
            runs += 1
            with Job(home, f"run-{runs}", options) as job:
                while done.total() < options.kills and (hit := job.kill(victim, moment, chance)):
                    job.check_store()
                    done[victim, hit] += 1
                    print(
                        f"{done.total()}: {victim} during {hit}, with step {job.newest} saved",
                        file=sys.stderr,
                    )
                    victim, moment = next(kills)
                for name, value in job.finish().items():
                    require(
                        value == expected[name],
                        f"{job.run} differs in its {name}:\n{value}\n{expected[name]}",
                    )
    for (victim, moment), count in sorted(done.items()):
        print(f"{count:4}  {victim} during {moment}")
    print(f"{done.total()} kills in {runs} runs: the store stayed sound, and every run ended bit-identical.")


if __name__ == "__main__":
    main()
