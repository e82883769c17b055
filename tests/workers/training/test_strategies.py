"""zero and fsdp against a plain torch loop, and their sharded checkpoints."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import wide_tasks
from harness import assert_same_weights, column, make_job, steps, train
from raywake import InputError, RaywakeError
from raywake.checkpoint import save_load, snapshots
from raywake.storage.path import StoragePath
from raywake.training import preflight
from reference import CLOSE, assert_matches, plain_torch

SHARDED = ["zero", "fsdp"]
STACKED = "wide_tasks:Stacked"


def spread(run_dir, strategy, workers, *overrides, task=STACKED, **options):
    return train(run_dir, task, f"workers.strategy={strategy}", *overrides, workers=workers, **options)


def expected(task_class=wide_tasks.Stacked, samples=21, **options):
    task = task_class(task_class.Config(train=samples))
    return plain_torch(task, groups=task.param_groups, **options)


@pytest.mark.slow
@pytest.mark.quick("zero-2-3-100", "fsdp-2-3-100")
@pytest.mark.parametrize(("workers", "micro", "bucket"), [(2, 3, 100), (3, "null", 100), (3, 2, "null")])
@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_each_strategy_gives_the_update_of_one_large_batch(tmp_path, strategy, workers, micro, bucket):
    # Batches of 7, 7 and 1. Ranks get unequal numbers of micro-batches, and then none.
    # With a bucket size the gradients go through DDP, and otherwise as one message.
    sizes = "task.train=15", "train.batch_size=7", f"train.micro_batch_size={micro}"
    run = spread(tmp_path, strategy, workers, *sizes, f"workers.bucket_size={bucket}")
    assert_matches(run, expected(samples=15, batch_size=7))
    assert max(column(run, "train/grad_norm").values()) > 1, "the clip must have been at work"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_torchs_own_optimizers_work_on_slices(tmp_path, strategy):
    spread(tmp_path, strategy, 3, "optim.name=torch.optim.NAdam", stop_at=2)
    run = spread(tmp_path, strategy, 2, "optim.name=torch.optim.NAdam")
    assert_matches(run, expected(optimizer=torch.optim.NAdam))


@pytest.mark.slow
@pytest.mark.quick("zero")
@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_a_resume_is_bit_identical(tmp_path, strategy):
    keys = strategy, 3, "train.micro_batch_size=2", "train.precision=fp16", "workers.bucket_size=100"
    straight = spread(tmp_path / "a", *keys, task="wide_tasks:NoisyBlocks")
    assert steps(spread(tmp_path / "b", *keys, task="wide_tasks:NoisyBlocks", stop_at=2)) == [2]
    assert_same_weights(spread(tmp_path / "b", *keys, task="wide_tasks:NoisyBlocks"), straight)


@pytest.mark.slow
def test_a_run_goes_on_under_any_strategy_and_worker_count(tmp_path):
    layouts = [("fsdp", 3), ("zero", 2), ("fsdp", 4), ("ddp", 2), ("fsdp", 2), ("ddp", 1), ("zero", 3)]
    for step, (strategy, workers) in enumerate(layouts, 1):
        run = spread(tmp_path, strategy, workers, f"train.max_steps={step}", "eval.every=null")
    assert_matches(run, expected(steps=len(layouts)))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [("zero", 3), ("fsdp", 3), ("fsdp", 3, "workers.gather_limit=1")])
def test_scores_of_a_far_average_are_those_of_its_export_in_a_plain_model(tmp_path, cli, keys):
    # 7 samples in batches of 2 leave two ranks without one in the second round.
    sizes = "task.val=7", "task.test=1", "eval.batch_size=2"
    run = spread(
        tmp_path / "run", *keys, *sizes, "ema.decay=0.97", "optim.lr=0.05", "checkpoint.monitor=null"
    )
    task = wide_tasks.Stacked(wide_tasks.Stacked.Config(val=7, test=1))
    model, scores = task.build_model(), run.checkpoint("last").metrics | run.metrics[-1]
    for name, final in {"base": "model.safetensors", "ema": "model-EMA.safetensors"}.items():
        assert cli("export", run.path, "-o", tmp_path / "out.safetensors", "--weights", name)[0] == 0
        model.load_state_dict(exported := load_file(tmp_path / "out.safetensors"))
        torch.testing.assert_close(load_file(tmp_path / "run/final" / final), exported, rtol=0, atol=0)
        for split in ("val", "test"):
            loss = task.loss(model, task.collate(task.dataset(split))).item()
            assert scores[f"{split}/{name}/loss"] == pytest.approx(loss, rel=1e-5)
    assert scores["val/ema/loss"] > 1.2 * scores["val/base/loss"]
    again = json.loads(cli("eval", run.path, "--json")[1])
    assert again == pytest.approx(run.checkpoint("last").metrics, rel=1e-5)


def test_under_fsdp_an_evaluation_may_call_a_small_model_as_often_as_it_likes(tmp_path):
    keys = "eval.batch_size=2", "train.max_steps=0"
    runs = [spread(tmp_path / way, way, 2, *keys, task="wide_tasks:Repeating") for way in ("ddp", "fsdp")]
    assert runs[1].checkpoint().metrics == pytest.approx(runs[0].checkpoint().metrics)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", SHARDED)
def test_each_rank_writes_its_share_as_safetensors(tmp_path, strategy):
    checkpoint = spread(tmp_path, strategy, 4, "train.max_steps=1", task="wide_tasks:Wide").checkpoint()
    kinds = "model", "model-EMA", "state"
    names = {f"rank-0000{rank}.{kind}.safetensors" for rank in range(4) for kind in kinds}
    assert set(checkpoint.folder.entries()) == names | {"state.json", "manifest.json"}
    assert checkpoint.folder.read_json("manifest.json")["version"] == 3
    for kind in kinds:
        parts = [load_file(f"{checkpoint.path}/rank-0000{rank}.{kind}.safetensors") for rank in range(4)]
        sizes = [sum(tensor.numel() for tensor in part.values()) for part in parts]
        assert max(sizes) < 0.31 * sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["gone", "altered"])
def test_a_lost_or_damaged_slice_is_never_loaded(tmp_path, harm):
    spread(tmp_path, "fsdp", 3)
    slice_ = tmp_path / "checkpoints/step-00000006/rank-00002.state.safetensors"
    slice_.unlink() if harm == "gone" else slice_.write_bytes(slice_.read_bytes()[:-4] + b"oops")
    run = spread(tmp_path, "zero", 2, "train.max_steps=7")
    assert str(slice_) in run.notes
    assert "Resuming from step 3" in run.notes
    assert_matches(run, expected(steps=7))


def test_retention_removes_all_of_a_sharded_checkpoint(tmp_path):
    run = spread(tmp_path, "zero", 2, "checkpoint={every: 1, keep: 1, monitor: null}")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000006"]
    run.checkpoint().verify()


def test_weights_that_are_not_finite_on_one_rank_stop_the_save_on_all(tmp_path):
    with pytest.raises(RaywakeError, match="weights are non-finite"):
        spread(tmp_path, "zero", 2, "task.at=4", task="Spoiled")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]


def test_sharded_state_goes_to_s3_and_back(s3):
    spread(s3.uri, "fsdp", 2, stop_at=2)
    assert_matches(spread(s3.uri, "zero", 3), expected())


@pytest.mark.slow
@pytest.mark.parametrize("key", ["weights", "checkpoint"])
def test_a_sharded_run_starts_from_another(tmp_path, key):
    source = spread(tmp_path / "a", "zero", 2, "train.max_steps=3")
    runs = [spread(tmp_path / way, way, 3, f"init.{key}={source.path}") for way in ("ddp", "fsdp")]
    assert_same_weights(*runs, **CLOSE)
    assert column(runs[1], "train/loss")[4] != column(spread(tmp_path / "b", "ddp", 1), "train/loss")[1]


@pytest.mark.slow
def test_post_hoc_averages_come_from_sharded_snapshots(tmp_path):
    rebuilt = []
    for way in ("ddp", *SHARDED):
        run = spread(tmp_path / way, way, 3, "ema.posthoc={every: 2}")
        rebuilt.append(snapshots.rebuild(StoragePath.at(run.path), run.checkpoint("last"), 0.2))
    torch.testing.assert_close(rebuilt[1:], rebuilt[:1] * 2, **CLOSE)
    assert not torch.allclose(
        rebuilt[0]["gain"], save_load.load_weights(run.checkpoint("last"), "base")["gain"]
    )


def test_state_that_is_no_tensor_is_kept_beside_slices(tmp_path):
    spread(tmp_path, "fsdp", 2, task="Unusual", stop_at=2)
    state = save_load.load_weights(spread(tmp_path, "zero", 2, task="Unusual").checkpoint("last"), "ema")
    assert state["_extra_state"] == {"calls": 6, "shape": (1, 2)}
    assert state["mask"][3] == -math.inf


@pytest.mark.slow
def test_a_hugging_face_model_is_sharded_by_its_own_blocks(tmp_path):
    keys = "workers.activation_checkpointing=true", "train.max_steps=2"
    plain = spread(tmp_path / "a", "ddp", 2, keys[1], task="Language")
    run = spread(tmp_path / "b", "fsdp", 2, *keys, task="Language")
    assert "gives none" not in run.notes
    assert column(run, "val/ema/loss") == pytest.approx(column(plain, "val/ema/loss"), rel=1e-4)


@pytest.mark.slow
def test_a_model_on_the_meta_device_starts_the_same_under_any_strategy(tmp_path, cli):
    alone = spread(tmp_path / "a", "ddp", 1, task="wide_tasks:OnMeta")
    run = spread(tmp_path / "b", "fsdp", 3, "task.file=sharded", task="wide_tasks:OnMeta")
    assert_same_weights(run, alone, **CLOSE)
    state = save_load.load_weights(run.checkpoint(), "base")
    assert torch.equal(state["entry.weight"], state["exit.weight"])
    assert not torch.allclose(state["layers.0.wide.weight"], state["layers.1.wide.weight"], atol=0.1)
    assert cli("eval", alone.path)[0] == 0


def test_what_cannot_be_sharded_is_refused(tmp_path):
    with pytest.raises(InputError, match="gain was built on the meta device, and nothing gave it values"):
        spread(tmp_path / "a", "fsdp", 2, "task.file=forgetful", task="wide_tasks:OnMeta")
    with pytest.raises(InputError, match=r"state_dict\(\) renames, changes or leaves out bias"):
        spread(tmp_path / "b", "zero", 2, task="wide_tasks:Extra")
    keys = "workers.strategy=zero", "optim.name=torch.optim.Adafactor"
    with pytest.raises(InputError, match=r"may not suit torch\.optim\.Adafactor"):
        preflight.check_job(make_job(tmp_path, STACKED, *keys))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "message"),
    [("Masked", "mask was built on the meta device"), ("Penalised", "whole only inside its forward")],
)
def test_what_would_go_wrong_in_silence_under_fsdp_is_explained(tmp_path, task, message):
    with pytest.raises(RaywakeError, match=message):
        spread(tmp_path, "fsdp", 2, task=f"wide_tasks:{task}")
