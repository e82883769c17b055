"""`data.max_bad_samples`, against a task that reads all samples and gives the same ones no weight."""

import pytest
import torch

from harness import assert_same_weights, column, train, weights
from raywake import InputError
from raywake.data import BatchSampler
from raywake.data.collate import collate
from raywake.data.sampling.partition import even_partition
from raywake.data.sources.streaming import open_source
from raywake.streaming import StreamingDataset
from shards import write_tar

BATCHES = list(BatchSampler(range(21), 4))
BAD = sorted([BATCHES[0][1], *BATCHES[2]])  # one sample of a batch, and a whole batch
SETTINGS = f"task.bad={BAD}", "train.batch_size=4", "train.max_steps=8", "eval.every=4", "eval.batch_size=2"
COUNT = len(BAD) + sum(index < 11 for index in BAD)  # with those of the val split


@pytest.mark.slow
@pytest.mark.quick("one worker")
@pytest.mark.parametrize(
    ("workers", "extra"),
    [(1, "train.micro_batch_size=3"), (3, "data.loader_workers=1"), (2, "workers.strategy=fsdp")],
    ids=["one worker", "ddp", "fsdp"],
)
def test_bad_samples_count_for_nothing(tmp_path, workers, extra):
    masked = train(tmp_path / "masked", "WithBadSamples", *SETTINGS, "task.masks=true")
    limit = f"data.max_bad_samples={COUNT}"
    run = train(tmp_path / "run", "WithBadSamples", *SETTINGS, limit, extra, workers=workers)
    torch.testing.assert_close(weights(run), weights(masked))
    assert column(run, "val/ema/loss") == pytest.approx(column(masked, "val/ema/loss"), rel=1e-5)
    assert column(run, "train/bad_samples")[8] == COUNT


def test_a_run_that_a_bad_sample_has_stopped_goes_on_with_a_higher_limit(tmp_path):
    def run(name, limit):
        keys = *SETTINGS, "checkpoint.every=2", f"data.max_bad_samples={limit}"
        return train(tmp_path / name, "WithBadSamples", *keys)

    straight = run("straight", COUNT)
    with pytest.raises(OSError, match=f"row {BATCHES[0][1]} is cut off"):
        run("run", 0)
    for _ in range(2):  # the step with one too many is not taken, so the same limit stops it again
        with pytest.raises(
            InputError, match=r"More than data.max_bad_samples=4 .*of the train split: OSError: row"
        ):
            run("run", 4)
    resumed = run("run", COUNT)
    assert_same_weights(resumed, straight)
    told = [note for note in resumed.notes.splitlines() if note.startswith("Skipping")]
    assert len(told) == COUNT - 1  # the checkpoint knows the first
    assert f"({COUNT} of at most {COUNT})" in told[-1]


def test_a_bad_member_of_a_tar_is_skipped_but_not_a_missing_tar(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", [("0.cls", b"5"), ("1.cls", b"five"), ("2.cls", b"7")])
    source = open_source(StreamingDataset(tmp_path), collate, 0)
    source.skip_bad_samples()
    (tmp_path / "b.tar").unlink()
    steps = source.read(source.stored_order(3, 0), even_partition(1), [0], 0)
    (first,) = next(steps)
    assert (first.batch["cls"].tolist(), first.samples, first.bad[0][0]) == ([5, 7], 2, 1)
    with pytest.raises(InputError, match=r"b\.tar is missing"):
        next(steps)
