"""Validation loss with bf16 weights and compact optimizer state, beside the same runs in fp32.

python benchmarks/compact_quality.py

`lm-tiny` is the ready config. `distilgpt2` fine-tunes all the weights of that model on the same text, at a
rate at which most updates are below a bf16 weight's last place.

Rounding a model to bf16 costs some loss, however it was trained. So each run's weights are scored in both
types, and compared with the fp32 run's in the same type. The exit status is 1 if a mean over the seeds
differs by 0.5% or more.
"""

import argparse
import json
import statistics
import subprocess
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
# The weights' type and `optim.state`. The first is the reference.
FORMATS = [("float32", "fp32"), ("float32", "int8"), ("bfloat16", "bf16"), ("bfloat16", "int8")]
WEIGHTS = "base", "ema"
LIMIT = 0.005
Losses = dict[tuple[str, str], float]  # by the weights, and the type that they are scored in


def final_losses(job: dict[str, Any], dtype: str, state: str, seed: int, threads: int) -> Losses:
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
        scores = {dtype: raywake_service.Run(f"{folder}/run").metrics[-1]}
        other = "bfloat16" if dtype == "float32" else "float32"
        command = "eval", f"{folder}/run", f"task.dtype={other}", "--json"
        scores[other] = json.loads(
            subprocess.check_output([sys.executable, "-m", "raywake_service", *command])
        )
    return {(name, kind): row[f"val/{name}/loss"] for kind, row in scores.items() for name in WEIGHTS}


def compare(name: str, seeds: int, threads: int) -> bool:
    reference: Losses = {}
    worst = 0.0
    for dtype, state in FORMATS:
        runs = [final_losses(JOBS[name], dtype, state, seed, threads) for seed in range(seeds)]
        for weights, scored_in in sorted(runs[0]):
            losses = [run[weights, scored_in] for run in runs]
            mean = statistics.mean(losses)
            change = mean / reference.setdefault((weights, scored_in), mean) - 1
            worst = max(worst, abs(change))
            what = f"{name}, {dtype}, state {state}, {weights} scored in {scored_in}"
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"{what}: {mean:.4f} ({each}) {change:+.2%}", flush=True)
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
