"""Tasks with torchmetrics objects."""

import torch
import torch.nn.functional as F
import torchmetrics as tm
from pydantic import BaseModel
from torch import nn
from torchmetrics import classification as kinds

import raywake


class RunningMean(tm.Metric):
    """A mean state, a sum that does not start at 0, and a result that depends on the order."""

    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.tensor(0.0), "mean")
        self.add_state("count", torch.tensor(5), "sum")
        self.add_state("seen", [], "cat")

    def update(self, values):
        self.count += len(values)
        self.mean += (values - self.mean).sum() / (self.count - 5)
        self.seen.append(values)

    def compute(self):
        seen = torch.cat(self.seen)
        return {"mean": self.mean, "count": self.count, "order": seen @ torch.arange(len(seen)).float()}


def every_kind():
    each = kinds.MulticlassRecall(3, average=None)
    total = tm.SumMetric()
    return {
        "auc": kinds.MulticlassAUROC(3),
        "right": kinds.MulticlassAccuracy(3, average="micro"),
        "each": each,
        "matrix": kinds.MulticlassConfusionMatrix(3),
        "all": tm.MetricCollection(
            {
                "f1": kinds.MulticlassF1Score(3),
                "wrong": kinds.MulticlassHammingDistance(3),
                "named": tm.ClasswiseWrapper(each.clone(), list("abc"), prefix="of_"),
            }
        ),
        "composed": 1 - (kinds.MulticlassPrecision(3) + kinds.MulticlassRecall(3)) / 2,
        "range": tm.MinMaxMetric(kinds.MulticlassAccuracy(3)),
        "pearson": tm.PearsonCorrCoef(),
        "outputs": tm.MultioutputWrapper(tm.MeanSquaredError(), 2),
        "square": total * (total + 0),
        "high": tm.MaxMetric(),
        "low": tm.MinMetric(),
        "own": RunningMean(),
    }


def feed(metrics, logits, batch, call=False):
    x, y = batch
    special = {"pearson": (logits[:, 0], x[:, 0]), "outputs": (logits[:, :2], x[:, :2])}
    special |= dict.fromkeys(("square", "high", "low", "own"), (logits[:, 0],))
    for name, metric in metrics.items():
        (metric if call else metric.update)(*special.get(name, (logits, y)))


def samples(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return x, torch.arange(count) % 3


class Scored(raywake.Task):
    class Config(BaseModel):
        call: bool = False
        fault: str = ""

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 3))

    def blocks(self, model):
        return list(model)

    def dataset(self, split):
        count = {"train": 32, "val": 23, "few": 8}.get(split)
        return count and torch.utils.data.TensorDataset(*samples(count))

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def build_metrics(self):
        return every_kind()

    def evaluate(self, model, batch):
        feed(self.context.metrics, model(batch[0]), batch, self.config.call)
        return {}

    def summarize(self, merged):
        return {"samples": merged["matrix"].sum()}


class Faulty(Scored):
    """Counts its samples as `seen`, with one of a user's slips."""

    kept = None
    summarize = raywake.Task.summarize

    def setup(self):
        self.classes = 3

    def build_metrics(self):
        self.kept = tm.SumMetric()
        metrics = {"seen": self.kept, "right": kinds.MulticlassAccuracy(3)}
        match self.config.fault:
            case "late":
                return metrics | {"right": kinds.MulticlassAccuracy(self.classes)}
            case "list":
                return list(metrics.values())
            case "function":
                return {"seen": len}
            case "shared":
                return metrics | {"again": 2 * self.kept}
            case "running":
                return {"seen": tm.RunningSum()}
        return metrics

    def loss(self, model, batch):
        if self.config.fault == "training" or (self.config.fault == "twice" and self.context.split):
            self.context.metrics["seen"].update(len(batch[1]))
        elif not self.context.split:
            self.kept.update(100)
        return super().loss(model, batch)

    def evaluate(self, model, batch):
        self.context.metrics["sen" if self.config.fault == "typo" else "seen"].update(len(batch[1]))
        if self.config.fault != "unused":
            self.context.metrics["right"].update(model(batch[0]), batch[1])
        return {"seen": 1.0} if self.config.fault == "taken" else {}
