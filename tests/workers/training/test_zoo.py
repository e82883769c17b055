"""Each task of the zoo: beside a plain torch loop, through a resume, into another run, and exported."""

import json
import shutil
from fnmatch import fnmatchcase
from pkgutil import resolve_name

import pytest
import torch
from torch.utils.data import default_collate

import zoo_tasks
from harness import column, train, training_state
from raywake import Context
from raywake.checkpoint import save_load
from zoo_tasks import ZOO

STEPS, BATCH, SAMPLES, DECAY = 6, 8, 24, 0.8


def run(folder, name, *keys, workers=1):
    task = getattr(zoo_tasks, name)
    settings = f"task.train={SAMPLES}", "data.shuffle=false", "checkpoint={keep: null, final: last}"
    settings += f"optim={{name: '{task.optimizer}', eps: 0.001}}", *getattr(task, "keys", ())
    # With a bucket size even a small model goes through DDP.
    return train(folder, f"zoo_tasks:{name}", *settings, "workers.bucket_size=100", *keys, workers=workers)


class Replica:
    """One worker of a hand-written data-parallel loop."""

    def __init__(self, kind, rank, workers):
        self.task = kind(kind.Config(train=SAMPLES), Context(rank=rank, world_size=workers))
        self.task.setup()
        self.model = self.task.build_model().train()
        self.params = [param for param in self.model.parameters() if param.requires_grad]
        path = "torch.optim.AdamW" if kind.optimizer == "adamw" else kind.optimizer
        self.optimizer = resolve_name(path)(self.params, lr=0.01, eps=0.001)
        getattr(self.optimizer, "train", lambda: None)()

    def backward(self, step):
        context = self.task.context
        context.step, size = step, BATCH // context.world_size
        start = step * BATCH % SAMPLES + context.rank * size
        self.optimizer.zero_grad()
        loss = self.task.loss(self.model, default_collate(self.task.dataset("train")[start : start + size]))
        loss.backward()
        return loss.item()

    def floats(self):
        state = self.model.state_dict().items()
        return {key: item for key, item in state if torch.is_tensor(item) and item.is_floating_point()}


def plain_loop(kind, workers):
    """Rank 0's weights, their average, and each step's loss."""
    replicas = [Replica(kind, rank, workers) for rank in range(workers)]
    first, losses = replicas[0], []
    average = {key: item.clone() for key, item in first.floats().items()}
    for step in range(STEPS):
        losses.append(sum(replica.backward(step) for replica in replicas) / workers)
        for params in zip(*(replica.params for replica in replicas), strict=True):
            if params[0].grad is not None:
                mean = sum(param.grad for param in params) / workers
                for param in params:
                    param.grad = mean.clone()
        state = first.floats()
        for replica in replicas:
            for key, own in replica.floats().items():
                if own.layout == torch.strided and own.shape == state[key].shape and key not in kind.unshared:
                    own.copy_(state[key])
        for replica in replicas:
            torch.nn.utils.clip_grad_norm_(replica.params, 1.0)
            replica.optimizer.step()
        for key, item in first.floats().items():
            old = average.get(key)
            is_new = old is None or old.shape != item.shape or item.layout != torch.strided
            is_copied = is_new or any(fnmatchcase(key, pattern) for pattern in kind.copied)
            average[key] = item.clone() if is_copied else DECAY * old + (1 - DECAY) * item
    getattr(first.optimizer, "eval", lambda: None)()
    return first.floats(), average, losses


def assert_matches_the_plain_loop(finished, name, workers):
    with torch.jit.optimized_execution(False):  # or the resume would find a plan that the first run lacked
        base, average, losses = plain_loop(getattr(zoo_tasks, name), workers)
    assert list(column(finished, "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    for which, expected in {"base": base, "ema": average}.items():
        found = save_load.load_weights(finished.checkpoint("last"), which)
        torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=1e-4, atol=1e-5)


def assert_resumes_exactly(folder, finished, name, *keys, workers):
    """Every file of the last checkpoint must come out the same, and so the optimizer's state too."""
    last, scores = finished.checkpoint("last"), column(finished, "val/ema/loss")
    shutil.rmtree(last.path)
    shutil.rmtree(folder / "final")
    resumed = run(folder, name, *keys, workers=workers)
    assert "Resuming from step 3" in resumed.notes
    assert resumed.checkpoint("last").files == last.files
    assert column(resumed, "val/ema/loss") == scores


@pytest.mark.slow
@pytest.mark.quick("TakingTurns-1", "SpectralNorm-1", "ExtraState-1", "Queue-2", "ScheduleFree-1", "Gpt2-1")
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", ZOO)
def test_it_trains_as_in_a_plain_loop_and_resumes_exactly(tmp_path, name, workers):
    finished = run(tmp_path, name, workers=workers)
    assert_matches_the_plain_loop(finished, name, workers)
    assert_resumes_exactly(tmp_path, finished, name, workers=workers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy"), [(name, strategy) for name in ZOO for strategy in getattr(zoo_tasks, name).sharded]
)
def test_it_does_so_when_sharded(tmp_path, name, strategy):
    finished = run(tmp_path, name, f"workers.strategy={strategy}", workers=2)
    assert_matches_the_plain_loop(finished, name, 2)
    assert_resumes_exactly(tmp_path, finished, name, f"workers.strategy={strategy}", workers=2)


@pytest.mark.slow
@pytest.mark.quick("Tied", "ExtraState")
@pytest.mark.parametrize("name", ZOO)
def test_it_starts_another_run_and_its_export_scores_the_same(tmp_path, cli, name):
    first = run(tmp_path / "first", name, "task.test=11", "checkpoint.monitor=null")
    second = run(tmp_path / "second", name, f"init.checkpoint={first.checkpoint(3).path}")
    assert training_state(second.checkpoint("last")) == training_state(first.checkpoint("last"))
    third = run(tmp_path / "third", name, f"init.weights={first.path}", "train.max_steps=1")
    assert f"Starting from {'' if name in ('GrowingBuffer', 'LateBuffer') else first.path}" in third.notes

    assert cli("export", first.path, "-o", tmp_path / "export")[0] == 0
    for split in ("val", "test"):
        status, out, err = cli("eval", tmp_path / "export", "--split", split, "--json")
        assert status == 0, err
        assert json.loads(out)[f"{split}/ema/loss"] == column(first, f"{split}/ema/loss")[6]
