"""A collective in a hook that only some ranks enter."""

import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from pydantic import BaseModel

import raywake
from harness import column, on_ranks, train
from raywake import InputError
from raywake.distributed import Ranks
from raywake.training import collective_guard

pytestmark = [pytest.mark.slow, pytest.mark.timeout(90)]
TASK = "test_lone_collectives:Talking"


class Talking(raywake.Task):
    class Config(BaseModel):
        hook: str
        only: int | None = None
        val: int = 8

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(2, 1))

    def blocks(self, model):
        return list(model)

    def dataset(self, split):
        return {"train": torch.randn(16, 2), "val": torch.randn(self.config.val, 2)}.get(split)

    def loss(self, model, batch):
        return model(batch).square().mean()

    def talk(self, hook):
        total = torch.ones(1)
        if self.config.hook in (hook, "all") and self.config.only in (None, self.context.rank):
            dist.all_reduce(total)
        return total

    def evaluate(self, model, batch):
        return {"workers": self.talk("evaluate")}

    def summarize(self, merged):
        if self.config.hook == "summarize":
            dist.barrier()
        return merged

    def write_predictions(self, merged, output):
        if self.config.hook == "write_predictions":
            dist.all_gather_object([None, None], merged)
        output.write_text("")

    def after_step(self, model):
        self.talk("after_step")

    def after_validation(self, model, scores):
        self.talk("after_validation")
        if self.context.rank == 0 and self.config.hook in ("model", "average"):
            (model if self.config.hook == "model" else self.context.average())(torch.ones(2))


@pytest.mark.parametrize(
    ("hook", "setting", "fix"),
    [
        ("summarize", "task.val=8", "sync_on_compute=False"),
        ("write_predictions", "eval.predictions=txt", "runs on one worker"),
        ("evaluate", "task.val=12", "different numbers of batches"),
        ("after_step", "task.only=1", "on every worker"),
        ("after_validation", "task.only=0", "on every worker"),
    ],
)
def test_the_hook_and_the_line_are_named(tmp_path, hook, setting, fix):
    with pytest.raises(InputError, match=rf"task's {hook}\(\).*test_lone_collectives.py, line \d+.*{fix}"):
        train(tmp_path, TASK, f"task.hook={hook}", "eval.batch_size=4", setting, workers=2)


@pytest.mark.parametrize(
    ("settings", "hook"),
    [
        (["workers.strategy=zero", "task.hook=evaluate", "task.val=12"], "evaluate"),
        (["workers.strategy=fsdp", "task.hook=model", "workers.gather_limit=1"], "after_validation"),
    ],
)
def test_also_while_the_others_wait_to_gather_an_average(tmp_path, settings, hook):
    with pytest.raises(InputError, match=rf"task's {hook}\(\).*worker 0 entered"):
        train(tmp_path, TASK, "eval.batch_size=4", *settings, workers=2)


def test_one_rank_may_ask_for_a_sharded_average_in_a_hook(tmp_path):
    assert train(tmp_path, TASK, "workers.strategy=zero", "task.hook=average", workers=2).status == "finished"


def test_collectives_that_all_enter_work(tmp_path):
    run = train(tmp_path, TASK, "task.hook=all", "eval.batch_size=4", workers=2)
    assert column(run, "val/ema/workers") == {3: 2, 6: 2}


def guarded(case):
    collective_guard.LOOK_SECONDS = 0.05
    ranks = Ranks(torch.device("cpu"))
    pair = dist.new_group([0, 1])
    with closing(collective_guard.CollectiveGuard(ranks)) as guard:
        try:
            with guard.watching("hook()"):
                dist.barrier()
                if ranks.rank == 0 and case in ("stuck", "not waited for"):
                    dist.all_reduce(torch.ones(1), async_op=case != "stuck")
                if ranks.rank < 2 and case == "some ranks' own group":
                    dist.barrier(pair)
                if ranks.rank == 0 and case == "slow":
                    time.sleep(0.5)
        except InputError as error:
            dist.barrier = lambda: None  # the harness ends with one, and the ranks have hung up
            return str(error)
    return None


@pytest.mark.parametrize("case", ["stuck", "not waited for"])
def test_every_rank_gets_the_error(case):
    assert all("worker 0 entered" in error for error in on_ranks(3, guarded, case))


@pytest.mark.parametrize("case", ["slow", "some ranks' own group"])
def test_what_is_no_fault(case):
    assert on_ranks(3, guarded, case) == [None] * 3
