"""`context.average()`, against a plain torch loop whose teacher is a deep copy."""

import copy
import json
import math
from fnmatch import fnmatchcase

import pytest
import torch
from torch import nn

import method_tasks
import tasks
from harness import SUPPORT, assert_same_weights, column, train, weights
from raywake import InputError
from raywake.data import Loader
from raywake.data.collate import collate
from reference import CLOSE
from shadow import GPU

STEPS = 6
slow = pytest.mark.slow
BLOCKWISE = "workers.strategy=fsdp", "workers.gather_limit=1"
ENCODER = "ema.match=encoder.*"


def by_hand(kind, match="*", decay=lambda step: 0.8):
    """The student's weights and the teacher's."""
    task = kind()
    student = task.build_model()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    task.teacher = lambda: teacher
    optimizer = torch.optim.AdamW(student.parameters(), 0.01)
    loader = Loader(task.dataset("train"), 8)
    for task.context.step in range(STEPS):
        before = copy.deepcopy(teacher.state_dict())
        task.loss(student, next(iter(loader))).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        beta = decay(task.context.step + 1)
        teacher.load_state_dict(
            {
                name: beta * before[name] + (1 - beta) * now
                if fnmatchcase(name, match) and now.is_floating_point()
                else now
                for name, now in student.state_dict().items()
            }
        )
    return [dict(student.state_dict()), dict(teacher.state_dict())]


def loss_of(kind, student_state, teacher_state, split, count):
    task = kind()
    student, teacher = task.build_model().eval(), task.build_model().eval()
    student.load_state_dict(student_state)
    teacher.load_state_dict(teacher_state)
    task.teacher = lambda: teacher
    return task.loss(student, collate(tasks.points(split, count))).item()


def assert_trained_as(run, expected, **tolerance):
    torch.testing.assert_close([weights(run), weights(run, "ema")], expected, **(tolerance or CLOSE))


@pytest.mark.parametrize(
    ("workers", "keys"),
    [
        (1, ("train.micro_batch_size=3",)),
        (1, (ENCODER,)),
        pytest.param(2, ("workers.bucket_size=1KB", "workers.activation_checkpointing=true"), marks=slow),
        pytest.param(3, ("workers.strategy=zero", "train.micro_batch_size=2"), marks=slow),
        pytest.param(2, ("workers.strategy=zero", ENCODER), marks=slow),
        pytest.param(2, ("workers.strategy=fsdp", ENCODER), marks=slow),
        pytest.param(2, BLOCKWISE, marks=slow),
        pytest.param(2, (*BLOCKWISE, "ema.match=encoder.0.*"), marks=slow),
        pytest.param(1, ("workers.compile={backend: aot_eager}",), marks=slow),
        pytest.param(2, (*BLOCKWISE, "workers.compile={backend: aot_eager}"), marks=slow),
    ],
    ids=str,
)
def test_a_teacher_trains_as_by_hand_is_scored_and_resumes(tmp_path, workers, keys):
    match = next((key.partition("=")[2] for key in keys if key.startswith("ema.match")), "*")
    keys = "method_tasks:Distilled", *keys, "task.test=9", "eval.batch_size=4", "checkpoint.mode=max"
    run = train(tmp_path / "a", *keys, workers=workers)
    assert_trained_as(run, by_hand(method_tasks.Distilled, match))
    assert run.best_step < STEPS  # so the test's teacher is not the one in memory
    for split, count, step in (("val", 11, STEPS), ("test", 9, run.best_step)):
        for name in ("base", "ema"):
            states = weights(run, name, step), weights(run, "ema", step)
            expected = loss_of(method_tasks.Distilled, *states, split, count)
            assert column(run, f"{split}/{name}/loss")[step] == pytest.approx(expected, rel=1e-5)
    train(tmp_path / "b", *keys, workers=workers, stop_at=2)
    assert_same_weights(train(tmp_path / "b", *keys, workers=workers), run)


def test_the_decay_follows_its_schedule_over_the_run(tmp_path):
    run = train(tmp_path, "method_tasks:Distilled", "ema={decay: 0.5, schedule: cosine}")
    decay = lambda step: 1 - 0.5 * (1 + math.cos(math.pi * (step - 1) / STEPS)) / 2  # noqa: E731
    assert_trained_as(run, by_hand(method_tasks.Distilled, decay=decay))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=slow)])
def test_a_teacher_in_train_mode_uses_the_batchs_statistics_and_keeps_none(tmp_path, workers):
    run = train(tmp_path, "method_tasks:NormedTeacher", "workers.sync_batchnorm=true", workers=workers)
    assert_trained_as(run, by_hand(method_tasks.NormedTeacher))


@slow
@pytest.mark.parametrize(
    "keys",
    [
        ("ema.match=head.*",),
        ("workers.strategy=zero", "train.precision=fp16", "train.loss_scale.initial=8"),
        ("workers.strategy=fsdp", "train.precision=bf16"),
    ],
    ids=str,
)
def test_a_teachers_mode_and_dropout_survive_a_resume(tmp_path, keys):
    keys = "method_tasks:NormedTeacher", "task.at=1", "task.train=24", *keys
    train(tmp_path / "b", *keys, workers=2, stop_at=2)
    straight, resumed = (train(tmp_path / name, *keys, workers=2) for name in "ab")
    assert_same_weights(resumed, straight)
    assert column(resumed, "val/ema/loss") == column(straight, "val/ema/loss")


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_lora_model_has_a_teacher(tmp_path, strategy):
    run = train(tmp_path, "method_tasks:LoraTeacher", f"workers.strategy={strategy}", workers=2)
    assert_trained_as(run, by_hand(method_tasks.LoraTeacher))


@slow
@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_a_sharded_average_is_gathered_for_an_evaluation_in_which_a_rank_has_no_batch(tmp_path, strategy):
    keys = "method_tasks:TeacherOnlyInEvaluation", "eval.batch_size=16"
    alone = train(tmp_path / "a", *keys)
    run = train(tmp_path / "b", *keys, f"workers.strategy={strategy}", workers=2)
    assert column(run, "val/base/gap") == pytest.approx(column(alone, "val/base/gap"), rel=1e-4)
    assert column(run, "val/ema/gap")[STEPS] == pytest.approx(0, abs=1e-6)


@slow
def test_a_first_call_on_one_rank_only_is_named(tmp_path):
    with pytest.raises(InputError, match="every worker must make it in the same step"):
        train(
            *(
                tmp_path,
                "method_tasks:TeacherOnOneRank",
                "workers.strategy=zero",
                "workers.timeout_seconds=5",
            ),
            workers=2,
        )


def test_eval_gives_the_loss_the_stored_average(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    run = train(tmp_path / "run", "method_tasks:NormedTeacher", "checkpoint.monitor=null")
    scores = json.loads(cli("eval", run.path, "--json")[1])
    for name in ("val/base/loss", "val/ema/loss"):
        assert scores[name] == pytest.approx(column(run, name)[STEPS], rel=1e-6)
    for name in ("base", "ema"):
        cli("export", run.path, "--weights", name, "-o", tmp_path / name)
    exported = json.loads(cli("eval", tmp_path / "ema", "--json")[1])
    assert exported["val/ema/loss"] == scores["val/ema/loss"]
    assert "does not hold that average" in cli("eval", tmp_path / "base")[2]


def test_a_write_to_the_teacher_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"changed head\.weight in the module from context\.average"):
        train(tmp_path, "method_tasks:WritesToTeacher")


def test_an_average_that_the_run_lacks_is_named(tmp_path):
    with pytest.raises(InputError, match="no average named ema"):
        train(tmp_path, "method_tasks:Distilled", "ema=null")


@slow
@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "zero"), (2, "fsdp")])
def test_on_a_gpu_a_teacher_adds_no_host_sync(tmp_path, shadow, workers, strategy):
    keys = "log.every=6", "eval.every=6", "checkpoint.every=6", "ema.schedule=cosine", "train.precision=bf16"
    keys += f"workers.strategy={strategy}", "task.train=24"
    train(tmp_path, "method_tasks:NormedTeacher", *keys, workers=workers, device=GPU)
    for log in shadow.ranks or [shadow]:
        assert [str(event) for step in (3, 4, 5) for event in log.of("sync", step)] == []
        assert [event.what for event in log.of("launch", 4)].count("update_kernel") == 1
