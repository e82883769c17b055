"""How near rebuilt averages come to the ones that a run tracked directly.

raywake train lm-tiny run.dir=runs/posthoc ema.posthoc=true 'ema.averages={a: {sigma_rel: 0.08}}'
python benchmarks/posthoc.py runs/posthoc
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from raywake_service import Run


def exported(run: Run, *options: str) -> torch.Tensor:
    """All the weights of the last checkpoint, as `raywake export` gives them."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.safetensors")
        command = "export", run.path, "-o", path, "--checkpoint", "last", *options
        subprocess.run([sys.executable, "-m", "raywake_service", *command], check=True, capture_output=True)
        return torch.cat([tensor.flatten().double() for _, tensor in sorted(load_file(path).items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Run)
    run = parser.parse_args().run
    base = exported(run, "--weights", "base")
    for name, average in run.to_dict()["config"]["ema"]["averages"].items():
        if width := average["sigma_rel"]:
            tracked, rebuilt = exported(run, "--weights", name), exported(run, "--sigma-rel", str(width))
            error = (rebuilt - tracked).norm() / (tracked - base).norm()
            print(f"sigma_rel {width}: off by {error:.2%} of the tracked average's distance to the base")


if __name__ == "__main__":
    main()
