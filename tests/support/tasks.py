"""Small tasks, written as a user would write them."""

import json
import os
import random
import signal
import time
from pathlib import Path
from types import MappingProxyType

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import nn

import raywake
from raywake.data import WeightedSampler, read_files
from raywake.data.sources import ray_parts
from raywake.streaming import StreamingDataset

SEEDS = {"train": 1, "val": 2, "test": 3}


def points(split, count):
    generator = torch.Generator().manual_seed(SEEDS[split])
    x = torch.randn(64, 4, generator=generator)
    y = (x @ torch.tensor([1.0, -2.0, 0.5, 3.0])).tanh()
    return [{"id": index, "x": x[index], "y": y[index]} for index in range(count)]


def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    generator = torch.Generator().manual_seed(0)
    for param in model.parameters():
        nn.init.normal_(param, std=0.5, generator=generator)
    return model


class Regression(raywake.Task):
    class Config(BaseModel):
        train: int = 21
        val: int | None = 11
        test: int | None = None
        at: int = 0  # the finished steps after which a subclass misbehaves
        file: str = ""

    def build_model(self):
        return mlp()

    def dataset(self, split):
        count = getattr(self.config, split, None)
        return None if count is None else points(split, count)

    def loss(self, model, batch):
        return F.mse_loss(model(batch["x"]).squeeze(1), batch["y"])


class Sampled(Regression):
    def build_sampler(self, dataset):
        return WeightedSampler([row["id"] % 3 for row in dataset], epoch_size=12)

    def loss(self, model, batch):
        self.context.log("id", batch["id"].double().mean())
        return super().loss(model, batch)


class Unreadable(list):
    def __init__(self, rows, bad):
        super().__init__(rows)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"row {index} is cut off")
        return super().__getitem__(index)


class WithBadSamples(Regression):
    """Either cannot read some samples, or reads them and gives them no weight."""

    class Config(Regression.Config):
        bad: list[int] = []
        masks: bool = False

    def dataset(self, split):
        rows = super().dataset(split)
        return rows if rows is None or self.config.masks else Unreadable(rows, self.config.bad)

    def loss(self, model, batch):
        if not self.config.masks:
            return super().loss(model, batch)
        counts = ~torch.isin(batch["id"], torch.tensor(self.config.bad))
        return raywake.Loss(((model(batch["x"]).squeeze(1) - batch["y"]) ** 2 * counts).sum(), counts.sum())


class Counted(Regression):
    """Has a metric of each kind."""

    metric_names = ("positive", "samples", "in_order", "positive_error", "ids")

    def evaluate(self, model, batch):
        errors, positive = (model(batch["x"]).squeeze(1) - batch["y"]).abs(), batch["y"] > 0
        self.context.log("mean_id", batch["id"].double().mean())
        return {
            "positive": positive,
            "samples": raywake.Sum(len(errors)),
            "positive_error": raywake.Loss(errors[positive].sum(), positive.sum()),
            "seen": raywake.Sum(torch.bincount(batch["id"], minlength=64)),
            "order": batch["id"].tolist(),
        }

    def summarize(self, merged):
        in_order = merged["order"] == list(range(len(merged["order"])))
        return {**super().summarize(merged), "in_order": in_order, "ids": np.count_nonzero(merged["seen"])}

    def loss(self, model, batch):
        if model.training:
            self.context.log("mean_id", batch["id"].double().mean())
        return super().loss(model, batch)


class FromRay(Counted):
    """The same rows through Ray Data, in uneven blocks."""

    def dataset(self, split):
        import ray.data

        if (rows := super().dataset(split)) is None:
            return None
        items = [{"id": row["id"], "x": row["x"].numpy(), "y": row["y"].numpy()} for row in rows]
        return ray.data.from_items(items, override_num_blocks=min(len(items), 4))


class Tokens(raywake.Task):
    """One sample has 10 labelled tokens, and one has 100."""

    def build_model(self):
        return mlp()

    def dataset(self, split):
        x = torch.randn(2, 100, 4, generator=torch.Generator().manual_seed(0))
        return [(x[0], torch.arange(100) < 10), (x[1] + 1, torch.arange(100) < 100)]

    def loss(self, model, batch):
        x, labelled = batch
        return raywake.Loss((model(x).squeeze(2) - 1).square()[labelled].sum(), labelled.sum())


class Branches(Regression):
    """Only sample 0 goes through `rare`, and nothing through `never`."""

    def build_model(self):
        return nn.ModuleDict({"main": mlp(), "rare": mlp(), "never": mlp()})

    def loss(self, model, batch):
        out = model["main"](batch["x"])
        if (first := batch["id"] == 0).any():
            out = out + first[:, None] * model["rare"](batch["x"])
        return F.mse_loss(out.squeeze(1), batch["y"])


class Jittered:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.randn() + random.random()
        return self.rows[index] | {"x": self.rows[index]["x"] + 5 + 0.1 * noise}


class Noisy(Regression):
    """Dropout, BatchNorm, augmentation from all three generators, and noise in the loss."""

    def build_model(self):
        layers = [nn.Linear(4, 8), nn.Unflatten(1, (4, 2)), nn.BatchNorm1d(4), nn.Flatten()]
        return nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(8, 1))

    def dataset(self, split):
        rows = super().dataset(split)
        return rows and Jittered(rows)

    def loss(self, model, batch):
        self.context.log("draw", draw := torch.rand(()))
        return super().loss(model, batch | {"y": batch["y"] + 0.1 * draw})


class NotFinite(Noisy):
    """The inputs are NaN from step `at` + 1 on."""

    def is_bad(self):
        return self.context.step >= self.config.at

    def loss(self, model, batch):
        bad = model.training and self.is_bad() and self.context.rank == 0
        return super().loss(model, batch | {"x": batch["x"] * (torch.nan if bad else 1)})


class NotFiniteOnce(NotFinite):
    def is_bad(self):
        return self.context.step == self.config.at


class Worsening(Regression):
    """Its score is lowest at step 4, then at 2, 6 and so on."""

    metric_names = ("distance",)

    def evaluate(self, model, batch):
        return {"distance": abs(self.context.step - 3.9)}


class Raises(Regression):
    def loss(self, model, batch):
        if self.context.step == self.config.at and self.context.rank == self.context.world_size - 1:
            with open(self.config.file, "a") as tries:
                tries.write("try\n")
            self.look_up(batch)
        return super().loss(model, batch)

    def look_up(self, batch):
        return F.linear(batch["x"], torch.zeros(3, 3))


class DiesOnce(Noisy):
    def loss(self, model, batch):
        marker = Path(self.config.file)
        if (
            model.training
            and self.context.step == self.config.at
            and self.context.rank
            and not marker.exists()
        ):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


class Prepared(Regression):
    """Finds a scale in prepare(), and has a helper that setup() loads."""

    def prepare(self):
        with open(self.config.file, "a") as calls:
            calls.write("prepare\n")
        self.scale = 2.5

    def save_assets(self, directory):
        (directory / "scale.json").write_text(json.dumps(self.scale))

    def load_assets(self, directory):
        self.scale = json.loads((directory / "scale.json").read_text())

    def setup(self):
        self.encoder = nn.Linear(4, 4).requires_grad_(False)

    def dataset(self, split):
        rows = super().dataset(split)
        return rows and [row | {"x": self.encoder(row["x"])} for row in rows]

    def collate(self, samples):
        return super().collate(samples) | {"scale": self.scale}

    def loss(self, model, batch):
        assert type(model) is nn.Sequential, "hooks get the user's own module"
        self.context.log("scale", batch["scale"])
        self.context.log("encoder", self.encoder.weight.sum())
        return super().loss(model, batch)


class Forgetful(Regression):
    def prepare(self):
        self.vocabulary = ["a"]


class PartlyFrozen(Regression):
    def build_model(self):
        frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()
        pretrained = nn.Sequential(nn.Dropout(0.1), mlp()).eval()  # as from_pretrained leaves it
        return nn.Sequential(frozen, pretrained)

    def loss(self, model, batch):
        self.context.log("frozen_mode", any(module.training for module in model[0].modules()))
        self.context.log("other_mode", all(module.training for module in model[1].modules()))
        return super().loss(model, batch)


class Grouped(Regression):
    def param_groups(self, model):
        return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}]


class HalfGrouped(Regression):
    def param_groups(self, model):
        return [{"params": model[0].parameters()}]


class Unreduced(Regression):
    def loss(self, model, batch):
        return model(batch["x"]).squeeze(1)


class Stateful(nn.Module):
    """Tied weights, a mask with infinities, and state that is not a tensor."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.calls = nn.Linear(4, 4), nn.Linear(4, 4), 0
        self.b.weight = self.a.weight
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, x):
        self.calls += self.training
        return (self.b(self.a(x)) + self.mask).softmax(1)[:, :1]

    def get_extra_state(self):
        return {"calls": self.calls, "shape": (1, 2)}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Unusual(Regression):
    def build_model(self):
        return Stateful()


class FromFile(Regression):
    """Reads a file by a relative path of its own."""

    def dataset(self, split):
        return points(split, int(Path(self.config.file).read_text()))


class Compiled(Regression):
    """Compiles the model, and a layer in it, while the file exists."""

    def build_model(self):
        model = mlp()
        if not Path(self.config.file).exists():
            return model
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(model, backend="eager")


class Slowing(torch.optim.SGD):
    """Keeps a part of its state in its groups, as some optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for param in group["params"]:
                param.grad /= group["steps"]
        super().step()


class NeedsArguments(Regression):
    def __init__(self, config):
        self.config = config


class Misnamed(Regression):
    """Gives its metric under the wrong name while the file exists."""

    metric_names = ("mae",)

    def evaluate(self, model, batch):
        return {"MAE" if Path(self.config.file).exists() else "mae": 1.0}


class Resting(Regression):
    """Its first layer is frozen until step `at`."""

    def loss(self, model, batch):
        model[0].requires_grad_(self.context.step >= self.config.at)
        return super().loss(model, batch)


class Thawing(Resting):
    def build_model(self):
        (model := mlp())[0].requires_grad_(False)
        return model


class Killed(Noisy):
    """Every rank is killed after step `at`, if the file is there."""

    def loss(self, model, batch):
        if model.training and self.context.step == self.config.at and Path(self.config.file).exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


class Reads(Regression):
    """Writes down each training sample that is read."""

    def dataset(self, split):
        rows, file = super().dataset(split), self.config.file

        class Noting(list):
            def __getitem__(self, index):
                with open(file, "a") as notes:
                    print(index, file=notes)
                return super().__getitem__(index)

        return Noting(rows) if split == "train" else rows


class Scripted(Regression):
    """Its `score` at step n is the nth of a list, as numpy's float32."""

    class Config(Regression.Config):
        scores: list[str | float] = []

    metric_names = ("score",)

    def summarize(self, merged):
        sign = 1 if self.context.weights == "ema" else -1
        return {"score": np.float32(self.config.scores[self.context.step - 1]) * sign}


class Declaring(Scripted):
    metric_modes = MappingProxyType({"score": "max"})


class Slow(Regression):
    def loss(self, model, batch):
        time.sleep(0.05)
        return super().loss(model, batch)


class Endless(Slow):
    """Its validation would take hours."""

    def dataset(self, split):
        return points(split, 50) * (1 if split == "train" else 10**5)

    def evaluate(self, model, batch):
        Path("validating").touch()
        return {}


class Spoiled(Regression):
    """Step `at` + 1 leaves a NaN in a weight that the loss does not use."""

    def build_model(self):
        return nn.ModuleDict({"main": mlp(), "spare": nn.Linear(1, 1)})

    def loss(self, model, batch):
        if model.training and self.context.step == self.config.at:
            model["spare"].bias.data.fill_(torch.nan)
        return super().loss(model["main"], batch)


class Heavy(Regression):
    """Each checkpoint has 2 MB."""

    def build_model(self):
        (model := mlp()).register_buffer("ballast", torch.zeros(2**18))
        return model


class Language(raywake.Task):
    """A Hugging Face model with tied weights, and a tokenizer among its assets."""

    def save_assets(self, directory):
        import tokenizers
        import transformers

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(directory)

    def build_model(self):
        import transformers

        sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def dataset(self, split):
        return torch.randint(16, (16, 8))

    def loss(self, model, batch):
        return model(batch, labels=batch).loss


class Wrecker(Noisy):
    """Once, after step `at`: waits for Ray to list step 6 of the run at `file`, damages it, and dies."""

    def loss(self, model, batch):
        run = Path(self.config.file)
        if model.training and not (run / "wrecked").exists():
            if self.context.step == self.config.at - 2:
                while not (run / "checkpoints/step-00000006/manifest.json").exists():
                    time.sleep(0.05)
                time.sleep(0.5)  # for the save to end, so that the next step registers it
            if self.context.step == self.config.at:
                while "00006" not in (run / "checkpoint_manager_snapshot.json").read_text():
                    time.sleep(0.05)
                (run / "checkpoints/step-00000006/state.json").write_text("")
                (run / "wrecked").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


class Vision(raywake.Task):
    @staticmethod
    def sizes(labels):
        import transformers

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.ViTConfig(image_size=4, patch_size=2, num_labels=labels, **sizes)

    def build_model(self):
        import transformers

        return transformers.ViTForImageClassification(self.sizes(labels=2))

    def dataset(self, split):
        return torch.randn(8, 3, 4, 4)

    def loss(self, model, batch):
        return model(batch).logits.square().mean()


class FromShards(Noisy):
    """The same samples from the shards at `file`/SPLIT."""

    def dataset(self, split):
        if getattr(self.config, split, None) is not None:
            return StreamingDataset(f"{self.config.file}/{split}", transform=jitter)
        return None


def jitter(row):
    return row | {"x": torch.from_numpy(row["x"]) + 5 + 0.1 * (torch.randn(4) + np.random.randn())}


class FromImages(raywake.Task):
    """Tells the folders of `file` apart by their images' mean colour."""

    Config = Regression.Config
    metric_names = ("accuracy",)

    def build_model(self):
        return nn.Linear(3, 2)

    def dataset(self, split):
        def colour(row):
            return {"x": np.float32(row["image"].mean((0, 1)) / 255), "y": row["label"]}

        return None if split == "test" else read_files(self.config.file).map(colour)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    def evaluate(self, model, batch):
        return {"accuracy": model(batch["x"]).argmax(1) == batch["y"]}


class FromFiles(Counted):
    """Reads `file`/SPLIT.* through Ray Data. Notes each training row, and is killed once, at step `at`."""

    def dataset(self, split):
        if split == "test":
            return None
        notes = Path(self.config.file, f"{split}-reads")

        def as_arrays(row):
            with notes.open("a") as file:
                print(row["id"], file=file)
            x = np.float32([row[f"x{at}"] for at in range(4)])
            return {"id": row["id"], "x": x, "y": np.float32(row["y"]), "mask": x > 0}

        return read_files(f"{self.config.file}/{split}.*").map(as_arrays)

    def loss(self, model, batch):
        assert batch["mask"].dtype == torch.bool
        step, died = self.context.step, Path(self.config.file, "died")
        if model.training and step == self.config.at > 0 and self.context.rank and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if model.training:
            Path(self.config.file, f"step-{step:02}-{self.context.rank}").write_text(
                str(batch["id"].tolist())
            )
        return super().loss(model, batch)


class FetchesNoted(FromFiles):
    """Notes the rows that each worker takes from the object store."""

    def setup(self):
        fetch = ray_parts.rows_of

        def noting(part):
            rows = fetch(part)
            with Path(self.config.file, f"fetched-{self.context.rank}").open("a") as file:
                print(*(row["id"] for row in rows), file=file)
            return rows

        ray_parts.rows_of = noting
