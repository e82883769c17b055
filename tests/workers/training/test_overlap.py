"""The order of DDP's buckets, and where a step's time goes."""

import pytest
import torch
import torch.distributed as dist

import overlap_tasks
from harness import assert_same_weights, column, make_job, on_ranks, train, train_as_rank
from raywake.checkpoint import save_load
from raywake.distributed import Ranks
from raywake.training.cadence import Cadence
from raywake.training.parallel.exchange import GradientExchange
from raywake.training.train_state import TrainState
from reference import assert_matches, plain_torch

BUCKETS = "workers.bucket_size=20KB"


def _buckets_sent_before_the_first_layer(run_dir, stop_at):
    """In each step: the share of the buckets that have left when the backward pass reaches that layer."""
    sent, shares, wrap = [], [], GradientExchange._wrap

    def count(_, bucket):
        sent.append(overlap_tasks.reached_first_layer.is_set())
        if bucket.is_last():
            shares.append(sent.count(False) / len(sent))
            sent.clear()
            overlap_tasks.reached_first_layer.clear()
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def wrap_and_count(exchange, module):
        wrap(exchange, module)
        exchange.wrapper.register_comm_hook(None, count)

    GradientExchange._wrap = wrap_and_count
    train_as_rank(make_job(run_dir, "overlap_tasks:FirstIsLast", BUCKETS), stop_at)
    return shares


def test_buckets_leave_during_backward_though_the_first_layer_is_registered_last(tmp_path):
    first, second, third = on_ranks(2, _buckets_sent_before_the_first_layer, tmp_path, 3)[0]
    resumed = on_ranks(2, _buckets_sent_before_the_first_layer, tmp_path, 1)[0]
    assert first == 0
    assert min(second, third, *resumed) >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "stop_at"), [("ddp", 1), ("zero", 4)])
def test_with_three_ranks_a_resume_keeps_the_buckets_and_so_the_bits(tmp_path, strategy, stop_at):
    keys = "overlap_tasks:Alternating", BUCKETS, f"workers.strategy={strategy}"
    straight = train(tmp_path / "a", *keys, workers=3)
    train(tmp_path / "b", *keys, workers=3, stop_at=stop_at)
    assert_same_weights(train(tmp_path / "b", *keys, workers=3), straight)


@pytest.mark.slow
def test_the_new_buckets_give_the_gradients_of_a_plain_loop(tmp_path):
    run = train(tmp_path, "overlap_tasks:FirstIsLast", BUCKETS, workers=2)
    assert_matches(run, plain_torch(overlap_tasks.FirstIsLast()))


def _buckets_after_an_older_checkpoint(run_dir):
    job = make_job(run_dir, "overlap_tasks:FirstIsLast", BUCKETS)
    state = TrainState(Cadence(job.config, 1), job.new_task(), Ranks(torch.device("cpu")))
    contents = state.contents()
    del contents.components["strategy"]
    contents.components.pop(save_load.WORKER_STATES)
    state.restore(3, contents, "older")
    state.strategy.end_update()
    return list(map(id, state.strategy._exchange.wrapper.parameters())) == list(
        map(id, state.model.parameters())
    )


@pytest.mark.slow
def test_a_run_from_before_the_order_was_saved_keeps_the_order_of_registration(tmp_path):
    assert on_ranks(2, _buckets_after_an_older_checkpoint, tmp_path) == [True, True]


@pytest.mark.parametrize(
    ("phase", "workers", "keys"),
    [
        ("data", 1, ()),
        ("forward_backward", 1, ()),
        ("update", 1, ()),
        ("saving", 1, ()),
        ("exchange", 2, (BUCKETS,)),
        pytest.param("exchange", 2, (), marks=pytest.mark.slow),
        pytest.param("forward_backward", 2, (BUCKETS,), marks=pytest.mark.slow),
    ],
)
def test_a_pause_is_counted_in_the_phase_in_which_it_happens(tmp_path, phase, workers, keys):
    """A pause cannot take less time than it is given, so this holds on a machine of any speed."""
    keys = (
        *keys,
        f"task.file={phase}",
        "train.max_steps=3",
        "checkpoint.every=1",
        "optim.name=overlap_tasks:Pausing",
    )
    run = train(tmp_path, "overlap_tasks:Pauses", *keys, workers=workers)
    least = 1000 * overlap_tasks.PAUSE_SECONDS / (2 if phase == "exchange" else 1)  # rank 0 may be late too
    assert max(column(run, f"train/{phase}_ms")[step] for step in (2, 3)) >= least
    if workers == 1:
        assert set(column(run, "train/exchange_ms").values()) == {0}
