"""How long `raywake serve` takes over a store of 1,000 runs, one of which has a million rows of metrics.

python benchmarks/service.py RUN    # any finished run, of which all but the weights is copied
"""

import argparse
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

from raywake.storage.metrics_log import HistoryWriter, read_history
from raywake.storage.path import StoragePath

RUNS, ROWS = 1000, 1_000_000
NAMES = "loss", "lr", "grad_norm", "loss_scale", "steps_per_s", "samples_per_s", "data_wait", "epoch"


def fill(store: Path, model: Path) -> None:
    for number in range(RUNS):
        shutil.copytree(model, store / f"run-{number:04d}", ignore=shutil.ignore_patterns("*.safetensors"))
    writer = HistoryWriter(StoragePath.at(store / "run-0000"), 0)
    for step in range(1, ROWS + 1):
        scores = {} if step % 1000 else {f"val/{name}/loss": random.random() for name in ("base", "ema")}
        writer.add({"step": step, **{f"train/{name}": random.random() for name in NAMES}, **scores})
        if step % 500 == 0:
            writer.flush()


def timed(url: str) -> tuple[float, dict]:
    began = time.perf_counter()
    (response := requests.get(url)).raise_for_status()
    return time.perf_counter() - began, response.json()


def measure(url: str) -> None:
    for route in ("runs", "runs?after=run-0500&limit=200", "runs/run-0000"):
        print(f"{route}: {timed(f'{url}/v1/{route}')[0]:.2f} s")
    times = []
    while not times or not times[-1][1]["complete"]:
        times.append(timed(f"{url}/v1/runs/run-0000/metrics"))
    slowest = max(seconds for seconds, _ in times)
    print(
        f"metrics: first {times[0][0]:.2f} s, slowest {slowest:.2f} s, complete after {len(times)} requests"
    )
    print(f"metrics from then on: {timed(f'{url}/v1/runs/run-0000/metrics')[0]:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    model = parser.parse_args().run
    with tempfile.TemporaryDirectory() as store, socket.socket() as no_cluster:
        fill(Path(store), model)
        no_cluster.bind(("127.0.0.1", 0))
        options = f"--store={store}", "--port=0", f"--address=127.0.0.1:{no_cluster.getsockname()[1]}"
        command = sys.executable, "-m", "raywake_service", "serve", *options
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
            try:
                measure(service.stdout.readline().strip())
            finally:
                service.terminate()
        began = time.perf_counter()
        read_history(StoragePath.at(f"{store}/run-0000"))
        print(f"reading every row, as `raywake show` does: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
