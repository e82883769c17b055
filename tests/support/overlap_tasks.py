"""Tasks for the order of gradients, and for the time that each part of a step takes."""

import threading
import time

import torch
import torch.nn.functional as F
from torch import nn

from tasks import Regression

PAUSE_SECONDS = 0.2
reached_first_layer = threading.Event()
_pausing_in = ""


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(80, 80) for _ in range(6))
        self.head = nn.Linear(80, 1)
        self.first = nn.Linear(4, 80)

    def forward(self, x, reverse=False):
        x = self.first(x)
        if x.requires_grad:
            x.register_hook(lambda _: reached_first_layer.set())
        for layer in reversed(self.layers) if reverse else self.layers:
            x = layer(x).tanh()
        return self.head(x)


class FirstIsLast(Regression):
    def build_model(self):
        torch.manual_seed(0)
        return Backwards()


class Alternating(FirstIsLast):
    """The first step's gradients come in another order than those of the later ones."""

    def loss(self, model, batch):
        return F.mse_loss(model(batch["x"], reverse=self.context.step > 0).squeeze(1), batch["y"])


def pause(phase):
    if phase == _pausing_in:
        time.sleep(PAUSE_SECONDS)


class Pausing(torch.optim.SGD):
    def step(self, closure=None):
        pause("update")
        return super().step(closure)

    def state_dict(self):
        pause("saving")
        return super().state_dict()


class Pauses(Regression):
    """Sleeps in the phase that `file` names. For the exchange, rank 1 keeps rank 0 waiting."""

    def setup(self):
        global _pausing_in
        _pausing_in = self.config.file

    def collate(self, samples):
        pause("data")
        return super().collate(samples)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if loss.requires_grad:
            loss.register_hook(lambda _: pause("exchange" if self.context.rank else "forward_backward"))
        return loss
