"""Kills workers at seeded random moments, and measures what that costs beside stock Ray Train.

It has three parts: kills, under Raywake also during a recovery, and under Ray Train; a silent
partition between two hosts; and the cost of being ready for all that while nothing fails. Each of Raywake's
runs must end with the bits and the history of an uninterrupted one.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from raywake_service import Run

HERE = Path(__file__).parent.resolve()
PATIENCE = 300  # seconds, after which a job counts as hung
SECOND_KILLS = 0.2  # the share of kills that another follows within a second
TIMED = "_ms", "_per_s", "data_wait"
CONFIG = {
    "task": {"name": "chaos_tasks:Plain"},
    "workers": {"gpu": False, "threads": 1, "max_failures": -1},
    "train": {"batch_size": 48, "max_steps": 10**6},  # the task stops where the file `last` says
    "optim": {"lr": 1e-4},
    "ema": {"decay": 0.95},
}


class Begun(NamedTuple):
    """A line of a rank's log of steps."""

    process: int
    step: int
    time: float


class Job:
    """A command that trains in a folder of its own, where each rank logs the steps that it begins."""

    def __init__(self, folder: Path, workers: int) -> None:
        folder.mkdir()
        (folder / "job.yaml").write_text(json.dumps(CONFIG))
        self.folder, self.workers = folder, workers

    def raywake(self, *settings: str) -> list[str]:
        keys = f"run.dir={self.folder}/run", f"workers.count={self.workers}", *settings
        return [sys.executable, "-m", "raywake_service", "train", f"{self.folder}/job.yaml", *keys]

    @contextmanager
    def running(self, command: list[str], environment: dict[str, str] | None = None) -> Iterator[None]:
        """The block's end waits for the command's."""
        variables = (environment or dict(os.environ)) | {"PYTHONPATH": import_path()}
        with (self.folder / "output").open("w") as output:
            self._driver = psutil.Popen(command, cwd=self.folder, env=variables, stdout=output, stderr=output)
        try:
            yield
            self.wait(lambda: self._driver.poll() == 0)
        finally:
            with suppress(psutil.Error):
                for process in (*self._driver.children(recursive=True), self._driver):
                    with suppress(psutil.Error):
                        process.kill()

    def wait(self, until: Callable[[], object]) -> None:
        give_up = time.monotonic() + PATIENCE
        while not until():
            has_failed = self._driver.poll() not in (None, 0) or time.monotonic() > give_up
            require(not has_failed, f"{self.folder} has failed or hangs:\n{self.output()[-6000:]}")
            time.sleep(0.05)

    def output(self) -> str:
        return (self.folder / "output").read_text()

    def log(self, rank: int, last_bytes: int | None = None) -> list[Begun]:
        with suppress(FileNotFoundError), (self.folder / f"steps-{rank}").open("rb") as file:
            start = 0 if last_bytes is None else max(0, file.seek(0, os.SEEK_END) - last_bytes)
            file.seek(start)
            lines = file.read().split(b"\n")[bool(start) : -1]
            return [Begun(int(a), int(b), float(c)) for a, b, c in map(bytes.split, lines)]
        return []

    def wait_for_a_finished_step(self, rank: int, since: float, other_than: int | None = None) -> float:
        """When another process than that one has finished a step as this rank: it has begun its second."""

        def recent() -> list[Begun]:
            return [
                item for item in self.log(rank, 2**14) if item.time > since and item.process != other_than
            ]

        def finished() -> list[float]:
            return [b.time for a, b in pairwise(recent()) if (a.process, a.step + 1) == (b.process, b.step)]

        self.wait(finished)
        return finished()[0]

    def kill(self, rank: int) -> int:
        """Only a descendant of the command is ever killed."""
        process = self.log(rank, 200)[-1].process
        for child in self._driver.children(recursive=True):
            if child.pid == process:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        return process

    def stop_soon(self) -> None:
        write_last(self.folder, self.log(0, 200)[-1].step + 100)

    def steps_redone(self) -> list[int]:
        """For each time that the job has gone back: by how many steps that some rank had finished."""
        begun = sorted(
            (item for rank in range(self.workers) for item in self.log(rank)), key=lambda it: it.time
        )
        redone, furthest = [], 0
        for item in begun:
            if item.step < furthest:
                redone.append(furthest - item.step)
            furthest = item.step
        return redone


def import_path() -> str:
    return os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")]))


def write_last(folder: Path, step: int) -> None:
    (folder / "last.new").write_text(str(step))
    (folder / "last.new").rename(folder / "last")


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def kill_repeatedly(
    job: Job, kills: int, chance: random.Random, second_kills: float
) -> dict[int, list[float]]:
    """The seconds from a kill to the next finished step, by the number of kills that came in between."""
    seconds: dict[int, list[float]] = {1: [], 2: []}
    job.wait_for_a_finished_step(0, 0)
    while kills > 0:
        time.sleep(chance.uniform(0.05, 1.0))
        first, other = chance.sample(range(job.workers), 2)
        killed_at, process, count = time.time(), job.kill(first), 1
        if kills > 1 and job.workers > 2 and chance.random() < second_kills:
            time.sleep(chance.uniform(0, 1.0))
            first, process, count = other, job.kill(other), 2
        seconds[count].append(job.wait_for_a_finished_step(first, killed_at, process) - killed_at)
        kills -= count
        print(f"{kills} kills left; {seconds[count][-1]:.2f} s after {count}", file=sys.stderr)
    job.stop_soon()
    return seconds


def compare_with_uninterrupted(job: Job, *settings: str) -> None:
    def outcome(run: Run) -> dict[str, Any]:
        return {
            "last checkpoint": run.checkpoint("last").files | {"state.json": None},
            "final model": (run.final.step, run.final.files),
            "history": [{key: row[key] for key in row if not key.endswith(TIMED)} for row in run.metrics],
        }

    straight = Job(job.folder.with_name(f"{job.folder.name}-straight"), job.workers)
    write_last(straight.folder, int((job.folder / "last").read_text()))
    with straight.running(straight.raywake(*settings)):
        pass
    found, expected = outcome(Run(job.folder / "run")), outcome(Run(straight.folder / "run"))
    for name, value in found.items():
        require(value == expected[name], f"{job.folder} differs from an uninterrupted run in its {name}")


def report(name: str, job: Job, seconds: dict[int, list[float]]) -> float:
    single, double, redone = sorted(seconds[1]), seconds[2], job.steps_redone()
    median = statistics.median(single)
    print(f"{name}: {len(single) + 2 * len(double)} kills, {sum(redone)} finished steps redone.")
    print(f"  From a kill to the next finished step: median {median:.2f} s, at most {single[-1]:.2f} s.")
    if double:
        print(f"  With a second kill ({len(double)} times): median {statistics.median(double):.2f} s.")
    return median


def kills(home: Path, options: argparse.Namespace) -> None:
    chance, task = random.Random(options.seed), f"task.name=chaos_tasks:{options.task}"
    job = Job(home / "raywake", options.workers)
    with job.running(job.raywake(task)):
        seconds = kill_repeatedly(job, options.kills, chance, SECOND_KILLS)
    ours = report("Raywake", job, seconds)
    compare_with_uninterrupted(job, task)
    print("  The run has ended with the bits and the history of an uninterrupted one.")
    if options.stock_kills:
        stock = Job(home / "stock", options.workers)
        with stock.running([sys.executable, "-m", "chaos_stock", str(options.workers)]):
            seconds = kill_repeatedly(stock, options.stock_kills, chance, 0)
        print(f"Raywake takes {ours / report('Stock Ray Train', stock, seconds):.2f} of stock Ray's time.")


def partition(home: Path, options: argparse.Namespace) -> None:
    """Each host sends the other's packets to a hardware address that no one has, so no error comes back."""
    sys.path.append(str(HERE.parent / "tests" / "support"))
    from linked_hosts import linked_hosts

    job, start = Job(home / "partition", 2), (sys.executable, "-m", "ray.scripts.scripts", "start")
    task = f"task.name=chaos_tasks:{options.task}"
    with linked_hosts(job.folder) as (head, other):
        address = f"{head.address}:6379"
        roles = {
            head: ["--head", "--port=6379", "--include-dashboard=false"],
            other: [f"--address={address}"],
        }
        for host, role in roles.items():
            own = f"--node-ip-address={host.address}", "--num-cpus=2", f"--object-store-memory={2**27}"
            host.run("env", f"PYTHONPATH={import_path()}", *start, *role, *own)
        command = head.command(*job.raywake(task, "workers.placement=spread"), "--address", address)
        with job.running(command, head.environment):
            job.wait_for_a_finished_step(0, 0)
            time.sleep(1)
            for host, peer in (head, other), (other, head):
                nowhere = "lladdr", "02:00:00:00:00:99", "nud", "permanent"
                host.run("ip", "neighbour", "replace", peer.address, "dev", host.interface, *nowhere)
            cut_at = time.time()
            seconds = job.wait_for_a_finished_step(0, cut_at + 1) - cut_at
            job.stop_soon()
    require("its node does not answer" in job.output(), f"no node was lost:\n{job.output()}")
    compare_with_uninterrupted(job, task)
    print(
        f"A silent partition: {sum(job.steps_redone())} finished steps redone, {seconds:.0f} s to the next."
    )


def cost(home: Path, options: argparse.Namespace) -> None:
    """One run has recovery on and off by turns, since runs differ from each other by more than its cost."""
    for task in "Plain", "Stateful":
        job = Job(home / f"cost-{task}", 2)
        write_last(job.folder, options.cost_steps)
        with job.running(job.raywake(f"task.name=chaos_tasks:{task}", "task.alternate=true")):
            pass
        times = [after.time - before.time for before, after in pairwise(job.log(0))][100:]
        on, off = (statistics.median(times[parity::2]) for parity in (0, 1))
        print(f"{task} task, while nothing fails: a step of {1000 * off:.2f} ms takes {on / off - 1:+.2%}.")


def main() -> None:
    parts = {part.__name__: part for part in (kills, partition, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--task", choices=["Plain", "Stateful"], default="Plain")
    for name, default in {
        "kills": 200,
        "stock-kills": 20,
        "workers": 3,
        "cost-steps": 6000,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which are otherwise deleted")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rw", ignore_cleanup_errors=True) as folder:
        home = (options.keep or Path(folder)).resolve()
        home.mkdir(exist_ok=True)
        for name in options.parts:
            parts[name](home, options)


if __name__ == "__main__":
    main()
