"""Whole jobs beside hand-written ones, the memory of a worker under each strategy, and 1,024 ranks.

Each job is a command of its own with two CPU workers, and the contenders take turns. Run it while nothing
else runs.
"""

import argparse
import ctypes
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from hand_written import note_time
from thousand_ranks import simulate
from torch import nn

from raywake.recipes.classification.task import Classification
from raywake.recipes.language_model.task import LanguageModel

HERE = Path(__file__).parent.resolve()
RAYWAKE = sys.executable, "-m", "raywake_service", "train"
PEER = sys.executable, str(HERE / "hand_written.py")
DIGITS_EPOCH = 23  # steps


class Timed:
    def loss(self, model: nn.Module, batch: Any) -> Any:
        if model.training:
            note_time(self.context.step + 1)
        return super().loss(model, batch)


class Digits(Timed, Classification):
    pass


class Text(Timed, LanguageModel):
    pass


class Weighed(LanguageModel):
    """Notes what the worker holds between two steps, beyond what it held before it had a model."""

    def build_model(self) -> nn.Module:
        self.before = private_bytes()
        return super().build_model()

    def collate(self, samples: list[Any]) -> Any:
        if self.context.step == 4:  # the save of step 2 has ended, so its buffers count
            note = Path(os.environ["STEP_TIMES"]).with_name(f"rank-{self.context.rank}")
            note.write_text(str(private_bytes() - self.before))
        return super().collate(samples)


def private_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Result(NamedTuple):
    total: float  # seconds from start to exit
    start_up: float  # to the first step
    rate: float  # steps a second


def run(command: Sequence[str], folder: str) -> float:
    """Returns when it began."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # or stock Ray looks for cloud metadata
    settings = {"PYTHONPATH": str(HERE), "STEP_TIMES": f"{folder}/times", "HOME": folder}
    settings |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    began = time.time()
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return began


def timed(command: Sequence[str], warm_steps: int) -> Result:
    """The rate is by the clock, so it includes whatever happens between steps."""
    with tempfile.TemporaryDirectory() as folder:
        began = run(command, folder)
        total = time.time() - began
        times = [float(line.split()[1]) for line in Path(folder, "times").read_text().splitlines()]
    return Result(total, times[0] - began, (len(times) - 1 - warm_steps) / (times[-1] - times[warm_steps]))


def compare(title: str, commands: dict[str, Sequence[str]], warm_steps: int, rounds: int) -> None:
    """The first command is the peer."""
    results = [
        {name: timed(command, warm_steps) for name, command in commands.items()} for _ in range(rounds)
    ]
    print(f"\n{title}; medians of {rounds} rounds, with each ratio's range")
    peer = next(iter(commands))
    for name in commands:
        total, start_up, rate = map(statistics.median, zip(*(row[name] for row in results), strict=True))
        line = f"  {name:28}{total:6.1f} s, {start_up:4.1f} s before the first step, {rate:6.1f} steps/s"
        for label, field in {"time": "total", "steps/s": "rate"}.items() if name != peer else ():
            ratios = [getattr(row[name], field) / getattr(row[peer], field) for row in results]
            line += f"  {label} {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(line, flush=True)


def digits(rounds: int) -> None:
    ours = *RAYWAKE, "digits", "task.name=train:Digits", "train.epochs=5", "workers.gpu=false"
    commands = {
        "hand-written Ray Train": (*PEER, "digits", "5"),
        "Raywake, Ray Data": ours,
        "Raywake, shards": (*ours, "data.ray_data=shards"),
    }
    compare("digits, 5 epochs at batch 64; steps/s from the second epoch on", commands, DIGITS_EPOCH, rounds)


def lm(rounds: int, steps: int = 800) -> None:
    keys = f"train.max_steps={steps}", "eval.every=null", "workers.gpu=false", "workers.threads=1"
    commands = {
        "bare DDP, fused AdamW": (*PEER, "lm", str(steps)),
        "Raywake, EMA + log + saves": (*RAYWAKE, "lm-tiny", "task.name=train:Text", *keys),
    }
    compare(f"lm-tiny, {steps} steps; steps/s from the 50th on", commands, 50, rounds)


def written(folder: str, rank: int) -> int:
    files = Path(folder).glob("runs/*/checkpoints/step-00000006/*.safetensors")
    writer = {file: int(file.name[5:10]) if file.name.startswith("rank-") else 0 for file in files}
    return sum(file.stat().st_size for file in writer if writer[file] == rank)


def state(rounds: int) -> None:
    task = {"name": "train:Weighed", "width": 1024, "layers": 4, "context": 8}
    keys = (
        f"task={json.dumps(task)}",
        "train={batch_size: 4, max_steps: 6}",
        "eval.every=null",
        "checkpoint.every=2",
    )
    print("\nMB that rank 0 / the last rank holds between steps, and writes of a checkpoint")
    for strategy, count in itertools.product(("ddp", "zero", "fsdp"), (1, 2, 4)):
        with tempfile.TemporaryDirectory() as folder:
            workers = {"count": count, "strategy": strategy, "gpu": False}
            run([*RAYWAKE, "lm-tiny", *keys, f"workers={json.dumps(workers)}"], folder)
            ranks = 0, count - 1
            holds = (f"{int(Path(folder, f'rank-{rank}').read_text()) / 1e6:5.0f}" for rank in ranks)
            writes = (f"{written(folder, rank) / 1e6:4.0f}" for rank in ranks)
            print(
                f"  {strategy:5}x{count}: holds {' / '.join(holds)}, writes {' / '.join(writes)}", flush=True
            )


def main() -> None:
    parts = {"digits": digits, "lm": lm, "state": state, "ranks": lambda rounds: simulate()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only or parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
