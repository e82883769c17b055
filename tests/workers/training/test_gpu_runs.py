"""The real loop on one GPU, without Ray. Two workers share the GPU over gloo; NCCL gets a single rank."""

import pytest
import torch
import torch.distributed as dist

import harness
from harness import assert_same_weights, column, train, weights
from raywake.checkpoint import snapshots
from raywake.checkpoint.staging import Staging
from raywake.data import Loader
from raywake.distributed import Ranks
from raywake.storage.path import StoragePath
from raywake.training import train_state
from reference import CLOSE
from tiny_recipes import RECIPES, recipe

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
EXACT = "train.tf32=false"
STRATEGIES = ["ddp", "zero", "fsdp"]


def flat(state):
    return torch.cat(
        [state[key].flatten().double() for key in sorted(state) if state[key].is_floating_point()]
    )


def assert_trained_alike(run, reference, tolerance):
    """The weights' error is measured against how far the last steps have moved them."""
    moved = (flat(weights(reference)) - flat(weights(reference, "ema"))).norm()
    for name in ("base", "ema"):
        assert (flat(weights(run, name)) - flat(weights(reference, name))).norm() < 4 * tolerance * moved
    for metric in ("train/loss", "val/base/loss", "val/ema/loss"):
        assert column(run, metric) == pytest.approx(column(reference, metric), rel=tolerance)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    """A group of one rank, on which a run uses the strategy that it would use on several."""
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device(GPU))
    choose, hosts, start = train_state.strategy_class, dist.new_group(backend="gloo"), Ranks.__init__

    def with_hosts(ranks, *arguments, **keywords):
        start(ranks, *arguments, **keywords)
        ranks.cpu_group = hosts

    def on_gpu(run_dir, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(train_state, "strategy_class", lambda name, workers: choose(name, 2))
            patch.setattr(Ranks, "__init__", with_hosts)
            return train(run_dir, *arguments, device=GPU, **options)

    yield on_gpu
    dist.destroy_process_group()


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_trains_as_on_a_cpu_in_each_precision(tmp_path, name):
    keys = *recipe(name, tmp_path, 0), "optim.name=sgd", "train.loss_scale.initial=64"
    reference = train(tmp_path / "cpu", *keys)
    cases = {EXACT: 2e-4, "train.tf32=true": 0.02, "train.precision=bf16": 0.06, "train.precision=fp16": 0.02}
    for key, tolerance in cases.items():
        run = train(tmp_path / key, *keys, key, device=GPU)
        assert "The update runs on the fused Triton kernel" in run.notes
        assert_trained_alike(run, reference, tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_resumes_bit_for_bit(tmp_path, name, precision):
    keys = *recipe(name, tmp_path, 0.1), f"train.precision={precision}", "train.deterministic=true"
    keys += "train.micro_batch_size=4", "train.loss_scale={initial: 64, growth_interval: 2}"
    assert harness.steps(train(tmp_path / "b", *keys, stop_at=2, device=GPU)) == [2]
    assert_same_weights(train(tmp_path / "b", *keys, device=GPU), train(tmp_path / "a", *keys, device=GPU))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("task", ["wide_tasks:Stacked", "wide_tasks:Normed", "device_tasks:Recurrent"])
def test_each_strategy_trains_as_one_cpu_worker_does(tmp_path, nccl, task, strategy):
    run = nccl(tmp_path / "gpu", task, f"workers.strategy={strategy}", EXACT)
    assert_trained_alike(run, train(tmp_path / "cpu", task), 1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["gpt2", "convnet", "lebert", "bert_word_lstm", "retrieval"])
def test_each_strategy_resumes_a_recipe_in_bf16(tmp_path, nccl, name, strategy):
    keys = *recipe(name, tmp_path, 0.1), "train={precision: bf16, deterministic: true}", "optim.name=sgd"
    spread = *keys, f"workers.strategy={strategy}"
    nccl(tmp_path / "b", *spread, stop_at=2)
    assert_same_weights(nccl(tmp_path / "b", *spread), straight := nccl(tmp_path / "a", *spread))
    assert_trained_alike(straight, train(tmp_path / "plain", *keys, device=GPU), 0.03)


@pytest.mark.parametrize(
    ("task", "key", "tolerance"),
    [
        ("wide_tasks:Stacked", "workers.compression=bf16", 0.02),
        ("wide_tasks:Stacked", "workers.compression=fp16", 0.005),
        ("device_tasks:SparseTable", "optim.name=torch.optim.SparseAdam", 1e-4),
        ("wide_tasks:Stacked", "optim.name=torch.optim.NAdam", 1e-3),
    ],
)
def test_the_ways_to_exchange_gradients_work_over_nccl(tmp_path, nccl, task, key, tolerance):
    run = nccl(tmp_path / "gpu", task, key, EXACT)
    assert_trained_alike(run, train(tmp_path / "cpu", task, key), tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_workers_train_as_one_cpu_worker_does(tmp_path, strategy):
    # The last bias has one element, so under zero and fsdp a worker has an empty slice.
    keys = "wide_tasks:Normed", "task.train=24", "workers.sync_batchnorm=true", EXACT
    keys += (f"workers.strategy={strategy}",)
    train(tmp_path / "gpu", *keys, workers=2, stop_at=2, device=GPU)
    run = train(tmp_path / "gpu", *keys, workers=2, device=GPU)
    assert_trained_alike(run, train(tmp_path / "cpu", *keys), 1e-3)


@pytest.mark.real_gpu("Inductor's CUDA code")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("transformer", "{compile: true}"),
        ("transformer", "{compile: {mode: reduce-overhead}}"),
        ("gpt2", "{compile: true, activation_checkpointing: true}"),
        ("gpt2", "{compile: {mode: reduce-overhead}}"),
        ("convnet", "{compile: true}"),
    ],
)
def test_a_compiled_run_trains_as_an_eager_one(tmp_path, name, keys):
    shared = *recipe(name, tmp_path, 0), "optim.name=sgd", "train.micro_batch_size=4", EXACT
    shared += ("data.drop_last=true",)
    run = train(tmp_path / "a", *shared, f"workers={keys}", device=GPU)
    assert_trained_alike(run, train(tmp_path / "b", *shared, device=GPU), 1e-3)


@pytest.mark.parametrize(
    ("name", "strategy", "key"),
    [
        ("transformer", None, "train.precision=fp16"),
        (
            "convnet",
            None,
            "ema={decay: 0.9, warmup: ratio, averages: {far: {decay: 0.9, every: 9, device: cpu}}}",
        ),
        ("lebert", None, "train.precision=bf16"),
        *(("convnet", strategy, "train.precision=bf16") for strategy in STRATEGIES),
    ],
)
def test_a_step_never_waits_for_the_gpu(tmp_path, monkeypatch, nccl, name, strategy, key):
    def forbid_syncs_in_steps_3_to_5(stops):
        stops.asked += 1
        torch.cuda.set_sync_debug_mode("error" if 3 <= stops.asked <= 5 else "default")
        return False

    monkeypatch.setattr(harness.StopsAt, "__call__", forbid_syncs_in_steps_3_to_5)
    keys = *recipe(name, tmp_path, 0.1), key, "log.every=6", "eval.every=null", "checkpoint.every=null"
    keys += ("train.micro_batch_size=4",)
    try:
        if strategy:
            run = nccl(tmp_path / "run", *keys, f"workers.strategy={strategy}")
        else:
            run = train(tmp_path / "run", *keys, device=GPU)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert harness.steps(run) == [6]


def test_post_hoc_averages_are_those_of_a_cpu(tmp_path):
    def rebuilt(device):
        run = train(
            tmp_path / device[:3], "wide_tasks:Normed", "ema.posthoc={every: 2}", EXACT, device=device
        )
        return snapshots.rebuild(StoragePath.at(run.path), run.checkpoint("last"), 0.15)

    torch.testing.assert_close(rebuilt(GPU), rebuilt("cpu"), **CLOSE | {"atol": 2e-4})


def test_staging_is_pinned_and_waits_for_the_work_before_it():
    tensor, staging = torch.zeros(4, 3, 8, 8, device=GPU).to(memory_format=torch.channels_last), Staging()
    staging.preallocate(groups := {"file": {"tensor": tensor}})
    torch.cuda._sleep(10**8)
    tensor.copy_(torch.arange(tensor.numel(), device=GPU).view(tensor.shape))
    copy = staging.copy(groups)["file"]["tensor"]
    assert copy.flatten().tolist() == list(range(tensor.numel()))
    assert copy.is_pinned()
    staging.release()
    assert not copy.is_pinned()


class Filled:
    def __init__(self, values):
        self.values = values

    def to(self, device):
        return Filled(self.values.to(device, non_blocking=True))


@pytest.mark.parametrize("as_object", [False, True])
def test_a_batch_is_not_overwritten_while_a_slow_step_reads_it(as_object):
    def collate(samples):
        values = torch.full((1000,), samples[0])
        return Filled(values) if as_object else values

    seen = []
    for batch in Loader(range(12), 1, shuffle=False, collate_fn=collate, device=GPU):
        torch.cuda._sleep(10**8)
        seen.append((batch.values if as_object else batch).max())
    assert torch.stack(seen).tolist() == list(range(12))
