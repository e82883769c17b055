"""Which batch each step takes once some are skipped, for every kind of source."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from test_iterable import Stream

import shards
from harness import make_job
from raywake.data import LengthSampler, WeightedSampler
from raywake.data.sampling.order import SampleOrder
from raywake.data.sampling.skips import Skips
from raywake.distributed import Ranks
from raywake.streaming import StreamingDataset
from raywake.training.splits import Splits
from tasks import Regression, Unreadable

ROWS, STEPS = 37, 22  # five batches of 8 in an epoch
# One batch, some across an epoch's end, a whole window of a stream, and more than a whole epoch.
SPANS = [(2, 2), (5, 6), (8, 9), (13, 21)]
SKIPPED = {batch for first, last in SPANS for batch in range(first, last + 1)}


@pytest.mark.parametrize("batches", range(1, 9))
def test_steps_take_the_batches_that_are_left(batches):
    draw = random.Random(batches).randint
    drawn = [(draw(1, 30), draw(0, 8)) for _ in range(5)]  # they overlap, touch and hold each other
    skips = Skips.of((first, first + more) for first, more in drawn)
    skipped = {first + at for first, more in drawn for at in range(more + 1)}
    left = [batch for batch in range(1, 100) if batch not in skipped]
    assert len(skips) == len(skipped)
    assert [skips.batch_of(step) for step in range(1, 41)] == left[:40]
    order = SampleOrder((batches,), 1, shuffle=False, skips=skips)
    for step in range(12):
        first, start = order.place_of(step)
        read = (
            epoch * batches + number + 1
            for epoch in itertools.count(first)
            for number, _ in order.kept(epoch, start if epoch == first else 0)
        )
        assert list(itertools.islice(read, 30)) == left[step : step + 30]


class Sources(Regression):
    class Config(Regression.Config):
        kind: str = ""

    def dataset(self, split):
        kind, rows = self.config.kind, [{"id": at} for at in range(ROWS)]
        if kind == "ray":
            import ray.data

            return ray.data.from_items(rows, override_num_blocks=5)
        if kind == "shards":
            return StreamingDataset(self.config.file)
        if kind == "iterable":
            return Stream(lambda: (row | {"noise": torch.rand(())} for row in rows))
        if kind == "endless":
            return Stream(lambda: ({"id": at} for at in itertools.count()))
        return Unreadable(rows, bad=range(8, 16)) if kind == "unreadable" else rows

    def build_sampler(self, dataset):
        kinds = {"weighted": WeightedSampler, "lengths": LengthSampler}
        return kinds[self.config.kind]([at % 5 for at in range(ROWS)]) if self.config.kind in kinds else None


class Streams(Sources):
    build_sampler = Regression.build_sampler


def batches(folder, kind, *keys, skips=(), step=0, steps=STEPS):
    task = "Streams" if kind in ("iterable", "endless", "ray") else "Sources"
    own = f"task.kind={kind}", f"task.file={folder}", "data.shuffle_rows=16", f"train.max_steps={steps}"
    job = replace(make_job(folder, f"test_skips:{task}", *own, *keys), skips=Skips.of(skips))
    read = Splits(job.config, job.new_task(), Ranks(torch.device("cpu"))).train_batches(step)
    return [
        {name: item.tolist() for name, item in only.batch.items() if name in ("id", "noise")}
        for (only,) in itertools.islice(read, steps - step)
    ]


def assert_skips(folder, kind, *keys, resumes=range(STEPS)):
    every = batches(folder, kind, *keys, steps=STEPS + len(SKIPPED))
    left = [batch for number, batch in enumerate(every, 1) if number not in SKIPPED]
    for step in resumes:
        assert batches(folder, kind, *keys, skips=SPANS, step=step) == left[step:]


@pytest.mark.parametrize("kind", ["plain", "weighted", "lengths", "shards", "iterable", "endless"])
def test_a_source_gives_its_other_batches_from_any_step(tmp_path, kind):
    shards.write(tmp_path / "data", ROWS)
    assert_skips(tmp_path / "data", kind)


def test_loader_workers_skip_the_same(tmp_path):
    assert_skips(tmp_path, "plain", "data.loader_workers=1", resumes=[0])


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_ray_data_skips_the_same(tmp_path):
    assert_skips(tmp_path, "ray", resumes=[0, 4])


def test_the_samples_of_a_skipped_batch_are_not_read(tmp_path):
    with pytest.raises(OSError, match="row 8 is cut off"):
        batches(tmp_path, "unreadable", "data.shuffle=false", steps=2)
    read = batches(tmp_path, "unreadable", "data.shuffle=false", skips=[(2, 2)], steps=2)
    assert [batch["id"][0] for batch in read] == [0, 16]
