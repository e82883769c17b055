"""Tasks that fail where a test tells them to, once. `task.file` is a folder, made by `script`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import raywake
from raywake.storage.path import StoragePath

PHASES = 'optim.phases={A: {match: "0.*"}, B: {match: "1.*"}}'


def script(folder, *failures):
    """Each failure is "PLACE-STEP-RANK", for a kill, or "PLACE-STEP-RANK-error". Returns the setting."""
    folder.mkdir(exist_ok=True)
    for name in failures:
        (folder / f"at-{name}").touch()
    return f"task.file={folder}"


def unmet(folder):
    return sorted(path.name for path in folder.glob("at-*"))


def begun(folder, rank):
    """The process and the step of each training step that this rank has begun."""
    return [tuple(map(int, line.split())) for line in (folder / f"steps-{rank}").read_text().splitlines()]


class Plain(raywake.Task):
    """No state of its own, but dropout, BatchNorm, and a logged value that differs between the ranks."""

    class Config(raywake.Task.Config):
        file: str
        width: int = 16

    def setup(self):
        folder, rank, write = Path(self.config.file), self.context.rank, StoragePath.write
        self.fail_at("setup", 0)
        if not any(folder.glob(f"at-saving-*-{rank}")) or hasattr(write, "is_scripted"):
            return

        def scripted(path, name, *chunks):
            if name == "state.json" and (step := path.name.removeprefix("step-").lstrip("0")):
                if (folder / f"at-saving-{step}-{rank}").exists():
                    time.sleep(0.5)  # for training to go on meanwhile
                self.fail_at("saving", step)
            write(path, name, *chunks)

        scripted.is_scripted, StoragePath.write = True, scripted

    def fail_at(self, place, step=None):
        name = f"at-{place}-{self.context.step if step is None else step}-{self.context.rank}"
        if (path := Path(self.config.file, name)).exists():
            path.unlink()
            time.sleep(0.1)  # for the other ranks to get as far as they can
            os.kill(os.getpid(), signal.SIGKILL)
        if (path := Path(self.config.file, f"{name}-error")).exists():
            path.unlink()
            raise ArithmeticError(f"scripted, in {place}")

    def build_model(self):
        width = self.config.width
        first = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2))
        return nn.Sequential(first, nn.Linear(width, 1))

    def dataset(self, split):
        inputs = torch.randn(120, 6)
        inputs = {"train": inputs[:96], "val": inputs[96:]}.get(split)
        return None if inputs is None else torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))

    def loss(self, model, batch):
        output = model(batch[0])
        if model.training:
            self.note_step()
            self.context.log("output", output.mean())
            self.fail_at(f"loss{self.context.phase or ''}")
            output.register_hook(lambda _: self.fail_at("backward"))
        return nn.functional.mse_loss(output, batch[1])

    def note_step(self):
        if self.context.phase in (None, "A"):
            with Path(self.config.file, f"steps-{self.context.rank}").open("a") as file:
                print(os.getpid(), self.context.step, file=file)

    def evaluate(self, model, batch):
        self.fail_at("evaluate")
        return {}


class Stateful(Plain):
    """Each rank has a running mean of its own, which is half changed when a loss fails."""

    def setup(self):
        super().setup()
        self.centre = torch.zeros(6)

    def state_dict(self):
        return {"centre": self.centre}

    def load_state_dict(self, state):
        self.centre = state["centre"]

    def loss(self, model, batch):
        if model.training:
            self.centre = 0.7 * self.centre + 0.3 * batch[0].mean(0)
        return super().loss(model, (batch[0] - self.centre, batch[1]))


class Counting(nn.Linear):
    """Its count differs between the ranks, and is extra state."""

    seen = 0.0

    def forward(self, inputs):
        self.seen += float(inputs.detach().sum()) if self.training else 0
        return super().forward(inputs) + 1e-3 * self.seen

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Hooked(Stateful):
    """Both hooks change the weights and the task's state, and are not safe to run twice."""

    def build_model(self):
        return nn.Sequential(super().build_model()[0], Counting(self.config.width, 1))

    def after_step(self, model):
        model[1].weight.mul_(0.99)
        self.centre = self.centre + 0.01
        self.context.log("centre", self.centre.sum())
        self.fail_at("after_step")

    def after_validation(self, model, scores):
        model[1].bias.add_(0.01)
        self.centre = 0.9 * self.centre
        self.context.log("centre", self.centre.sum())
        self.fail_at("after_validation")


class Undeclared(Plain):
    """From step 3 on, the forward pass changes a buffer that is in no `state_dict`. From 5 on, a weight."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("drift", torch.zeros(6), persistent=False)
        return model

    def loss(self, model, batch):
        with torch.no_grad():
            if model.training and self.context.step >= 3:
                model.drift += 0.1 * batch[0].mean(0)
            if model.training and self.context.step >= 5:
                model[1].weight.mul_(0.98)
        return super().loss(model, (batch[0] + model.drift, batch[1]))


class WritesData(Plain):
    """Its forward pass changes the model, mostly through `.data`, which leaves no mark in torch."""

    class Config(Plain.Config):
        how: str

    def build_model(self):
        model = super().build_model()
        model[1].bias.requires_grad_(False)
        model.register_buffer("unsaved", torch.zeros(()), persistent=False)
        model.register_buffer("growing", torch.zeros(1))
        return model

    def loss(self, model, batch):
        frozen, how = model[1].bias, self.config.how if model.training else None
        if how == "replace":
            frozen.data = 0.9 * frozen.data + 0.1
        elif how == "in place":
            frozen.data.add_(0.1)
        elif how == "at times" and self.context.step % 3 == 2:
            model[1].weight.data.mul_(0.9)
        elif how == "unsaved buffer":
            model.unsaved.data.add_(0.1)
        elif how == "growing buffer":
            model.growing = torch.cat([model.growing, batch[1][0]])
        return super().loss(model, (batch[0] + model.unsaved + model.growing.mean(), batch[1]))


class NotFinite(Plain):
    """In steps 5 and 6, so that the validation and the save of step 6 wait for step 7."""

    def loss(self, model, batch):
        return super().loss(model, batch) * (
            torch.nan if model.training and self.context.step in (4, 5) else 1
        )


class NoisySGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            param.add_(torch.randn_like(param), alpha=1e-3)


class ComparesRanks(Plain):
    def after_step(self, model):
        weights = [None] * self.context.world_size
        torch.distributed.all_gather_object(weights, model[1].weight.tolist())
        self.context.log("differ", float(weights[0] != weights[1]))


class LogsInputs(Plain):
    """Logs the mean of its samples' numbers, in the forward pass and in the backward pass."""

    def dataset(self, split):
        return torch.arange(96.0)[:, None].expand(96, 6) if split == "train" else None

    def loss(self, model, batch):
        self.context.log("early", batch.mean())
        loss = model(batch).square().mean()
        loss.register_hook(lambda _: self.context.log("late", batch.mean()))
        return loss


class Hungry(Plain):
    """Rank 0 has room for 12 samples at a time; from step 2 on for 6; the last rank, from 4 on, for 3."""

    def loss(self, model, batch):
        context, loss = self.context, super().loss(model, batch)
        is_last = context.rank == context.world_size - 1
        room = 3 if context.step >= 4 and is_last else 6 if context.step >= 2 and not context.rank else 12
        if model.training and len(batch[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return loss


class SetUpOnce(Plain):
    def setup(self):
        super().setup()
        if os.environ.get("IS_SET_UP") == self.config.file:
            raise RuntimeError("This library can be started only once.")
        os.environ["IS_SET_UP"] = self.config.file


class Streamed(Plain):
    def dataset(self, split):
        import ray.data

        data = super().dataset(split)
        rows = [{"x": x.numpy(), "y": y.numpy()} for x, y in data or ()]
        return ray.data.from_items(rows, override_num_blocks=2) if split == "train" else None

    def loss(self, model, batch):
        return super().loss(model, (batch["x"], batch["y"]))
