"""How long `workers.count=0` takes to finish its first step, beside a plain torch loop of the same model.

Each is a new process, timed from the moment that its `import torch` returns.
"""

import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROUNDS = 5
START = """
import os, time, torch
imported = time.perf_counter()
data = torch.randn(64, 8)

def report():
    print(time.perf_counter() - imported, flush=True)
    os._exit(0)
"""
PLAIN = """
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
model(data).square().mean().backward()
optimizer.step()
report()
"""
RAYWAKE = """
import raywake, raywake_service

class Line(raywake.Task):
    def build_model(self):
        return torch.nn.Linear(8, 1)

    def dataset(self, split):
        return data

    def loss(self, model, batch):
        if self.context.step == 1:
            report()
        return model(batch).square().mean()

raywake_service.train({"train": {"max_steps": 9}, "workers": {"count": 0}}, task=Line)
"""


def seconds(program: str) -> float:
    with TemporaryDirectory(prefix="raywake-") as folder:
        Path(folder, "script.py").write_text(START + program)
        result = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout)


def main() -> None:
    rounds = [(seconds(RAYWAKE), seconds(PLAIN)) for _ in range(ROUNDS)]
    ours, plain = zip(*rounds, strict=True)
    for name, times in (("Raywake, workers.count=0", ours), ("A plain loop with torch's AdamW", plain)):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})")
    print(f"Ratio of the medians: {statistics.median(ours) / statistics.median(plain):.2f}x")


if __name__ == "__main__":
    main()
