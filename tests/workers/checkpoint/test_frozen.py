"""`checkpoint.frozen: once`, against the same runs with whole checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

import raywake_service
from harness import SUPPORT, assert_same_weights, contents, steps, train, weights
from raywake import InputError
from raywake.checkpoint.checksum import ROW_WORDS, checksum
from raywake_service.server.downloads import weights_of

TASK, ONCE = "frozen_tasks:Adapted", "checkpoint.frozen=once"
MOVING = {"1.weight", "1.bias", "0.1.running_mean", "0.1.running_var", "0.1.num_batches_tracked"}
FILES = {"base": "model.safetensors", "ema": "model-EMA.safetensors"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole") / "run", TASK)


@pytest.fixture(scope="module")
def _half_done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half") / "run"
    train(folder, TASK, ONCE, "train.max_steps=3")
    return folder


@pytest.fixture
def moved(_half_done, tmp_path):
    """A run of three steps, in another place than it was trained in."""
    return shutil.copytree(_half_done, tmp_path / "moved")


def stored_file(folder):
    (file,) = folder.glob("frozen/*/model.safetensors")
    return file


def own_keys(checkpoint, name="base"):
    return load(checkpoint.folder.read(FILES[name])).keys()


def test_a_moved_run_resumes_exactly_and_holds_only_what_moves(whole, moved):
    before = stored_file(moved).stat()
    run = train(moved, TASK, ONCE, "checkpoint.keep=1", "checkpoint.monitor=null")
    assert_same_weights(run, whole)
    assert (steps(run), stored_file(moved).stat().st_mtime_ns) == ([6], before.st_mtime_ns)
    assert [own_keys(run.checkpoint("last"), name) for name in FILES] == [MOVING, MOVING]
    assert load_file(stored_file(moved)).keys() == weights(whole).keys() - MOVING - {"0.4.weight"}
    assert json.loads(run.checkpoint("last").folder.read("manifest.json"))["version"] == 4
    assert ("checkpoint.frozen=once" in whole.notes, "Most of the" in run.notes) == (True, False)


def test_the_final_model_downloads_and_exports_are_whole(cli, whole, moved, tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    run = train(moved, TASK, ONCE)
    assert run.final.files == whole.final.files
    tests = [json.loads(Path(one.path, "run.json").read_text())["test"] for one in (run, whole)]
    assert tests[0] == tests[1] != {}
    for name, file in FILES.items():
        wanted = whole.checkpoint("last").folder.read(file)
        size, chunks = weights_of(run.checkpoint("last"), name)
        assert (size, b"".join(chunks)) == (len(wanted), wanted)
    assert cli("export", moved, "-o", tmp_path / "out", "--checkpoint", "last")[0] == 0
    shutil.rmtree(moved)
    torch.testing.assert_close(raywake_service.load(tmp_path / "out").state_dict(), weights(whole, "ema"))


@pytest.mark.parametrize("key", ["init.checkpoint", "init.weights"])
def test_another_run_starts_from_it(whole, moved, tmp_path, key):
    file = "checkpoints/step-00000003/model.safetensors"
    ours = train(tmp_path / "ours", TASK, ONCE, f"{key}={moved}/{file}")
    shutil.rmtree(moved)
    assert_same_weights(ours, train(tmp_path / "wanted", TASK, f"{key}={whole.path}/{file}"))


def test_a_copied_checkpoint_says_what_it_lacks(whole, moved, tmp_path):
    copy = shutil.copytree(moved / "checkpoints/step-00000003", tmp_path / "a/copy")
    with pytest.raises(InputError, match="also copy the run's frozen/ into it"):
        train(tmp_path / "run", TASK, f"init.checkpoint={copy}")
    shutil.copytree(moved / "frozen", copy / "frozen")
    assert_same_weights(train(tmp_path / "run", TASK, f"init.checkpoint={copy}"), whole)


@pytest.mark.parametrize("damage", ["altered", "cut", "gone"])
def test_damaged_frozen_weights_stop_a_resume_and_no_checkpoint_is_moved(moved, damage):
    file, before = stored_file(moved), contents(moved / "checkpoints")
    data = file.read_bytes()
    file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "altered" else b""))
    if damage == "gone":
        shutil.rmtree(file.parent)
    with pytest.raises(InputError, match=f"frozen/{file.parent.name}/"):
        train(moved, TASK, ONCE)
    assert contents(moved / "checkpoints") == before


@pytest.mark.parametrize("writes", ["one", "roll"])
def test_a_frozen_weight_that_the_task_writes_to_is_saved(tmp_path, writes):
    keys = "frozen_tasks:Writing", f"task.writes={writes}", "task.at=4", "checkpoint.keep=null"
    train(tmp_path / "once", *keys, ONCE)
    once = train(tmp_path / "once", *keys, ONCE, "train.max_steps=9")
    assert_same_weights(once, train(tmp_path / "whole", *keys, "train.max_steps=9"))
    written = MOVING | {"0.2.weight", "0.4.weight"}
    assert [own_keys(item) for item in once.checkpoints] == [MOVING, written, written]


@pytest.mark.parametrize("task", [TASK, "frozen_tasks:Writing"])
def test_the_save_after_an_error_leaves_them_out_too(whole, tmp_path, task):
    (tmp_path / "fail").touch()
    keys = task, ONCE, f"task.fails={tmp_path}/fail"
    with pytest.raises(ArithmeticError):
        train(tmp_path / "run", *keys)
    saved = raywake_service.Run(tmp_path / "run").checkpoint("last")
    assert (saved.step, own_keys(saved)) == (4, MOVING)
    assert_same_weights(train(tmp_path / "run", *keys), whole)


def test_the_key_can_change_and_a_rollback_keeps_its_checkpoints_readable(whole, moved, tmp_path):
    for last, mode in [(4, "always"), (6, "once")]:
        keys = f"checkpoint.frozen={mode}", f"train.max_steps={last}", "checkpoint.keep=null"
        run = train(moved, TASK, *keys)
    assert [item.is_plain for item in run.checkpoints] == [False, True, False]
    assert stored_file(moved).exists()  # and there is only one
    raywake_service.rollback(moved, to=3)
    later = f"init.checkpoint={moved}/abandoned/1/checkpoints/step-00000006"
    assert_same_weights(train(tmp_path / "run", TASK, later, "train.max_steps=0"), whole)


def test_overwrite_deletes_them_unless_a_renamed_checkpoint_needs_them(moved):
    kept = shutil.copytree(moved / "checkpoints/step-00000003", moved / "checkpoints/mine")
    train(moved, "Regression", overwrite=True)
    assert stored_file(moved).exists()
    shutil.rmtree(kept)
    train(moved, "Regression", ONCE, overwrite=True)
    assert not (moved / "frozen").exists()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_they_are_stored_by_several_workers_and_read_by_another_number(tmp_path, strategy):
    task = ("frozen_tasks:Writing", "task.writes=one", "task.at=2") if strategy != "fsdp" else (TASK,)
    runs = []
    for mode in ("once", "always"):
        keys = *task, f"checkpoint.frozen={mode}", f"workers.strategy={strategy}"
        train(tmp_path / mode, *keys, "train.max_steps=3", workers=2)
        runs.append(train(tmp_path / mode, *keys))
    assert_same_weights(*runs)
    assert runs[0].final.files == runs[1].final.files
    assert "0.0.weight" not in own_keys(runs[0].checkpoint("last"))
    assert len(list((tmp_path / "once/frozen").iterdir())) == 1


@pytest.mark.slow
def test_weights_that_hooks_assign_to_are_saved_under_zero(tmp_path):
    keys = "frozen_tasks:Assigning", ONCE, "optim.name=sgd"
    ddp, zero = (train(tmp_path / it, *keys, f"workers.strategy={it}", workers=2) for it in ("ddp", "zero"))
    assert_same_weights(zero, ddp, rtol=1e-4, atol=1e-6)


def test_they_are_stored_on_s3(whole, s3):
    train(s3.uri, TASK, ONCE, "train.max_steps=3")
    run = train(s3.uri, TASK, ONCE)
    assert_same_weights(run, whole)
    assert own_keys(run.checkpoint("last")) == MOVING


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.int8]), st.integers(0, 3), st.data())
def test_a_checksum_follows_the_values_and_not_their_place_in_memory(dtype, offset, data):
    size = data.draw(st.sampled_from([2, 8 * ROW_WORDS, 24 * ROW_WORDS + 5]))
    tensor = (torch.arange(offset + size) % 101).to(dtype)[offset:]
    before = checksum(tensor)
    assert checksum(tensor.clone()) == before != checksum(tensor.view(1, -1))
    places = data.draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True))
    is_same = tensor[places[0]] == tensor[places[1]]
    tensor[places] = tensor[places[::-1]]
    assert (checksum(tensor) == before) == is_same
