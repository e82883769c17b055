"""Settings and tasks whose result depends on the device. Each test runs on a CPU, and on a GPU if any."""

import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from harness import assert_same_weights, column, train
from raywake import EMA, InputError, RaywakeError
from raywake.devices import select_device
from raywake.distributed import Ranks
from raywake.optim import SGD
from raywake.training.parallel.buffers import Buffers
from reference import CLOSE

EXACT = "train.tf32=false"


def test_a_gpu_that_torch_counts_but_cannot_use_is_named_as_the_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"cannot use it\. Install a driver"):
        train(tmp_path, "Regression", "workers.gpu=auto")


def test_a_gpu_is_looked_for_only_if_one_is_wanted(device):
    asked = []
    chosen = select_device(device != "cpu", lambda: asked.append(device) or torch.device(device))
    assert (str(chosen), len(asked)) == (device, device != "cpu")


def test_a_checkpointed_block_that_gets_keywords_draws_the_same_dropout(tmp_path, device):
    plain = train(tmp_path / "a", "device_tasks:ByKeyword", device=device)
    run = train(
        tmp_path / "b", "device_tasks:ByKeyword", "workers.activation_checkpointing=true", device=device
    )
    assert_same_weights(run, plain)


def test_objects_and_packed_and_sparse_tensors_reach_the_device_and_records_come_back(tmp_path, device):
    run = train(tmp_path / "a", "device_tasks:OddBatches", EXACT, device=device)
    assert_same_weights(run, train(tmp_path / "b", "Regression"), **CLOSE)
    assert list(column(run, "val/ema/mean")) == [3, 6]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fsdp_keeps_no_whole_16_bit_copy_and_trains_as_ddp_does(tmp_path, device, precision):
    keys = "device_tasks:Deep", f"train.precision={precision}", "train.loss_scale.initial=8", "optim.name=sgd"
    ddp = train(tmp_path / "a", *keys, workers=2, device=device)
    fsdp = train(tmp_path / "b", *keys, "workers.strategy=fsdp", workers=2, device=device)
    assert (column(ddp, "train/copies")[6], column(fsdp, "train/copies")[6]) == (8, 0)
    assert_same_weights(fsdp, ddp, rtol=0, atol=1e-4)
    assert column(fsdp, "val/base/loss") == pytest.approx(column(ddp, "val/base/loss"), rel=0.05)


def test_a_streak_of_nonfinite_steps_between_two_log_steps_ends_the_run(tmp_path, device):
    keys = "train.max_nonfinite_steps=3", "log.every=6", "eval.every=null", "checkpoint.every=null"
    with pytest.raises(RaywakeError, match="in steps 2 to 4"):
        train(tmp_path, "device_tasks:BriefNaN", *keys, device=device)


def test_loader_workers_leave_the_parents_garbage_alone(tmp_path, device):
    keys = "device_tasks:Collecting", "data.loader_workers=1", EXACT
    run = train(tmp_path / "a", *keys, apart=True, device=device)
    assert_same_weights(run, train(tmp_path / "b", "Regression"), **CLOSE)


def test_the_keys_for_speed_reach_torch_and_do_not_outlast_the_run(tmp_path, device):
    def settings(name, *keys):
        row = train(tmp_path / name, "device_tasks:Settings", *keys, device=device).metrics[0]
        names = "tf32", "benchmark", "deterministic", "warns", "channels_last", "bf16"
        return {name for name in names if row[f"train/{name}"]}

    on_gpu = device != "cpu"
    assert settings("default") == ({"tf32"} if on_gpu else set())
    assert settings("exact", EXACT, "train.deterministic=warn") == {"deterministic", "warns"}
    assert settings("strict", EXACT, "train.deterministic=true") == {"deterministic"}
    fast = settings("fast", "train={precision: auto, channels_last: true, cudnn_benchmark: true}")
    assert fast == {"channels_last", "benchmark"} | ({"tf32", "bf16"} if on_gpu else set())
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


def test_autotuning_is_refused_in_a_deterministic_run(tmp_path):
    with pytest.raises(InputError, match="cuDNN's autotuning"):
        train(tmp_path, "Regression", "train={deterministic: true, cudnn_benchmark: true}")


def test_a_run_stores_a_trace_of_three_steps_and_on_a_gpu_logs_its_memory(tmp_path, device):
    run = train(tmp_path, "Regression", "log.profile_step=2", "eval.every=null", device=device)
    events = json.loads((tmp_path / "traces/step-00000002.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::mse_loss_backward" for event in events) in (3, 6)
    assert any(event.get("name") == "update_kernel" for event in events) == (device != "cpu")
    assert (column(run, "train/peak_memory_gb").get(6, 0) > 0) == (device != "cpu")


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += 1
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("skipped", [True, False])
def test_the_buffers_of_53_batchnorm_layers_are_undone_in_eight_operations(device, skipped):
    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(53))).to(device)
    buffers, condition = Buffers(model, Ranks(torch.device(device))), torch.tensor(skipped, device=device)
    buffers.remember()
    with Operations() as before:
        buffers.remember()
    model(torch.randn(8, 3, device=device) + 5)
    with Operations() as after:
        buffers.restore(condition)
    assert before.count + after.count <= 8
    assert [int(layer.num_batches_tracked) for layer in model] == [0 if skipped else 1] * 53
    assert bool((model[0].running_mean == 0).all()) == skipped


@pytest.mark.parametrize("skipped", [(), (2,), (3, 4), (1, 2, 3, 7)])
def test_an_average_on_the_host_is_the_one_on_the_device_through_skipped_steps(device, skipped):
    model = nn.Linear(3, 3).to(device)
    emas = [EMA(model, 0.5, every=3, start_step=1, device=place) for place in ("cpu", None)]
    optimizer = SGD(model.parameters(), 0.1, ema=emas, skip_nonfinite=True)
    for step in range(1, 15):
        for param in model.parameters():
            param.grad = torch.randn_like(param) * (torch.nan if step in skipped else 1)
        optimizer.step()
        torch.testing.assert_close(*(ema.weights() for ema in emas), check_device=False)
    assert [ema.step for ema in emas] == [14 - len(skipped)] * 2
