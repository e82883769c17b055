"""Whole jobs on real GPUs, with NCCL. `make test-gpu` runs these and the kernel's."""

import pytest
import torch

from harness import assert_same_weights, config_for
from harness import train as train_on_cpu
from raywake_service import train
from recovery_tasks import script

pytestmark = [pytest.mark.gpu, pytest.mark.ray, pytest.mark.usefixtures("cluster")]
TASK = "wide_tasks:Stacked"
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def on_gpus(count, folder, *overrides):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return train(config_for(folder, TASK), [f"workers={{gpu: true, count: {count}}}", *overrides])


@pytest.mark.parametrize(
    ("count", "keys", "tolerance"),
    [
        (1, "{}", CLOSE),
        (1, "{compile: true, activation_checkpointing: true}", CLOSE),
        (2, "{strategy: ddp, hierarchical: true, bucket_size: 1KB}", CLOSE),
        (2, "{strategy: zero}", CLOSE),
        (2, "{strategy: fsdp}", CLOSE),
        (2, "{compression: bf16}", {"rtol": 0.05, "atol": 0.02}),
    ],
)
def test_gpu_workers_train_as_one_cpu_worker_does(tmp_path, capfd, count, keys, tolerance):
    run = on_gpus(count, tmp_path / "gpu", f"workers={keys}")
    assert "The update runs on the fused Triton kernel" in capfd.readouterr().err
    assert_same_weights(run, train_on_cpu(tmp_path / "cpu", TASK), **tolerance)


@pytest.mark.parametrize(("count", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "zero"), (2, "fsdp")])
def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, count, strategy):
    keys = f"workers.strategy={strategy}", "train.deterministic=true", "train.precision=bf16"
    on_gpus(count, tmp_path / "resumed", *keys, "train.max_steps=3")
    assert_same_weights(
        on_gpus(count, tmp_path / "resumed", *keys), on_gpus(count, tmp_path / "straight", *keys)
    )


def test_a_survivor_aborts_nccl_and_saves_the_last_finished_step(tmp_path):
    def run(name, *failures):
        keys = "task.name=recovery_tasks:Stateful", "train.deterministic=true", "checkpoint.keep=null"
        return on_gpus(2, tmp_path / name, script(tmp_path / f"{name}-script", *failures), *keys)

    killed = run("killed", "loss-2-1", "backward-4-0")
    assert [checkpoint.step for checkpoint in killed.checkpoints] == [2, 3, 4, 6]
    assert_same_weights(killed, run("straight"))
