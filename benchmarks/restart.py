"""How long a resume for one more step takes, by the number of checkpoints that the run keeps.

python benchmarks/restart.py --kept 2 1000 --workers 1 --root /tmp/restarts
"""

import argparse
import time

import torch

import raywake
import raywake_service


class Tiny(raywake.Task):
    def build_model(self):
        return torch.nn.Linear(4, 1)

    def dataset(self, split):
        return torch.ones(8, 4) if split != "test" else None

    def loss(self, model, batch):
        return model(batch).square().mean()


def train(location, kept, steps, workers):
    config = {
        "run": {"dir": location},
        "train": {"batch_size": 8, "max_steps": steps},
        "checkpoint": {"every": 1, "keep": kept},
        "eval": {"every": 1},
        "optim": {"lr": 1e-4, "schedule": "constant"},
        "workers": {"count": workers, "gpu": False},
    }
    raywake_service.train(config, task=Tiny)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="an empty directory, or a URI without options")
    parser.add_argument("--kept", type=int, nargs="+", default=[2, 1000])
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    train(f"{options.root}/warm-up", 1, 1, options.workers)
    for kept in options.kept:
        train(location := f"{options.root}/{kept}", kept, kept, workers=0)
        started = time.perf_counter()
        train(location, kept, kept + 1, options.workers)
        print(f"{kept} kept: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()
