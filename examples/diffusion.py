"""A small diffusion model that draws rings. From this folder: raywake train diffusion.yaml"""

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import nn

import raywake

SIZE = 12


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(SIZE * SIZE + 1, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(3)
        )
        self.outputs = nn.Linear(width, SIZE * SIZE)

    def forward(self, noisy: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        """Guesses the clean images from noisy ones. At time 0 there is no noise, at 1 nothing else."""
        x = self.inputs(torch.cat([noisy, 4 * time], dim=1))
        for layer in self.layers:
            x = x + F.silu(layer(x))
        return self.outputs(x)

    def sample(self, count: int, device: torch.device, steps: int = 20) -> torch.Tensor:
        x = torch.randn(count, SIZE * SIZE, device=device)
        for left in range(steps, 0, -1):
            x = x + (self(x, torch.full((count, 1), left / steps, device=device)) - x) / left
        return x


class Diffusion(raywake.Task):
    class Config(BaseModel):
        width: int = 256

    def build_model(self) -> nn.Module:
        return Denoiser(self.config.width)

    def dataset(self, split: str) -> torch.Tensor | None:
        """Rings of random place and size, with pixels from -1 to 1."""
        if split == "test":
            return None
        count, seed = (8192, 0) if split == "train" else (512, 1)
        x, y, radius = torch.rand(3, count, 1, 1, generator=torch.Generator().manual_seed(seed))
        grid = torch.arange(SIZE)
        distance = torch.hypot(grid[:, None] - 4 - 3 * y, grid - 4 - 3 * x)
        return (2 * torch.exp(-((distance - 2 - 2 * radius) ** 2)) - 1).flatten(1)

    def loss(self, model: Denoiser, batch: torch.Tensor) -> torch.Tensor:
        # Validation repeats the same draws for base and EMA and at every step, so the losses compare.
        time = torch.rand(len(batch), 1, device=batch.device)
        noisy = torch.lerp(batch, torch.randn_like(batch), time)
        return F.mse_loss(model(noisy, time), batch)

    def evaluate(self, model: Denoiser, batch: torch.Tensor) -> dict:
        """Adds no metric, but shows a row of samples in TensorBoard."""
        images = model.sample(8, batch.device).view(8, SIZE, SIZE)
        self.context.log_image("samples", torch.cat(list(images), dim=1) / 2 + 0.5)
        return {}
