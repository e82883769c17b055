"""A small convolutional classifier for MNIST-1D, to tune with `raywake tune cnn.yaml`."""

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from signals import FEATURES, SPLITS, SignalTask, encoder
from torch import nn


class Cnn(SignalTask):
    class Config(BaseModel):
        dropout: float = 0.0

    config: Config
    metric_names = ("accuracy",)

    def build_model(self) -> nn.Module:
        return nn.Sequential(encoder(), nn.Dropout(self.config.dropout), nn.Linear(FEATURES, 10))

    def dataset(self, split: str) -> list[dict]:
        return [{"x": self.x[row], "y": self.y[row]} for row in SPLITS[split]]

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        return F.cross_entropy(model(batch["x"]), batch["y"])

    def evaluate(self, model: nn.Module, batch: dict) -> dict:
        return {"accuracy": model(batch["x"]).argmax(1) == batch["y"]}
