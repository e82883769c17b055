"""Tasks whose state is lost, cannot be saved, or spoils an average."""

import time
import types
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune

import zoo_tasks
from tasks import Regression
from zoo_tasks import Animal


class Forgetting(Animal):
    passes = 0

    def before_pass(self, model, batch):
        self.passes += 1
        batch["y"] = batch["y"] + self.passes


class CountsValidation(Forgetting):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]

    def evaluate(self, model, batch):
        self.passes += 1
        return {}


class OwnGenerator(Animal):
    def setup(self):
        self.noise = types.SimpleNamespace(generator=torch.Generator().manual_seed(0))

    def before_pass(self, model, batch):
        batch["y"] = batch["y"] + torch.randn((), generator=self.noise.generator)


class Warming(nn.Module):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return x * self.passes / 10


class ForgettingLayer(Animal):
    def middle(self):
        return Warming()


class ByTheClock(Animal):
    def before_pass(self, model, batch):
        batch["y"] = batch["y"] + time.time() % 1


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for param in self.param_groups[0]["params"]:
            param.grad /= self.steps
        super().step()


class SavesOnly(Regression):
    def state_dict(self):
        return {"handle": object()}


class Unsavable(SavesOnly):
    def load_state_dict(self, state):
        pass


class Growing(Animal):
    def before_pass(self, model, batch):
        if not hasattr(model, "extra"):
            model.extra = nn.Parameter(torch.zeros(1))


class Shrinking(Animal):
    """It has one more parameter while the file exists."""

    def build_model(self):
        model = super().build_model()
        if Path(self.config.file).exists():
            model.gain = nn.Parameter(torch.ones(1))
        return model


class PrunedLate(Animal):
    def before_pass(self, model, batch):
        if self.context.step == 1:
            prune.l1_unstructured(model[0], "weight", 0.25)


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            context.layer(context.x).backward(grad)
        return None, context.x.grad


class OwnReentrant(Animal):
    def loss(self, model, batch):
        return model[3](Recompute.apply(model[1], model[0](batch["x"]))).square().mean()


Scripted = zoo_tasks.ScriptedPart


class RestingSpectral(zoo_tasks.FrozenOnce, zoo_tasks.SpectralNorm):
    pass


class Signed(nn.Module):
    """Either sign gives the same output, and their mean does not."""

    def __init__(self):
        super().__init__()
        self.register_buffer("sign", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.sign.neg_()
        return x / self.sign.square()


class Flipping(Animal):
    def build_model(self):
        return super().build_model().append(Signed())


class TwoInOne(torch.optim.Optimizer):
    """Wraps two optimizers, has no state_dict of its own, and keeps the rate to itself."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        first, *rest = self.param_groups[0]["params"]
        self.parts = [torch.optim.SGD([first], lr, momentum=0.9), torch.optim.AdamW(rest, lr)]

    def step(self, closure=None):
        for part in self.parts:
            part.step()


class SharingGroups(TwoInOne):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


class Expanded(Regression):
    def build_model(self):
        model = super().build_model()
        model.register_buffer("ones", torch.ones(1).expand(8))
        return model
