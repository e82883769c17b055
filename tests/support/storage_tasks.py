"""Tasks for the tests of storage."""

import threading
from pathlib import Path

from torch import nn

from raywake.streaming import ShardWriter, StreamingDataset
from tasks import Noisy, Regression, points


class Halts(Noisy):
    """Never gets past step `at` while `file` exists."""

    def loss(self, model, batch):
        if self.context.step == self.config.at and Path(self.config.file).exists():
            threading.Event().wait()
        return super().loss(model, batch)


class Raises(Regression):
    def loss(self, model, batch):
        if self.context.step == 2:
            raise KeyError("a bug of the task's")
        return super().loss(model, batch)


class Prepared(Regression):
    """Trains from shards that it has written to its `work_dir`."""

    def prepare(self):
        columns = {"x": "ndarray:float32", "y": "float32"}
        with ShardWriter(f"{self.context.work_dir}/shards", columns=columns) as writer:
            for row in points("train", 16):
                writer.write({"x": row["x"].numpy(), "y": row["y"].item()})

    def dataset(self, split):
        return StreamingDataset(f"{self.context.work_dir}/shards") if split != "test" else None


class Wide(Regression):
    """Its weights take 240 kB."""

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 10**4), nn.Linear(10**4, 1))
