"""What byol.py, mean_teacher.py and gan.py share: MNIST-1D, its augmentation, and a small encoder."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from torch import nn

import raywake

LENGTH, FEATURES = 40, 128
SPLITS = {"train": range(3000), "val": range(3000, 4000), "test": range(4000, 5000)}  # test is MNIST-1D's own

PLACES, RAMP = np.arange(LENGTH), np.linspace(-0.5, 0.5, LENGTH)
BLUR = np.exp(-0.5 * ((PLACES[:, None] - PLACES) / 1.1) ** 2)
BLUR /= np.linalg.norm(BLUR, axis=0)


@cache
def generate() -> tuple[np.ndarray, np.ndarray]:
    from mnist1d.data import make_dataset  # late: the workers do not need it

    data = make_dataset()
    return np.concatenate([data["x"], data["x_test"]], dtype="f4"), np.concatenate(
        [data["y"], data["y_test"]]
    )


class SignalTask(raywake.Task):
    """Generates the 5,000 signals once for the run, and has them as `x` and `y` in every process."""

    def prepare(self) -> None:
        self.x, self.y = generate()

    def save_assets(self, directory: Path) -> None:
        np.savez(directory / "signals.npz", x=self.x, y=self.y)

    def load_assets(self, directory: Path) -> None:
        with np.load(directory / "signals.npz") as arrays:
            self.x, self.y = arrays["x"], arrays["y"]


class Samples:
    """Makes a sample of each row when it is read. Random draws there are the same at any worker count."""

    def __init__(self, rows: range | list[int], make: Callable[[int], dict]) -> None:
        self.rows, self.make = rows, make

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict:
        return self.make(self.rows[index])


def augment(x: np.ndarray, noise: float = 0.3) -> np.ndarray:
    """Another width, place, height, slope and smooth noise: what MNIST-1D's generator varies in a digit."""
    width, place, height, slope = np.random.uniform([0.8, 0, 0.8, -2], [1.2, LENGTH, 1.2, 2])
    level = x - RAMP * (x @ RAMP) / (RAMP @ RAMP)
    moved = np.interp(PLACES * width + place, PLACES, level, period=LENGTH)
    return (height * moved + slope * RAMP + noise * np.random.randn(LENGTH) @ BLUR).astype("f4")


def encoder() -> nn.Sequential:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, LENGTH))]
    for inputs, outputs, size, stride in (1, 32, 5, 1), (32, 32, 5, 2), (32, 64, 3, 1), (64, FEATURES, 1, 1):
        convolution = nn.Conv1d(inputs, outputs, size, stride, size // 2, padding_mode="circular", bias=False)
        # A BatchNorm in the head would cancel a last bias, and Adam would move it by rounding errors alone.
        layers += [convolution, nn.BatchNorm1d(outputs, affine=outputs != FEATURES), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten())
