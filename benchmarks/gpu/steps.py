"""Whole training steps of a recipe in the real loop, beside a tuned bare loop of the same model.

The run reads shards, keeps an EMA, logs every 10 steps and saves every 100, as by default. The bare loop
does none of that: its batches lie ready in pinned memory. It is timed before the run and after it.
"""

import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raywake.config.input_path import PathContext
from raywake.job import Job
from raywake.storage.path import StoragePath
from raywake.training import loop, preflight
from raywake_service.config.compose import load_config
from report import Figure
from workloads import Workload

LR = 1e-4


def now(device: torch.device) -> float:
    torch.cuda.synchronize(device)
    return time.perf_counter()


class TimingRuntime:
    """Stands in for Ray. The loop asks it once a step whether to stop, and then it looks at the clock."""

    def __init__(self, device: torch.device, marks: Sequence[int]) -> None:
        self.device, self.streams, self.times = device, {}, []
        self._marks, self._done = marks, 0

    def stop_requested(self) -> bool:
        if self._done in self._marks:
            self.times.append(now(self.device))
        self._done += 1
        return self._done > self._marks[-1]

    def register(self, checkpoints: Sequence[Any]) -> None:
        pass

    def wait_for_pruning(self) -> None:
        pass

    def emit(self, event: Any) -> None:
        pass


def run_seconds(work: Workload, folder: Path, device: torch.device, period: int, rounds: int) -> list[float]:
    """For a step, in each round of `period` steps. Every round has a save."""
    keys = {"run": {"dir": str(folder)}, "optim": {"lr": LR}, "eval": {"every": None}}
    keys |= {"workers": {"count": 1, "compile": work.compile}, "checkpoint": {"every": period}}
    job = Job(load_config(keys | work.keys), PathContext(str(folder.parent)), StoragePath.at(folder))
    preflight.prepare(job)
    first = period * 9 // 10  # just before a save, so that a round holds the whole of its write
    runtime = TimingRuntime(device, range(first, first + period * rounds + 1, period))
    loop.train(job, runtime)
    return [(end - start) / period for start, end in itertools.pairwise(runtime.times)]


class BareLoop:
    def __init__(self, work: Workload, device: torch.device) -> None:
        self._model, self._loss = work.tuned(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), LR, fused=True)
        self._device, self._batches = device, itertools.cycle(work.batches())

    def seconds(self, steps: int) -> float:
        started = now(self._device)
        for batch in itertools.islice(self._batches, steps):
            batch = [tensor.to(self._device, non_blocking=True) for tensor in batch]
            with torch.autocast("cuda", torch.bfloat16):
                loss = self._loss(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
        return (now(self._device) - started) / steps


def figure(work: Workload, folder: Path, device: torch.device, period: int, rounds: int) -> Figure:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    bare = BareLoop(work, device)
    bare.seconds(period // 5)
    theirs = [bare.seconds(period // 2)]
    ours = run_seconds(work, folder, device, period, rounds)
    bare.seconds(period // 10)
    theirs.append(bare.seconds(period // 2))

    def described(times: list[float]) -> str:
        return f"{1000 * statistics.mean(times):.1f} ms ({1000 * min(times):.1f}-{1000 * max(times):.1f})"

    speed = statistics.mean(theirs) / statistics.mean(ours)
    return Figure(f"A step of {work.name}", described(ours), f"A bare loop: {described(theirs)}", speed, 0.97)
