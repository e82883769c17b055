"""Checks and times Raywake on one GPU, with no Ray and no network. `make gpu-check` runs it.

It runs the tests that need a GPU, times the update and whole steps, and prints one table. The exit status
is 1 if a test fails or the Triton kernel is not in use. A missed target only shows in the table.
"""

import argparse
import os
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import steps
import update
from raywake.devices import select_device
from raywake.optim.kernels.dispatch import describe_kernel
from raywake.optim.kernels.table import Algorithm
from raywake_service.processes import usable_cores
from report import Figure, table
from workloads import Gpt2, ResNet50

ROOT = Path(__file__).parents[2]
TEST_FILES = (  # these import no Ray
    "training/test_gpu_runs.py",
    "training/test_devices.py",
    "optim/test_triton.py",
    "optim/test_optimizers.py",
    "optim/test_compact.py",
    "ema/test_ema.py",
)
PARTS = ["tests", "update", "gpt2", "resnet"]
MOST_TEST_PROCESSES = 12


def run_tests(toy: bool, processes: int) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    command += [f"--numprocesses={processes if processes > 1 else 0}", *(["--shadow"] if toy else [])]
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


def shadow_gpu() -> AbstractContextManager[object]:
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.insert(0, str(ROOT / "tests/support"))
    return import_module("shadow").shadow_gpu()


def check(parts: list[str], toy: bool, processes: int) -> bool:
    device = select_device(use_gpu=True)
    if device.type != "cuda":
        sys.exit(f"torch {torch.__version__} finds no GPU here.")
    kernel = describe_kernel(device, 1, Algorithm.ADAM)
    if kernel != "the fused Triton kernel":
        sys.exit(f"The update would run on {kernel}.")

    passed, summary = run_tests(toy, processes) if "tests" in parts else (True, "not run")
    figures = measure(parts, device, toy)
    machine = torch.cuda.get_device_name(device) + (
        ", at toy sizes, so the times mean nothing" if toy else ""
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{machine}; {versions}. The update runs on {kernel}. Tests: {summary}\n\n{table(figures)}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--toy", action="store_true", help="tiny models on the shadow GPU, which needs no GPU"
    )
    processes = min(MOST_TEST_PROCESSES, usable_cores())
    parser.add_argument("--processes", type=int, default=processes, help="that run the tests")
    options = parser.parse_args()
    with shadow_gpu() if options.toy else nullcontext():
        passed = check(options.parts, options.toy, options.processes)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
