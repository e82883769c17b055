"""A mean teacher on MNIST-1D, with few labels. From this folder: raywake train mean_teacher.yaml"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from signals import FEATURES, SPLITS, Samples, SignalTask, augment, encoder
from torch import nn

TEMPERATURE = 0.5  # below 1, it sharpens the teacher's guesses


class MeanTeacher(SignalTask):
    class Config(BaseModel):
        labels_per_class: int = Field(2, ge=1)
        consistency: float = Field(1.0, ge=0)  # the weight of agreeing with the teacher; 0 for labels alone

    metric_names = ("accuracy",)

    def build_model(self) -> nn.Module:
        return nn.Sequential(encoder(), nn.Linear(FEATURES, 10))

    def dataset(self, split: str) -> Samples:
        if split != "train":
            return Samples(SPLITS[split], lambda row: {"x": self.x[row], "y": self.y[row]})
        classes = [np.flatnonzero(self.y[SPLITS["train"]] == digit) for digit in range(10)]
        labelled = np.concatenate(  # the run's seed chooses them
            [np.random.permutation(rows)[: self.config.labels_per_class] for rows in classes]
        )

        def sample(row: int) -> dict:
            """Two views of a signal without its label, and one of the few signals with theirs."""
            known = np.random.choice(labelled)
            views = {"student": augment(self.x[row]), "teacher": augment(self.x[row], noise=0)}
            return {"x": augment(self.x[known]), "y": self.y[known], **views}

        return Samples(SPLITS["train"], sample)

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        if not self.config.consistency:
            return F.cross_entropy(model(batch["x"]), batch["y"])
        logits, guesses = model(torch.cat([batch["x"], batch["student"]])).chunk(2)
        teacher = self.context.average().train()  # so it too uses the batch's statistics
        targets = (teacher(batch["teacher"]) / TEMPERATURE).softmax(1)
        disagreement = F.cross_entropy(guesses, targets)
        self.context.log("disagreement", disagreement)
        ramp = min(1, 3 * self.context.step / self.context.total_steps)  # at first the teacher knows nothing
        return F.cross_entropy(logits, batch["y"]) + ramp * self.config.consistency * disagreement

    def evaluate(self, model: nn.Module, batch: dict) -> dict:
        logits = model(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"]), "accuracy": logits.argmax(1) == batch["y"]}
