"""What a small model on CPUs gains from its single all-reduce, against DDP, which every other model uses.

Both are whole runs on two Ray workers, and take turns. Setting `workers.bucket_size` selects DDP.
"""

import statistics
from tempfile import TemporaryDirectory

import raywake_service

ROUNDS = 3
KEYS = (
    "workers.count=2",
    "train.max_steps=300",
    "train.epochs=null",
    "eval.every=null",
    "checkpoint.monitor=null",
)
JOBS = {"lm-tiny": (), "digits": ("data.ray_data=shards",)}


def steps_per_second(job: str, *keys: str) -> float:
    with TemporaryDirectory(prefix="raywake-") as folder:
        run = raywake_service.train(job, [*KEYS, *JOBS[job], *keys, f"run.dir={folder}/run"])
        return statistics.median(
            row["train/steps_per_s"] for row in run.metrics if "train/steps_per_s" in row
        )


def main() -> None:
    for job in JOBS:
        rounds = [
            (steps_per_second(job), steps_per_second(job, "workers.bucket_size=25MB")) for _ in range(ROUNDS)
        ]
        flat, ddp = map(statistics.median, zip(*rounds, strict=True))
        ratios = [one / other for one, other in rounds]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"{job}: {flat:.1f} steps/s, and {ddp:.1f} with DDP: {flat / ddp:.2f}x ({spread})")


if __name__ == "__main__":
    main()
