"""Tasks with the mistakes that habits from other trainers lead to, and similar ones that are right."""

import torch
import torch.nn.functional as F
from torch import nn

from tasks import Regression


class HeadsOnTheTask(Regression):
    def build_model(self):
        model = super().build_model()
        self.head, self.scales = nn.Linear(1, 1), {"y": nn.Parameter(torch.ones(()))}
        self.frozen, self.unused = nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)
        self.same = model
        return model

    def loss(self, model, batch):
        self.output = self.frozen(self.head(model(batch["x"]))) * self.scales["y"]
        return F.mse_loss(self.output.squeeze(1), batch["y"])


class ForeignHooks(Regression):
    def after_steps(self, model):
        pass

    def validation_step(self, model, batch):
        pass

    def configure_optimizers(self):
        pass


class Helpers(Regression):
    def block(self):
        return nn.Linear(1, 1)

    def build_model(self):
        return nn.Sequential(super().build_model(), *[self.block() for _ in range(2)])

    def collate_fn(self, samples):
        return super().collate(samples)

    def collate(self, samples):
        return getattr(self, f"collate_{'fn'}")(samples)


class NoComma(Regression):
    metric_names = "error"

    def evaluate(self, model, batch):
        return {"error": (model(batch["x"]).squeeze(1) - batch["y"]).abs()}


class ColumnsInATuple(Regression):
    def dataset(self, split):
        return torch.randn(20, 4), torch.randn(20)


class ColumnsInADict(Regression):
    def dataset(self, split):
        return {"x": torch.randn(20, 4), "y": torch.randn(20)}
