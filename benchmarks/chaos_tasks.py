"""The tasks of chaos.py. They log each step that they begin, and stop where the file `last` says."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import raywake


def new_model() -> nn.Module:
    """With dropout and BatchNorm. A checkpoint has 18 MB."""
    first = nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*first, nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 8))


def new_data(count: int) -> TensorDataset:
    inputs = torch.randn(count, 64)
    return TensorDataset(inputs, inputs[:, :8].argmax(1))


def log_step(folder: Path, rank: int, step: int) -> bool:
    """Returns whether this step is the last."""
    with (folder / f"steps-{rank}").open("a") as file:
        file.write(f"{os.getpid()} {step} {time.time()}\n")
    return (folder / "last").exists() and step >= int((folder / "last").read_text())


class Plain(raywake.Task):
    class Config(raywake.Task.Config):
        alternate: bool = False  # recovery is on in even steps only

    def setup(self) -> None:
        if self.config.alternate:
            _alternate_recovery()

    def build_model(self) -> nn.Module:
        return new_model()

    def dataset(self, split: str) -> TensorDataset | None:
        return None if split == "test" else new_data(9600 if split == "train" else 200)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits = model(batch[0])
        if model.training:
            self.context.log("largest_logit", logits.max())
            if log_step(Path(self.context.work_dir).parents[1], self.context.rank, self.context.step):
                self.context.stop("the benchmark is over")
        return nn.functional.cross_entropy(logits, batch[1])


class Stateful(Plain):
    """Each rank has a running mean of its inputs, and `after_step` changes the weights."""

    def setup(self) -> None:
        super().setup()
        self.centre = torch.zeros(64)

    def state_dict(self) -> dict[str, Any]:
        return {"centre": self.centre}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.centre = state["centre"]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if model.training:
            self.centre = 0.9 * self.centre + 0.1 * batch[0].mean(0)
        return super().loss(model, (batch[0] - self.centre, batch[1]))

    def after_step(self, model: Any) -> None:
        model[-1].weight.mul_(0.999)


def _alternate_recovery() -> None:
    from raywake.training.loop import Loop

    before_step = Loop.before_step

    def switching(loop: Loop) -> None:
        loop.train_state.is_recoverable = loop.train_state.step % 2 == 0
        before_step(loop)

    Loop.before_step = switching
