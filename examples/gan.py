"""A GAN that makes MNIST-1D signals, with an EMA generator. From this folder: raywake train gan.yaml"""

import torch
import torch.nn.functional as F
from signals import LENGTH, SPLITS, Samples, SignalTask
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

NOISE, WIDTH = 32, 128


def generator() -> nn.Module:
    first, second, last = nn.Linear(NOISE, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, LENGTH)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), last)


def critic() -> nn.Module:
    layers = nn.Linear(LENGTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
    first, second, last = map(spectral_norm, layers)
    return nn.Sequential(first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), last)


def frechet_distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Between Gaussians fitted to two sets of rows: FID's formula, on the signals themselves."""
    first, second = a.T.cov(), b.T.cov()
    shared = torch.linalg.eigvals(first @ second).sqrt().real.sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + (first + second).trace() - 2 * shared)


class Gan(SignalTask):
    metric_names = ("frechet_distance",)

    def build_model(self) -> nn.Module:
        return nn.ModuleDict({"generator": generator(), "critic": critic()})

    def dataset(self, split: str) -> Samples:
        return Samples(SPLITS[split], lambda row: {"real": self.x[row], "noise": torch.randn(NOISE)})

    def loss(self, model: nn.ModuleDict, batch: dict) -> torch.Tensor:
        """Called for each phase in each step. Only that phase's parameters get gradients."""
        fake = model.generator(batch["noise"])
        if self.context.phase == "critic":
            of_real, of_fake = model.critic(torch.cat([batch["real"], fake.detach()])).chunk(2)
            return (F.softplus(-of_real) + F.softplus(of_fake)).mean()
        return F.softplus(-model.critic(fake)).mean()

    def evaluate(self, model: nn.ModuleDict, batch: dict) -> dict:
        """Base and EMA get the same noise."""
        return {"real": batch["real"].tolist(), "fake": model.generator(batch["noise"]).tolist()}

    def summarize(self, merged: dict) -> dict:
        real, fake = (torch.tensor(merged[name], dtype=torch.float64) for name in ("real", "fake"))
        return {"frechet_distance": frechet_distance(real, fake)}
