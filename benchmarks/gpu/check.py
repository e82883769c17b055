"""Checks and times Raywake on one GPU, with no Ray and no network. `make gpu-check` runs it.

It runs the tests that need a GPU, times the update and whole steps, and prints one table. The exit status
is 1 if a test fails or the Triton kernel is not in use. A missed target only shows in the table.
"""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import steps
import update
from raywake.optim.kernels.dispatch import describe_kernel
from raywake.optim.kernels.table import Algorithm
from report import Figure, table
from workloads import Gpt2, ResNet50

ROOT = Path(__file__).parents[2]
TEST_FILES = (  # these import no Ray
    "training/test_gpu_runs.py",
    "training/test_devices.py",
    "optim/test_triton.py",
    "optim/test_optimizers.py",
    "ema/test_ema.py",
)
PARTS = ["tests", "update", "gpt2", "resnet"]
MOST_TEST_PROCESSES = 12


def run_tests(toy: bool) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line. Without a GPU they can only be collected."""
    processes = min(MOST_TEST_PROCESSES, os.cpu_count() or 1)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    command += ["--collect-only", "-q"] if toy else [f"--numprocesses={processes}"]
    command += [f"tests/workers/{name}" for name in TEST_FILES]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(result.stdout, file=sys.stderr)
    return result.returncode == 0, result.stdout.strip().rpartition("\n")[2]


def measure(parts: list[str], device: torch.device, toy: bool) -> list[Figure]:
    figures = []
    period, rounds = (10, 1) if toy else (100, 3)
    with TemporaryDirectory(prefix="raywake-") as scratch:
        gpt2 = Gpt2(Path(scratch, "gpt2"), toy)
        if "update" in parts:
            figures += update.figures("GPT-2 124M", gpt2.model(), device)
        if "gpt2" in parts:
            figures.append(steps.figure(gpt2, Path(scratch, "gpt2", "run"), device, period, rounds))
        if "resnet" in parts:
            resnet = ResNet50(Path(scratch, "resnet"), toy)
            figures.append(steps.figure(resnet, Path(scratch, "resnet", "run"), device, period, rounds))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--toy", action="store_true", help="tiny models on the CPU, to try the command itself"
    )
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no GPU here.")
    device = torch.device("cpu" if options.toy else "cuda:0")
    kernel = describe_kernel(device, 1, Algorithm.ADAM)
    if not options.toy and kernel != "the fused Triton kernel":
        sys.exit(f"The update would run on {kernel}.")

    passed, summary = run_tests(options.toy) if "tests" in options.parts else (True, "not run")
    figures = measure(options.parts, device, options.toy)
    machine = "A CPU, at toy sizes" if options.toy else torch.cuda.get_device_name(device)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{machine}; {versions}. The update runs on {kernel}. Tests: {summary}\n\n{table(figures)}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
