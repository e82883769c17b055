"""A step with a teacher, as `workers.count=0` takes it, beside a hand-written one with `copy.deepcopy`.

The model is a small transformer. Each measurement is a new process, and the contenders take turns.
"""

import copy
import itertools
import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn

import raywake
import raywake_service

ROUNDS, THREADS = 5, 2
WARM_UP, TIMED = 4, 12  # steps
BATCH, TOKENS, WIDTH, LAYERS = 4, 32, 384, 6
DECAY = 0.99


def new_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)


def samples() -> torch.Tensor:
    return torch.randn(64, TOKENS, WIDTH)


def distillation_loss(student: nn.Module, teacher: nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        target = teacher(x)
    return F.mse_loss(student(F.dropout(x, 0.2)), target)


class Meter:
    """Called at the start of each step. It prints one figure, and ends the process."""

    def __init__(self, what: str) -> None:
        self.steps, self.started, self.profiler = itertools.count(), 0.0, None
        if what == "memory":
            self.profiler = torch.profiler.profile(profile_memory=True)
            self.profiler.start()

    def __call__(self) -> None:
        step = next(self.steps)
        if step == WARM_UP:
            self.started = time.perf_counter()
            if self.profiler:
                self.report(self.peak_bytes() / 1e6)
        elif step == WARM_UP + TIMED:
            self.report(TIMED / (time.perf_counter() - self.started))

    def peak_bytes(self) -> int:
        """The most that torch's allocator has held at once."""
        self.profiler.stop()
        events = [it for it in self.profiler.profiler.kineto_results.events() if it.name() == "[memory]"]
        return max(itertools.accumulate(it.nbytes() for it in sorted(events, key=lambda it: it.start_ns())))

    @staticmethod
    def report(figure: float) -> None:
        print(figure, flush=True)
        os._exit(0)


def by_hand(meter: Meter) -> None:
    """With torch's fused AdamW and one `foreach` call for the average, which is the fastest usual way."""
    torch.set_num_threads(THREADS)
    student = new_model()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)
    averages, weights = list(teacher.parameters()), list(student.parameters())
    for batch in itertools.cycle(samples().split(BATCH)):
        meter()
        distillation_loss(student, teacher, batch).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 1 - DECAY)


def with_raywake(meter: Meter) -> None:
    class Distillation(raywake.Task):
        def build_model(self) -> nn.Module:
            return new_model()

        def dataset(self, split: str) -> torch.Tensor | None:
            return samples() if split == "train" else None

        def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
            meter()
            return distillation_loss(model, self.context.average(), batch)

    config = {
        "workers": {"count": 0, "threads": THREADS, "gpu": False},
        "train": {"batch_size": BATCH},
        "optim": {"lr": 1e-4},
        "ema": {"decay": DECAY},
    }
    raywake_service.train(config, task=Distillation)


CONTENDERS = {"raywake": with_raywake, "by-hand": by_hand}


def measure(contender: str, what: str) -> float:
    with TemporaryDirectory(prefix="raywake-") as folder:
        command = [sys.executable, os.path.abspath(__file__), contender, what]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout)


def main() -> None:
    ours, theirs = (measure(name, "memory") for name in CONTENDERS)
    print(f"Peak tensor memory: {ours:.1f} MB, and {theirs:.1f} MB by hand: {ours / theirs:.3f}x")
    rounds = [[measure(name, "speed") for name in CONTENDERS] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [one / other for one, other in rounds]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    print(f"Steps/s: {ours:.2f}, and {theirs:.2f} by hand: {ours / theirs:.2f}x ({spread})")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        CONTENDERS[sys.argv[1]](Meter(sys.argv[2]))
    else:
        main()
