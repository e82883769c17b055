"""Training on the shadow GPU: no device fault, and in a step no host sync and a known amount of work."""

import pytest
import torch

from harness import assert_same_weights, steps, train
from reference import CLOSE
from shadow import GPU, shadow_gpu
from tiny_recipes import recipe

pytestmark = pytest.mark.slow
QUIET = "train.max_steps=5", "log.every=5", "eval.every=5", "checkpoint.every=5", "eval.limit_batches=1"
PLAIN_STEPS = 3, 4  # the first steps build tables, and the last one logs, validates and saves
LAUNCHES = ["sum_squares_kernel", "begin_step_kernel", "update_kernel"]
HOST_AVERAGE = "ema.averages={far: {decay: 0.9, every: 5, device: cpu}}"


def assert_plain_steps(log, batch_tensors, waits_for_nccl=False):
    """A step uploads its batch, the numbers of two kernels, and the gradients' addresses if those moved."""
    for step in PLAIN_STEPS:
        syncs = [event.where.partition(":")[0] for event in log.of("sync", step)]
        assert (
            syncs == ["raywake/distributed.py"] * waits_for_nccl
        )  # so that an abort cannot spoil the update
        assert [event.what for event in log.of("launch", step)] == LAUNCHES
        uploads = [event for event in log.of("upload", step) if "triton.py" not in event.where]
        numbers = [event for event in log.of("upload", step) if event not in uploads]
        assert len(uploads) == batch_tensors
        assert [event.what.split()[0] for event in numbers] in (
            ["torch.float64"] * 2,
            ["torch.int64"] + ["torch.float64"] * 2,
        )
        assert not log.of("download", step)


@pytest.mark.quick("convnet-fp16")
@pytest.mark.parametrize(
    ("name", "precision", "batch_tensors"),
    [
        pytest.param("convnet", "fp16", 2, id="convnet-fp16"),
        ("transformer", "bf16", 1),
        ("gpt2", "fp32", 1),
        ("lebert", "bf16", 8),
        ("bert_word_lstm", "fp16", 8),
        ("retrieval", "fp32", 9),
    ],
)
def test_a_step_of_one_worker(tmp_path, shadow, name, precision, batch_tensors):
    keys = *recipe(name, tmp_path, 0.1), *QUIET, f"train.precision={precision}", HOST_AVERAGE
    run = train(tmp_path / "run", *keys, "train.micro_batch_size=4", "data.drop_last=true", device=GPU)
    assert "The update runs on the fused Triton kernel" in run.notes
    assert_plain_steps(shadow, 2 * batch_tensors)


# Each strategy meets each precision once. Retrieval's last layer has one row, so one slice of it is empty.
@pytest.mark.parametrize(
    ("strategy", "precision", "name", "key", "batch_tensors"),
    [
        ("ddp", "fp32", "lebert", "workers.bucket_size=1KB", 8),
        ("ddp", "bf16", "convnet", "workers.sync_batchnorm=true", 2),
        ("ddp", "fp16", "transformer", "workers.compression=fp16", 1),
        ("zero", "fp32", "convnet", "train.channels_last=true", 2),
        ("zero", "bf16", "gpt2", "workers.compression=bf16", 1),
        ("zero", "fp16", "retrieval", HOST_AVERAGE, 9),
        ("fsdp", "fp32", "transformer", "workers.activation_checkpointing=true", 1),
        ("fsdp", "bf16", "retrieval", "ema.warmup=ratio", 9),
        ("fsdp", "fp16", "bert_word_lstm", "optim.name=sgd", 8),
    ],
)
def test_a_step_of_two_workers(tmp_path, shadow, strategy, precision, name, key, batch_tensors):
    keys = *recipe(name, tmp_path, 0.1), *QUIET, f"train.precision={precision}", key
    train(tmp_path / "run", *keys, f"workers.strategy={strategy}", workers=2, device=GPU)
    assert len(shadow.ranks) == 2
    for log in shadow.ranks:
        assert_plain_steps(log, batch_tensors, waits_for_nccl=strategy == "ddp")
        assert log.of("nccl", PLAIN_STEPS[0])


def test_an_average_on_the_host_waits_only_in_the_steps_that_update_it(tmp_path, shadow):
    keys = "ema={device: cpu, every: 3}", "log.every=8", "eval.every=null", "checkpoint.every=null"
    train(tmp_path, "Regression", *keys, "train.max_steps=8", device=GPU)
    assert [step for step in range(2, 8) if shadow.of("sync", step)] == [3, 6]


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_a_run_resumes_bit_for_bit(tmp_path, shadow, workers, strategy):
    keys = "wide_tasks:Normed", f"workers.strategy={strategy}", "train.precision=fp16", "train.max_steps=4"
    keys += "train.loss_scale={initial: 64, growth_interval: 2}", "ema.posthoc={every: 2}"
    where = {"workers": workers, "device": GPU}
    assert steps(train(tmp_path / "b", *keys, stop_at=2, **where)) == [2]
    assert_same_weights(train(tmp_path / "b", *keys, **where), train(tmp_path / "a", *keys, **where))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles")
def test_the_triton_kernels_themselves_train_as_a_cpu_does(tmp_path):
    keys = "Regression", "train.max_steps=2"
    with shadow_gpu(interpreted=True) as log:
        run = train(tmp_path / "gpu", *keys, device=GPU)
    assert [event.what for event in log.of("launch", 2)] == LAUNCHES
    assert_same_weights(run, train(tmp_path / "cpu", *keys), **CLOSE)
