"""Tasks whose weights are mostly frozen."""

import os

import torch
from torch import nn

from tasks import Regression

WIDTH = 301  # odd, so that the ranks' slices are not aligned


class Adapted(Regression):
    """A frozen body with a tied weight and batch statistics, and a small head that is trained."""

    class Config(Regression.Config):
        writes: str = ""  # how the task changes a frozen weight, after `at` steps
        fails: str = ""  # a file. If it is there, the fifth step deletes it and fails

    def build_model(self):
        torch.manual_seed(1)
        first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        second.weight = first.weight
        body = nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), first, nn.Tanh(), second)
        return nn.Sequential(body.requires_grad_(False), nn.Linear(WIDTH, 1))

    def dataset(self, split):
        return super().dataset("val" if split == "test" else split)

    def loss(self, model, batch):
        if self.config.fails and self.context.step == 4 and self.context.split is None:
            fail_once(self.config.fails)
        return super().loss(model, batch)


class Writing(Adapted):
    def after_step(self, model):
        if self.context.step != self.config.at:
            return
        values = model[0][2].weight.data
        if self.config.writes == "one":
            values[1, 100] += 1
        elif self.config.writes == "roll":
            values.copy_(values.roll(2, 0))


class Assigning(Adapted):
    """Its hooks give a frozen and a trained weight new memory, as a hand-written teacher's update does."""

    def after_step(self, model):
        model[0][2].weight.data = 0.9 * model[0][2].weight.data.t()
        model[1].weight.data = 0.9 * model[1].weight.data

    def after_validation(self, model, scores):
        self.after_step(model)


def fail_once(file):
    if os.path.exists(file):
        os.remove(file)
        raise ArithmeticError("scripted")
