"""A user's program, which each release and today's code run alike.

If it stops working, a released name has changed. Mend Raywake, and leave this file as it is.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import nn

import raywake
from raywake.data import BatchSampler, Loader
from raywake.optim import AdamW
from raywake.streaming import StreamingDataset
from raywake_service import Run

STEPS, STOP = 12, 7  # the stop is in mid-epoch, and between two validations
SHORT = (
    *(f"train.max_steps={STEPS}", "train.batch_size=8", "optim.lr=0.01", "ema.decay=0.8"),
    *("eval.every=4", "checkpoint.every=4", "log.every=1", "workers.threads=1", "workers.gpu=false"),
)
OWN, READY = "release_program:Points", (*SHORT, "train.epochs=null", "optim.warmup=2")
# By name: the task or the ready config, the number of workers, and the overrides.
RUNS = {
    "ddp": (OWN, 2, (*SHORT, "ema.posthoc.every=2", "ema.averages.slow.decay=0.95")),
    "fsdp": (OWN, 2, (*SHORT, "workers.strategy=fsdp", "optim.schedule=cosine")),
    "zero": (OWN, 2, (*SHORT, "workers.strategy=zero", "optim.name=sgd", "optim.momentum=0.9")),
    "fp16": (OWN, 2, (*SHORT, "train.precision=fp16", "train.loss_scale.growth_interval=3")),
    "shards": (OWN, 2, (*SHORT, "task.shards=shards/zstd")),
    "language_model": ("lm-tiny", 2, (*READY, "task.files=text.txt", "task.width=16", "task.new_bytes=8")),
    "classification": ("digits", 1, (*READY, "task.train=pictures", "task.width=4", "task.flip=true")),
    "tagging": (
        "lebert-small",
        1,
        (
            *(*READY, "task.encoder=encoder", "task.layers=2", "task.max_length=24", "task.word_width=3"),
            *("task.train=tags.conll", "task.val=tags.conll", "task.vectors=vectors.txt"),
        ),
    ),
    "retrieval": ("unimo-small", 1, (*READY, "task.encoder=encoder", "task.data=pairs")),
}
TO_PREDICT = {
    "language_model": "queries.txt",
    "classification": "pictures/red",
    "tagging": "sentences.txt",
    "retrieval": "queries.txt",
}

COLUMNS = {"id": "int", "x": "ndarray:float32:4", "y": "float32", "text": "str", "facts": "json"}
SHARDS = {
    "plain": {"metadata": {"made by": "a test"}},
    "zstd": {"compression": "zstd"},
    "gz": {"compression": "gz", "hashes": ["sha256"]},
}


def exports(name):
    """The options of `raywake export`, by the file that they give."""
    choices = {"best": [], "base": ["--weights", "base", "--checkpoint", "last"]}
    if name == "ddp":
        choices |= {"slow": ["--weights", "slow"], "rebuilt": ["--sigma-rel", "0.08", "--checkpoint", "last"]}
    return {f"{choice}.safetensors": options for choice, options in choices.items()}


def samples(count=60):
    x = np.random.default_rng(count).normal(size=(count, 4)).astype(np.float32)
    return [
        {"id": at, "x": row, "y": np.tanh(row.sum()), "text": "é" * (at % 5), "facts": {"odd": [at % 2]}}
        for at, row in enumerate(x)
    ]


def network():
    block = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2))
    return nn.Sequential(block, nn.Linear(7, 1))


class Points(raywake.Task):
    """Logs what the settings did to its worker, since on a CPU the weights do not show all of that."""

    class Config(BaseModel):
        shards: raywake.InputPath | None = None

    def setup(self):
        self.context.note(f"Raywake is at {raywake.__file__}")

    def build_model(self):
        return network()

    def blocks(self, model):
        return [model[0]]

    def dataset(self, split):
        if split == "train" and self.config.shards:
            return StreamingDataset(self.config.shards, columns=["x", "y"])
        count = {"train": 28, "val": 11, "test": 9}[split]
        return [{"x": sample["x"], "y": sample["y"]} for sample in samples(count)]

    def loss(self, model, batch):
        self.context.log("workers", self.context.world_size)
        self.context.log("autocast", float(torch.is_autocast_enabled(self.context.device.type)))
        self.context.log("tf32_matmul", float(torch.backends.cuda.matmul.fp32_precision == "tf32"))
        self.context.log("tf32_conv", float(torch.backends.cudnn.conv.fp32_precision == "tf32"))
        return F.mse_loss(model(batch["x"]).squeeze(1).float(), batch["y"])


def describe_run(path):
    run = Run(path)
    kept = [*run.checkpoints, run.checkpoint("best"), run.checkpoint("last"), *filter(None, [run.final])]
    return {
        "run": [run.path, run.status, run.step, run.best_step],
        "checkpoints": [[item.step, item.path, dict(item.metrics)] for item in kept],
        "metrics": run.metrics,
    }


def loaders():
    """One of each kind that has a position."""
    plain, zstd = (StreamingDataset(f"shards/{name}") for name in ("plain", "zstd"))
    mixed = StreamingDataset(["shards/plain", "shards/gz"], weights=[3, 1], epoch_size=50)
    return {
        "list": Loader(samples(), 8, seed=3),
        "shards": Loader(zstd, 8, seed=3),
        "one rank": Loader(plain, 8, seed=3, rank=1, world_size=2, drop_last=True, lanes=2),
        "mixture": Loader(mixed, 8, seed=3),
        "sampler": BatchSampler(samples(), 8, seed=3),
    }


def ids(batch):
    return batch if isinstance(batch, list) else batch["id"].tolist()


def own_loop(steps, state=None):
    """The state and the weights of a loop without Ray, after these steps."""
    torch.manual_seed(0)
    model = network()
    ema = raywake.EMA(model, decay=0.9, warmup="ratio")
    optimizer = AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0, ema=ema)
    parts = {"model": model, "optimizer": optimizer, "ema": ema}
    for name in state or ():
        parts[name].load_state_dict(state[name])
    for step in steps:
        torch.manual_seed(step)
        x = torch.randn(8, 4)
        F.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {"base": model.state_dict(), "ema": ema.weights()}
    return {name: part.state_dict() for name, part in parts.items()}, weights
