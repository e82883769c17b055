"""What a checkpoint holds beyond weights, what is refused, and the rehearsal. test_zoo.py has the tasks."""

import collections
import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import zoo_tasks
from harness import SUPPORT, assert_same_weights, column, config_for, steps, train
from raywake import EMA, InputError, RaywakeError
from raywake.checkpoint import save_load
from raywake.checkpoint.state_tree import pack, unpack
from raywake.optim import SGD, AdamW
from raywake_service.config.compose import load_config

VALUES = [
    *(None, True, 3, 2.5, "text", b"\0bytes", float("inf"), torch.float16, torch.device("cpu")),
    *((1, [2, (3,)]), {1, 2}, frozenset("a"), torch.Size([2, 3]), {"$tensor": 1, 2: {"a": None}}, {}),
    *(np.float32(0.1), np.float64(0.1), np.int8(3), np.bool_(True), collections.deque([1, 2], maxlen=3)),
    *(collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
    *(np.arange(6, dtype=np.uint16).reshape(2, 3), torch.eye(2).to_sparse(), torch.ones(2).bfloat16()),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type(value):
    tensors = {}
    back = unpack(json.loads(json.dumps(pack(value, tensors), allow_nan=False)), tensors)
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.slow
def test_at_another_worker_count_all_get_the_task_state_of_rank_0(tmp_path):
    first = train(tmp_path, "zoo_tasks:Queue", "train.max_steps=2", workers=2).checkpoint("last")
    before = [state["task"]["state"]["seen"] for state in save_load.load_component(first, "workers")]
    assert before[0] != before[1]
    last = train(tmp_path, "zoo_tasks:Queue", "train.max_steps=3", workers=3).checkpoint("last")
    after = [state["task"]["state"]["seen"] for state in save_load.load_component(last, "workers")]
    assert [(seen >= before[0], (seen - before[0]).total()) for seen in after] == [
        (True, 2),
        (True, 2),
        (True, 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stop_in_a_validation_that_changes_the_task_resumes_exactly(tmp_path, workers):
    keys = "state_tasks:CountsValidation", "eval.batch_size=2"
    assert steps(train(tmp_path / "b", *keys, workers=workers, stop_at=5)) == [3]
    straight = train(tmp_path / "a", *keys, workers=workers)
    for _ in range(2):  # the second time, that checkpoint has its scores
        resumed = train(tmp_path / "b", *keys, workers=workers)
        assert_same_weights(resumed, straight)
        shutil.rmtree(resumed.checkpoint("last").path)


def test_weights_with_a_parameter_that_the_model_has_lost_are_refused(tmp_path, cli):
    (switch := tmp_path / "switch").touch()
    run = train(tmp_path / "run", "state_tasks:Shrinking", f"task.file={switch}")
    switch.unlink()
    status, _, err = cli("eval", run.path)
    assert (status, "gain" in err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "key", "message"),
    [
        ("Unsavable", "", "Cannot save the object at /task/state/handle"),
        ("SavesOnly", "", "must define both state_dict and load_state_dict"),
        ("Growing", "", r"The parameter extra was made after build_model\(\)"),
        ("OwnReentrant", "workers.bucket_size=100", "backward pass of its own"),
        ("Scripted", "workers.strategy=fsdp", r"fsdp cannot shard 1\.0, which is TorchScript"),
        (
            "Scripted",
            "ema.copy_buffers=*.runing_mean",
            r"ema: copy_buffers: no buffer matches \*\.runing_mean",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_a_save(tmp_path, task, key, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, f"state_tasks:{task}", *filter(None, [key]), workers=2)
    assert not list(tmp_path.glob("checkpoints/*/manifest.json"))


def test_a_model_that_is_pruned_in_mid_run_trains_with_a_warning(tmp_path):
    assert "has gained or lost the parameter 0.weight" in train(tmp_path, "state_tasks:PrunedLate").notes


def test_a_run_says_which_parts_stay_in_eval_mode(tmp_path):
    assert (
        "stay in eval mode, with no dropout and fixed statistics: 0."
        in train(tmp_path / "a", "PartlyFrozen").notes
    )
    assert "eval mode" not in train(tmp_path / "b", "Noisy").notes


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("ExtraState", "1._extra_state"), ("SparseBuffer", "1.adjacency"), ("Queue", "the task's state")],
)
def test_an_export_to_one_file_says_what_it_lacks(tmp_path, cli, name, lacking):
    run = train(tmp_path / "run", f"zoo_tasks:{name}")
    status, _, err = cli("export", run.path, "-o", tmp_path / "model.safetensors")
    assert (status, f"cannot hold {lacking}." in err) == (0, True)


def test_snapshots_hold_resting_layers_and_no_buffer_that_is_copied(tmp_path):
    first = train(tmp_path / "a", "state_tasks:RestingSpectral", "ema.posthoc={every: 2}")
    keys = "state_tasks:RestingSpectral", "ema.posthoc={every: 2}", "train.max_steps=8"
    train(tmp_path / "b", *keys, f"init.checkpoint={first.path}")  # it starts with those layers at rest
    stored = json.loads((tmp_path / "b/snapshots/step-00000000/state.json").read_text())["components"]["keys"]
    model = zoo_tasks.SpectralNorm().build_model()
    assert stored.keys() == dict(model.named_parameters()).keys()


def test_a_run_warns_once_of_an_average_that_is_far_worse_than_the_base(tmp_path):
    keys = "state_tasks:Flipping", "train.max_steps=40", "eval.every=10", "ema.decay=0.5"
    run = train(tmp_path / "a", *keys)
    assert run.notes.count("The average ema has a val loss of") == 1
    # This one still has 1.5% of the starting weights at the end, where it is what an export would give.
    assert train(tmp_path / "c", *keys, "ema.decay=0.9").notes.count("The average ema has a val loss of") == 1
    run = train(tmp_path / "b", *keys, "ema.copy_buffers=*.sign")
    assert "The average" not in run.notes
    assert column(run, "val/ema/loss")[40] == pytest.approx(column(run, "val/base/loss")[40], rel=0.2)


@pytest.mark.parametrize(
    "name",
    ["SpectralNorm", "OldSpectralNorm", "WeightNorm", "OldWeightNorm", "Orthogonal", "QuantizationAware"],
)
def test_the_average_of_torchs_wrappers_scores_like_the_base(name):
    task = getattr(zoo_tasks, name)()
    model, batch = task.build_model(), task.collate(task.dataset("train"))
    optimizer = AdamW(model.parameters(), 0.02, ema=(ema := EMA(model, 0.9)))
    for _ in range(100):
        optimizer.zero_grad()
        task.loss(model, batch).backward()
        optimizer.step()
        for key, buffer in model.named_buffers():  # the other sign is just as right, and training finds both
            if key.endswith(("_u", "_v")):
                buffer.neg_()
    base = task.loss(model.eval(), batch).item()
    with ema.applied():
        assert task.loss(model, batch).item() == pytest.approx(base, abs=0.02)


def test_optimizers_that_share_an_average_update_it_once_a_step():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    ema = EMA(model, 0.5)
    model(torch.ones(2)).sum().backward()
    optimizers = [SGD(layer.parameters(), 0.1, ema=ema) for layer in model]
    expected = model[0].weight.detach().clone()
    for _ in range(3):
        optimizers[0].step()
        with pytest.warns(UserWarning, match="Several optimizers have one EMA"):
            optimizers[1].step()
        expected = (expected + model[0].weight) / 2
    assert ema.step == 3
    torch.testing.assert_close(ema.weights()["0.weight"], expected)
    with warnings.catch_warnings(action="error"):
        SGD(model.parameters(), 0.1, ema=ema).step()  # one that takes over
    assert ema.step == 4


@pytest.fixture
def rehearse(monkeypatch):
    """With the harness in place of a new process and its Ray."""
    from raywake_service.doctor import rehearsal

    def in_place(config, plan):
        source = config.model_dump(mode="json")
        train(config.run.dir, source, workers=config.workers.count, apart=True, rehearsal=plan)

    monkeypatch.setattr(rehearsal, "_train_apart", in_place)
    return lambda task, *keys: rehearsal.rehearse(load_config(config_for("unused", task), keys))


def test_a_rehearsal_says_that_the_bits_agree(rehearse):
    said = rehearse("zoo_tasks:Queue", "workers={count: 2, strategy: fsdp}", "train.max_steps=1000")
    assert said == "resumed from step 3 in a new process, the run has the same bits at step 6"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "key", "cause"),
    [
        ("state_tasks:Forgetting", "train.max_steps=50", "did not bring back the task's passes"),
        ("state_tasks:OwnGenerator", "train.max_steps=50", r"did not bring back the task's noise\.generator"),
        ("state_tasks:ForgettingLayer", "train.max_steps=50", r"did not bring back the model's 1\.passes"),
        ("Regression", "optim.name=state_tasks:Forgetful", "did not bring back the optimizer's steps"),
        ("state_tasks:ByTheClock", "train.max_steps=50", "Look for a global variable"),
    ],
)
def test_a_rehearsal_names_the_first_tensor_that_differs_and_the_cause(rehearse, task, key, cause):
    with pytest.raises(RaywakeError, match=rf"0\.bias of the base weights is off by \S+\. .*{cause}"):
        rehearse(task, "workers.count=1", key)


@pytest.mark.ray
def test_doctor_rehearses_on_ray_and_leaves_the_run_alone(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    (config := tmp_path / "job.yaml").write_text(
        json.dumps(config_for(tmp_path / "run", "state_tasks:Forgetting"))
    )
    status, out, _ = cli("doctor", config, "workers.count=1", "train.max_steps=100", "--rehearse")
    assert status == 1
    assert "differs at step 6" in out
    assert "did not bring back the task's passes." in out
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize(("name", "is_warned"), [("TwoInOne", True), ("SharingGroups", False)])
def test_optimizers_within_an_optimizer_resume_and_a_rate_that_misses_them_is_warned_of(
    tmp_path, name, is_warned
):
    keys = "Regression", f"optim.name=state_tasks:{name}", "optim.schedule=cosine"
    straight = train(tmp_path / "a", *keys)
    train(tmp_path / "b", *keys, stop_at=2)
    assert_same_weights(train(tmp_path / "b", *keys), straight)
    assert straight.notes.count("does not pass it on") == is_warned


def test_a_model_with_an_expanded_buffer_resumes_and_is_tested(tmp_path):
    keys = "state_tasks:Expanded", "task.test=4"
    train(tmp_path / "b", *keys, stop_at=2)
    resumed = train(tmp_path / "b", *keys)
    assert_same_weights(resumed, train(tmp_path / "a", *keys))
    assert "test/ema/loss" in resumed.metrics[-1]
