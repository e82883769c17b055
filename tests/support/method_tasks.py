"""Tasks with a teacher, with several optimizers, and with a run's controls."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from tasks import Regression


def seeded(model):
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        nn.init.normal_(param, std=0.5, generator=generator)
    return model


def layers(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 7).requires_grad_(False)
        self.encoder = nn.Sequential(layers(7, 9, 7), layers(7, 5, 7))
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        return self.head(self.encoder(self.stem(x))).squeeze(1)


class Distilled(Regression):
    """The student is pulled toward what the average makes of a shifted input."""

    def build_model(self):
        return seeded(Student())

    def blocks(self, model):
        return model.encoder

    def teacher(self):
        return self.context.average()

    def loss(self, model, batch):
        target = self.teacher()(batch["x"] + 0.5)
        output = model(batch["x"])
        return F.mse_loss(output, batch["y"]) + F.mse_loss(output, target)


class NormedTeacher(Distilled):
    """The teacher runs after the student, and is put in train mode only once."""

    def build_model(self):
        model = Student()
        model.encoder[0].insert(1, nn.BatchNorm1d(9))
        model.encoder[0][0].bias = None  # its gradient would be rounding noise
        model.encoder[1].insert(1, nn.Dropout(0.2 * self.config.at))
        return seeded(model)

    def loss(self, model, batch):
        output, teacher = model(batch["x"]), self.teacher()
        if self.context.step == 0:
            teacher.train()
        return F.mse_loss(output, batch["y"]) + F.mse_loss(output, teacher(batch["x"] + 0.5))


class TeacherOnlyInEvaluation(Distilled):
    metric_names = ("gap",)

    def loss(self, model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"])

    def evaluate(self, model, batch):
        return {"gap": (model(batch["x"]) - self.teacher()(batch["x"])).abs()}


class TeacherOnOneRank(Distilled):
    def loss(self, model, batch):
        if self.context.rank == 1:
            self.teacher()
        return F.mse_loss(model(batch["x"]), batch["y"])


class WritesToTeacher(Distilled):
    def after_step(self, model):
        self.teacher().head.weight.clamp_(-0.1, 0.1)


class LoraTeacher(Distilled):
    def build_model(self):
        import peft

        config = peft.LoraConfig(r=2, target_modules=r"encoder\.\d\.0")
        return seeded(peft.get_peft_model(Student(), config))


class Adversarial(Regression):
    """A conditional Wasserstein GAN with a gradient penalty. Nothing in it is random or detached."""

    def build_model(self):
        return seeded(nn.ModuleDict({"generator": layers(4, 6, 1), "critic": layers(5, 7, 1)}))

    def generate(self, model, x):
        return model["generator"](x)

    def loss(self, model, batch):
        x, y = batch.pop("x"), batch["y"].mul_(2)[:, None]  # the next phase must not see these changes
        fake, real = torch.cat([x, self.generate(model, x)], 1), torch.cat([x, y], 1)
        if self.context.phase in ("generator", None):
            return -model["critic"](fake).mean()
        score = model["critic"](real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        penalty = slope.square().sum(1).mean()
        if self.context.phase == "penalty":
            return penalty
        return F.softplus(model["critic"](fake)).mean() + F.softplus(-score).mean() + 0.1 * penalty


class NormedCritic(Adversarial):
    def build_model(self):
        model = super().build_model()
        model["critic"].insert(2, nn.BatchNorm1d(7))
        return model


class CheckpointedGenerator(Adversarial):
    def generate(self, model, x):
        return checkpoint(model["generator"], x.clone().requires_grad_(), use_reentrant=True)


class LateCritic(Adversarial):
    def loss(self, model, batch):
        if self.context.phase == "critic" and self.context.step < 3:
            return torch.zeros(())
        return super().loss(model, batch)


class BrokenPenalty(Adversarial):
    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.nan if self.context.phase == "penalty" else 1)


class Tokenwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 4)
        self.blocks = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 6))
        self.head = nn.Linear(6, 1)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids))).squeeze(1)


class Embedded(Regression):
    def build_model(self):
        return seeded(Tokenwise())

    def loss(self, model, batch):
        return F.mse_loss(model(batch["id"]), batch["y"])


SCHEDULERS = {
    "one_cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, 5 * optimizer.defaults["lr"], total_steps=steps
    ),
    "restarts": lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "cyclic": lambda optimizer, _: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, 2, mode="triangular2"),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "sequence": lambda optimizer, _: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 3])], [2]
    ),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
    "plateau_max": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, "max"),
    "text": lambda optimizer, _: "cosine",
}
SCORES = [5.0, 4.0, 4.5, 3.0, 3.0, float("nan"), 3.5, 3.2, 1.0, 2.0, 2.0, 2.0]  # of step 1, 2, ...


class Scheduled(Regression):
    def build_scheduler(self, optimizer):
        return SCHEDULERS[self.config.file](optimizer, self.context.total_steps)


class SetsRateByHand(Regression):
    def build_scheduler(self, optimizer):
        self.optimizer = optimizer

    def after_validation(self, model, scores):
        self.optimizer.param_groups[0]["lr"] /= 2


class Scripted(Regression):
    """Its validation loss follows `SCORES`."""

    def evaluate(self, model, batch):
        return {"loss": torch.tensor(SCORES[self.context.step - 1])}


class OnPlateau(Scripted, Scheduled):
    pass


class Stops(Regression):
    """The last rank calls `context.stop` at step `at`, in the hook that `file` names."""

    def stop_in(self, hook, step):
        is_last_rank = self.context.rank == self.context.world_size - 1 or hook == "summarize"
        if hook == self.config.file and step == self.config.at and is_last_rank:
            self.context.stop(f"enough, says {hook}")

    def loss(self, model, batch):
        if model.training:
            self.stop_in("loss", self.context.step + 1)
        return super().loss(model, batch)

    def summarize(self, merged):
        self.stop_in("summarize", self.context.step)
        return {}


class StopsInHooks(Stops):
    def after_step(self, model):
        self.stop_in("after_step", self.context.step)

    def after_validation(self, model, scores):
        self.stop_in("after_validation", self.context.step)


class Hooked(Distilled):
    """Keeps a record of its hooks, and changes the model in them. Step `at` is not finite."""

    def __init__(self):
        self.calls = []

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def loss(self, model, batch):
        is_bad = model.training and self.context.step + 1 == self.config.at
        return super().loss(model, batch) * (torch.nan if is_bad else 1)

    def after_step(self, model):
        assert not torch.is_grad_enabled()
        model.head.weight.clamp_(-0.3, 0.3)
        self.calls.append(["step", self.context.step, self.context.total_steps])
        self.context.log("draw", torch.rand(()))

    def after_validation(self, model, scores):
        assert not torch.is_grad_enabled()
        assert not model.training
        x = torch.ones(1, 4, device=self.context.device)
        seen = torch.tensor([scores.get("val/ema/loss", 0.0), float(torch.rand(()))], dtype=torch.float64)
        dist.all_reduce(largest := seen.clone(), dist.ReduceOp.MAX)
        assert torch.equal(largest, seen)
        self.calls.append(["validation", self.context.step])
        self.context.log("student", model(x).sum())
        self.context.log("teacher", self.teacher()(x).sum())
