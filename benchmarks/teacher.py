"""A step with a teacher, as `workers.count=0` takes it, beside a hand-written one with `copy.deepcopy`.

The model is a small transformer. For memory, each contender has a process of its own. For speed they take
turns at every step in one process, since a shared machine's speed drifts by more than they differ.
"""

import copy
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn

import raywake
import raywake_service

ROUNDS, THREADS = 3, 2
WARM_UP, TIMED = 4, 50  # steps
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


def hand_written_steps() -> Iterator[None]:
    """With torch's fused AdamW and one `foreach` call for the average, which is the fastest usual way."""
    torch.set_num_threads(THREADS)
    student = new_model()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)
    averages, weights = list(teacher.parameters()), list(student.parameters())
    for batch in itertools.cycle(samples().split(BATCH)):
        yield
        distillation_loss(student, teacher, batch).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 1 - DECAY)


def train_with_raywake(before_step: Callable[[], None]) -> None:
    class Distillation(raywake.Task):
        def build_model(self) -> nn.Module:
            return new_model()

        def dataset(self, split: str) -> torch.Tensor | None:
            return samples() if split == "train" else None

        def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
            before_step()
            return distillation_loss(model, self.context.average(), batch)

    config = {
        "workers": {"count": 0, "threads": THREADS, "gpu": False},
        "train": {"batch_size": BATCH},
        "optim": {"lr": 1e-4},
        "ema": {"decay": DECAY},
    }
    raywake_service.train(config, task=Distillation)


def report(*figures: float) -> None:
    print(*figures, flush=True)
    os._exit(0)


def memory(contender: str) -> None:
    """The most bytes that torch's allocator holds at once, from before the model is built."""
    profiler, steps = torch.profiler.profile(profile_memory=True), itertools.count()

    def before_step() -> None:
        if next(steps) == WARM_UP:
            profiler.stop()
            events = [it for it in profiler.profiler.kineto_results.events() if it.name() == "[memory]"]
            events.sort(key=lambda event: event.start_ns())
            report(max(itertools.accumulate(event.nbytes() for event in events)))

    profiler.start()
    if contender == "raywake":
        train_with_raywake(before_step)
    for _ in hand_written_steps():
        before_step()


def speed() -> None:
    """A hand-written step runs between each two of Raywake's, which get all of the rest of the time."""
    theirs, marks = hand_written_steps(), []

    def before_step() -> None:
        marks.append(time.perf_counter())
        if len(marks) > 2 * (WARM_UP + TIMED):
            spans = [end - start for start, end in itertools.pairwise(marks[2 * WARM_UP :])]
            report(TIMED / sum(spans[1::2]), TIMED / sum(spans[::2]))
        next(theirs)
        marks.append(time.perf_counter())

    train_with_raywake(before_step)


def in_new_process(*arguments: str) -> list[float]:
    with TemporaryDirectory(prefix="raywake-") as folder:
        command = [sys.executable, os.path.abspath(__file__), *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return list(map(float, result.stdout.split()))


def main() -> None:
    ours, theirs = (in_new_process("memory", name)[0] / 1e6 for name in ("raywake", "by-hand"))
    print(f"Peak tensor memory: {ours:.3f} MB, and {theirs:.3f} MB by hand: {ours / theirs:.4f}x")
    rounds = [in_new_process("speed") for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [one / other for one, other in rounds]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    print(f"Steps/s: {ours:.2f}, and {theirs:.2f} by hand: {ours / theirs:.2f}x ({spread})")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or ["main"]
    {"main": main, "memory": memory, "speed": speed}[name](*arguments)
