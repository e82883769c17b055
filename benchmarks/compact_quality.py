"""Validation loss with bf16 weights and compact optimizer state, beside the same runs in fp32.

python benchmarks/compact_quality.py

`lm-tiny` is the ready config. `distilgpt2` fine-tunes all the weights of that model on the same text, at a
rate at which most updates are below a bf16 weight's last place. The exit status is 1 if the mean over the
seeds differs from fp32's by 0.5% or more.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any

import raywake_service

JOBS: dict[str, dict[str, Any]] = {
    "lm-tiny": {"extends": "lm-tiny", "task": {}, "train": {}, "optim": {}},
    "distilgpt2": {
        "task": {"name": "language_model", "model": "distilbert/distilgpt2", "context": 64},
        "train": {"batch_size": 2, "max_steps": 100},
        "optim": {"lr": 2e-5},
        "ema": {"decay": 0.9, "warmup": "ratio"},
        "eval": {"batch_size": 4, "limit_batches": 8},
    },
}
FORMATS = [("float32", "fp32"), ("bfloat16", "bf16"), ("bfloat16", "int8")]  # the first is the reference
WEIGHTS = "base", "ema"
LIMIT = 0.005


def final_losses(job: dict[str, Any], dtype: str, state: str, seed: int, threads: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        config = job | {
            "run": {"dir": f"{folder}/run", "seed": seed},
            "task": job["task"] | {"dtype": dtype},
            "workers": {"count": 0, "threads": threads},
            "train": job["train"] | {"precision": "fp32"},
            "optim": job["optim"] | {"state": state},
            "eval": job.get("eval", {}) | {"every": 10**6},  # the last step is always scored
            "checkpoint": {"every": None, "every_seconds": None, "final": None},
            "log": {"every": 100, "tensorboard": False},
        }
        raywake_service.train(config)
        last = raywake_service.Run(f"{folder}/run").metrics[-1]
    return {name: last[f"val/{name}/loss"] for name in WEIGHTS}


def compare(name: str, seeds: int, threads: int) -> bool:
    reference: dict[str, float] = {}
    worst = 0.0
    for dtype, state in FORMATS:
        runs = [final_losses(JOBS[name], dtype, state, seed, threads) for seed in range(seeds)]
        for weights in WEIGHTS:
            losses = [run[weights] for run in runs]
            mean = statistics.mean(losses)
            change = mean / reference.setdefault(weights, mean) - 1
            worst = max(worst, abs(change))
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"{name}, {dtype}, state {state}, {weights}: {mean:.4f} ({each}) {change:+.2%}", flush=True)
    return worst < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=JOBS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    names = [options.only] if options.only else JOBS
    agreed = [compare(name, options.seeds, options.threads) for name in names]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
