"""BYOL on MNIST-1D, with the EMA as the teacher. From this folder: raywake train byol.yaml"""

import numpy as np
import torch
import torch.nn.functional as F
from signals import FEATURES, SPLITS, Samples, SignalTask, augment, encoder
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn


def head(inputs: int) -> nn.Module:
    first, last = nn.Linear(inputs, 256, bias=False), nn.Linear(256, 32, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(256), nn.ReLU(), last)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.projector, self.predictor = encoder(), head(FEATURES), head(32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.projector(self.encoder(x))


class Byol(SignalTask):
    metric_names = ("probe_accuracy",)

    def build_model(self) -> nn.Module:
        return Network()

    def dataset(self, split: str) -> Samples:
        """A split that is scored begins with the training signals, to which the probe is fitted."""
        rows = SPLITS["train"] if split == "train" else [*SPLITS["train"], *SPLITS[split]]
        return Samples(rows, self.sample)

    def sample(self, row: int) -> dict:
        x = self.x[row]
        return {"x": x, "y": self.y[row], "first": augment(x), "second": augment(x)}

    def loss(self, model: Network, batch: dict) -> torch.Tensor:
        """From each view, the student predicts what the teacher makes of the other."""
        teacher = self.context.average().train(model.training)  # so it too uses the batch's statistics
        views = torch.cat([batch["first"], batch["second"]])
        targets = teacher(views).roll(len(views) // 2, dims=0)
        return 2 - 2 * F.cosine_similarity(model.predictor(model(views)), targets).mean()

    def evaluate(self, model: Network, batch: dict) -> dict:
        return {"features": model.encoder(batch["x"]).tolist(), "labels": batch["y"].tolist()}

    def summarize(self, merged: dict) -> dict:
        """The linear probe, which is the only use of the labels."""
        features, labels, fitted = np.array(merged["features"]), merged["labels"], len(SPLITS["train"])
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        probe.fit(features[:fitted], labels[:fitted])
        return {"probe_accuracy": probe.score(features[fitted:], labels[fitted:])}
