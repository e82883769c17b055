"""Tasks for many workers: with blocks to shard, and with ways to go wrong on a cluster."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import raywake
from tasks import Noisy, Regression


class Layer(nn.Module):
    """Only sample 0 goes through `rare`, and nothing through `never`."""

    def __init__(self, width):
        super().__init__()
        self.wide, self.back = nn.Linear(width, 7), nn.Linear(7, width)
        self.rare, self.never = nn.Linear(width, 1), nn.Linear(2, 2)

    def forward(self, x, first):
        x = x + self.back(self.wide(x).tanh())
        return x + first[:, None] * self.rare(x) if first.any() else x


class Stack(nn.Module):
    """No worker count divides its sizes. It has a tied, a frozen and a single-number parameter."""

    def __init__(self, width=4):
        super().__init__()
        self.entry, self.exit = nn.Linear(4, width), nn.Linear(4, width)
        self.exit.weight = self.entry.weight
        self.entry.bias.requires_grad_(False)
        self.layers = nn.ModuleList([Layer(width), Layer(width)])
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("offset", torch.tensor([0.25]))

    def predict(self, batch):
        x = self.entry(batch["x"])
        for layer in self.layers:
            x = layer(x, first=batch["id"] == 0)
        return self.gain * (x * self.exit(batch["x"])).sum(1) + self.offset


class Stacked(Regression):
    def build_model(self):
        torch.manual_seed(0)
        return Stack()

    def blocks(self, model):
        return model.layers

    def param_groups(self, model):
        params = list(model.parameters())
        return [
            {"params": [param for param in params if param.ndim > 1]},
            {"params": [param for param in params if param.ndim < 2], "weight_decay": 0},
        ]

    def loss(self, model, batch):
        return F.mse_loss(model.predict(batch), batch["y"])


class Wide(Stacked):
    def build_model(self):
        return Stack(4096)


class OnMeta(Stacked):
    """Fails if more than one of its layers is ever whole under fsdp."""

    def build_model(self):
        with torch.device("meta"):
            return Stack()

    def initialize(self, model, module):
        whole = [layer for layer in model.layers if type(layer.wide.weight) is nn.Parameter]
        assert self.config.file != "sharded" or sum(not layer.wide.weight.is_meta for layer in whole) <= 1
        if module is model and self.config.file != "forgetful":
            model.gain.fill_(0.5)
            model.offset.fill_(0.25)
        super().initialize(model, module)


class Repeating(Stacked):
    """Calls the model as often as each batch needs, as generating text does."""

    metric_names = ("again",)

    def evaluate(self, model, batch):
        return {"again": [model.predict(batch) for _ in range(1 + int(batch["id"][0]) % 3)][-1]}


class NoisyBlocks(Noisy):
    def build_model(self):
        *body, head = super().build_model()
        return nn.Sequential(nn.Sequential(*body), head)

    def blocks(self, model):
        return [model[0]]


class Normed(Regression):
    """BatchNorm with nothing random."""

    def build_model(self):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8, bias=False), nn.Unflatten(1, (4, 2)), nn.BatchNorm1d(4), nn.Flatten()
        return nn.Sequential(nn.Sequential(*layers), nn.Tanh(), nn.Linear(8, 1))

    def blocks(self, model):
        return [model[0]]


class Counting(NoisyBlocks):
    """Logs how often the block has run in training."""

    def build_model(self):
        self.calls = []
        model = super().build_model()
        model[0][0].register_forward_hook(lambda layer, *_: self.calls.append(layer.training))
        return model

    def loss(self, model, batch):
        self.context.log("calls", sum(self.calls))
        return super().loss(model, batch)


class Compiling(Stacked):
    """Logs whether its layers ran compiled."""

    def build_model(self):
        model = super().build_model()
        model.layers[0].wide = Telling(4, 7, model.layers[0].wide)
        return model

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.context.log("compiled", model.layers[0].wide.compiled)
        return loss


class Telling(nn.Linear):
    def __init__(self, inputs, outputs, source):
        super().__init__(inputs, outputs)
        self.weight, self.bias, self.compiled = source.weight, source.bias, False

    def forward(self, x):
        self.compiled = torch.compiler.is_compiling()
        return super().forward(x)


class Faint(Stacked):
    """Its gradients are far below fp16's smallest number."""

    def loss(self, model, batch):
        return 1e-9 * super().loss(model, batch)


class Hangs(Regression):
    """Rank 1 never finishes step `at` + 1, while the file is there."""

    def loss(self, model, batch):
        if self.context.step == self.config.at and self.context.rank == 1 and Path(self.config.file).exists():
            os.unlink(self.config.file)
            self.wait_for_nothing()
        return super().loss(model, batch)

    def wait_for_nothing(self):
        time.sleep(3600)


class Extra(raywake.Task):
    def build_model(self):
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda module, state, *_: state.update(bias=state["bias"] * 2))
        return model

    def dataset(self, split):
        return torch.ones(4, 2)

    def loss(self, model, batch):
        return model(batch).sum()


class Masked(OnMeta):
    """Nothing gives its mask values."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("mask", torch.ones(2, 2, dtype=torch.bool, device="meta"))
        return model


class Penalised(Stacked):
    def loss(self, model, batch):
        penalty = sum(param.square().sum() for param in model.parameters())
        return model.predict(batch).sum() + penalty


class InBf16(raywake.Task):
    """Its weights start at 1, and every gradient lowers them."""

    class Config(raywake.Task.Config):
        dtype: str = "bfloat16"
        teacher: bool = False
        rows: int = 64

    def build_model(self):
        model = nn.Sequential(nn.Linear(37, 5, bias=False), nn.Linear(5, 1, bias=False))
        for param in model.parameters():
            nn.init.ones_(param)
        return model.to(getattr(torch, self.config.dtype))

    def dataset(self, split):
        return None if split == "test" else 1 + torch.rand(self.config.rows, 37)

    def loss(self, model, batch):
        inputs = batch.to(getattr(torch, self.config.dtype))
        target = 0.9 * self.context.average()(inputs) if self.config.teacher else 0
        return (model(inputs) - target).float().square().mean()
