"""The settings for many workers: gradient exchange, synchronised BatchNorm, checkpointing and compiling."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import wide_tasks
from harness import assert_same_weights, column, make_job, on_ranks, train
from raywake import InputError
from raywake.data.sampling.order import SampleOrder
from raywake.distributed import Ranks
from raywake.training.cadence import Cadence
from raywake.training.diagnostics import lane_notes
from raywake.training.parallel.comm_hooks import AllReduceHook
from raywake.training.parallel.flat_allreduce import FlatAllReduce
from raywake.training.splits import Splits
from raywake.training.train_state import TrainState
from reference import CLOSE, assert_matches, plain_torch


def _exchanged(nodes, compression, size):
    """The gradient that DDP gives, and the members, type and size of each all-reduce of gradients."""
    os.environ["NODE_RANK"], seen, all_reduce = nodes[dist.get_rank()], [], dist.all_reduce

    def noting(tensor, *arguments, group=None):
        if tensor.ndim:
            seen.append((dist.get_process_group_ranks(group), tensor.dtype, len(tensor)))
        return all_reduce(tensor, *arguments, group=group)

    model = nn.parallel.DistributedDataParallel(nn.Linear(101, 1, bias=False))
    model.register_comm_hook(
        AllReduceHook(Ranks(torch.device("cpu")), compression, True), AllReduceHook.average
    )
    dist.all_reduce = noting
    model(_inputs(dist.get_rank(), size)).backward()
    return model.module.weight.grad[0].tolist(), seen


def _inputs(rank, size):
    return size * torch.randn(101, generator=torch.Generator().manual_seed(rank))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "compression", "size", "error", "across"),
    [
        ("aabb", None, 1, 2e-7, [([0, 2], torch.float32, 51), ([1, 3], torch.float32, 51)] * 2),
        ("aab", "bf16", 1, 1e-2, [([0, 2], torch.bfloat16, 101), None, ([0, 2], torch.bfloat16, 101)]),
        ("aa", "fp16", 1e-9, 1e-3, [([0, 1], torch.float16, 101)] * 2),
        ("ab", "fp16", 1e7, 1e-3, [([0, 1], torch.float16, 101)] * 2),
    ],
)
def test_compressed_and_two_level_exchanges_give_the_mean(nodes, compression, size, error, across):
    grads, seen = zip(*on_ranks(len(nodes), _exchanged, nodes, compression, size), strict=True)
    mean = torch.stack([_inputs(rank, size) for rank in range(len(nodes))]).double().mean(0)
    assert all(grad == grads[0] for grad in grads)
    assert (torch.tensor(grads[0]) - mean).norm() < error * mean.norm()
    assert list(seen) == [[item] if item else [] for item in across]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "compression"), [("ddp", "fp16"), ("zero", "bf16"), ("fsdp", "bf16")])
def test_a_run_with_compressed_gradients_is_near_one_without(tmp_path, strategy, compression):
    keys = "optim={name: sgd, lr: 2.0e+7}", f"workers.strategy={strategy}"
    plain = train(tmp_path / "a", "wide_tasks:Faint", *keys, workers=2)
    run = train(tmp_path / "b", "wide_tasks:Faint", *keys, f"workers.compression={compression}", workers=2)
    assert_same_weights(run, plain, rtol=0, atol=2e-3)
    norms = [column(item, "train/grad_norm")[1] for item in (run, plain)]
    assert 1e-6 < abs(norms[0] / norms[1] - 1) < 1e-2


def _buckets_in_a_step(run_dir, size):
    job = make_job(run_dir, "wide_tasks:Wide", f"workers.bucket_size={size}")
    task, ranks, buckets = job.new_task(), Ranks(torch.device("cpu")), []
    train_state = TrainState(Cadence(job.config, 1), task, ranks)

    def hook(state, bucket):
        buckets.append(bucket.index())
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    train_state.strategy._exchange.wrapper.register_comm_hook(None, hook)
    train_state.train_step(next(Splits(job.config, task, ranks).train_batches(0)))
    train_state.close()
    return len(buckets)


def test_the_bucket_size_sets_the_number_of_messages(tmp_path):
    assert on_ranks(2, _buckets_in_a_step, tmp_path, "10MB") == [1, 1]
    assert on_ranks(2, _buckets_in_a_step, tmp_path, "100KB")[0] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_synchronised_batchnorm_is_that_of_one_process(tmp_path, strategy):
    # The last batch has 2 samples, so one rank runs a filler.
    keys = "task.train=18", "workers.sync_batchnorm=true", f"workers.strategy={strategy}"
    run = train(tmp_path, "wide_tasks:Normed", *keys, "ema.buffers=average", workers=3)
    base, average, *rest = plain_torch(wide_tasks.Normed(wide_tasks.Normed.Config(train=18)))
    assert_matches(run, (base, average | {"0.2.num_batches_tracked": torch.tensor(6)}, *rest))


@pytest.mark.slow
def test_activation_checkpointing_runs_blocks_twice_and_changes_no_bit(tmp_path):
    plain = train(tmp_path / "a", "wide_tasks:Counting", workers=2)
    run = train(tmp_path / "b", "wide_tasks:Counting", "workers.activation_checkpointing=true", workers=2)
    assert_same_weights(run, plain)
    assert (column(plain, "train/calls")[6], column(run, "train/calls")[6]) == (5, 10)


@pytest.mark.slow
def test_a_compiled_run_keeps_plain_keys_and_resumes_uncompiled(tmp_path):
    keys = "wide_tasks:Compiling", "workers.strategy=fsdp"
    plain = train(tmp_path / "a", keys[0])
    train(tmp_path / "b", *keys, "workers.compile={backend: aot_eager}", workers=2, stop_at=2)
    run = train(tmp_path / "b", *keys, workers=2)
    assert list(column(run, "train/compiled").values()) == [1, 1, 0, 0, 0, 0]
    assert_same_weights(run, plain, **CLOSE)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("activation_checkpointing=true", r"needs the task's blocks\(\)"),
        ("compile={backend: nothing}", "workers.compile: Invalid backend"),
        ("compile={fast: true}", "workers.compile: .*'fast'"),
        ("count=[4,2]", r"workers.count: expected a whole number, or \[fewest, most\]"),
        ("count=1.5", "workers.count: expected a whole number"),
        ("resources={GPU: 2}", "set workers.gpu"),
        ("nccl={LD_PRELOAD: x}", "not a variable of NCCL's"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, key, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "Regression", f"workers.{key}")


def _summed_in_one_message(values):
    message, tally = (
        FlatAllReduce(list(torch.nn.Linear(1, 1).parameters()), Ranks(torch.device("cpu"))),
        torch.tensor(values, dtype=torch.float64),
    )
    tally *= dist.get_rank() + 1
    message.later(tally)()
    return tally.tolist()


def test_one_message_of_float32_carries_a_tally_in_float64():
    values = [2**40 + 1, 1 / 3, float("inf"), 0]
    assert (
        on_ranks(2, _summed_in_one_message, values)
        == [pytest.approx([3 * value for value in values], rel=1e-15, abs=0)] * 2
    )


def test_more_nodes_than_lanes_is_warned_of():
    order = SampleOrder((8, 8), 4, lanes=2, fingerprint="of shards")
    assert [[note.text[-14:] for note in lane_notes(order, nodes)] for nodes in (2, 4)] == [
        [],
        [" data.lanes=4."],
    ]
