"""Saves in the background, and what kills and failing disks leave of them."""

import errno
import itertools
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import raywake_service
from harness import PROCESSES, assert_same_weights, config_for, contents, steps, train
from raywake import RaywakeError
from raywake.checkpoint.staging import Staging
from raywake.storage import path as storage
from raywake.storage.retry import RetryPolicy
from raywake.training.train_state import TrainState
from raywake_service import Run


@pytest.fixture
def before_writing(monkeypatch):
    """Sets a function that gets the path of each file that is about to be written."""

    def hook(function):
        replace = storage.replace_file
        monkeypatch.setattr(
            storage, "replace_file", lambda path, chunks: (function(path), replace(path, chunks))
        )

    return hook


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(
    tmp_path, monkeypatch, before_writing
):
    straight = train(tmp_path / "straight", "Noisy", "train.max_steps=9")
    events, at_step_6, train_step = [], threading.Event(), TrainState.train_step

    def step(train_state, *arguments):
        flags = train_step(train_state, *arguments)
        events.append(train_state.step)
        if train_state.step == 6:
            at_step_6.set()
        return flags

    def write(path):
        if path.parent.name == "step-00000003":
            assert at_step_6.wait(60), "training waits for the save"
            threading.Event().wait(0.05)  # time enough for more steps, if nothing held them
        if path.name == "manifest.json":
            events.append(path.parent.name)

    monkeypatch.setattr(TrainState, "train_step", step)
    before_writing(write)
    run = train(tmp_path / "run", "Noisy", "train.max_steps=9")
    assert events[:7] == [1, 2, 3, 4, 5, 6, "step-00000003"]  # and step 7 had to wait: one save at a time
    assert [item.files for item in run.checkpoints] == [item.files for item in straight.checkpoints]


def test_staging_reuses_its_memory_and_holds_a_shared_tensor_once():
    staging, tied, turned = Staging(), torch.ones(3), torch.arange(6).view(2, 3).T
    live = {"a": {"x": tied, "y": tied, "empty": torch.ones(0, 2)}, "b": {"x": tied.detach(), "z": turned}}
    first = staging.copy(live)
    torch.testing.assert_close(first, live)
    assert first["a"]["x"] is first["a"]["y"] is first["b"]["x"]
    tied += 1
    assert first["a"]["x"].tolist() == [1, 1, 1]
    assert staging.copy(live)["a"]["x"].data_ptr() == first["a"]["x"].data_ptr()
    live["b"]["x"] = torch.zeros(3)
    torch.testing.assert_close(staging.copy(live), live)


KILL_SETTINGS = "train.max_steps=2", "checkpoint={every: 1, keep: 1, monitor: null}", "eval.every=null"


def die_at(run_dir, count):
    """At the `count`-th change to a checkpoint's directory, or in the middle of that write."""
    seen, attempt, fsync = itertools.count(1), RetryPolicy.attempt, os.fsync

    def tick(what):
        changes = not what.startswith(("read", "list")) and ("/checkpoints/" in what or "/final/" in what)
        if changes and next(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    def synced(descriptor):
        if os.path.isfile(path := os.path.realpath(f"/dev/fd/{descriptor}")):
            tick(path)
        fsync(descriptor)

    RetryPolicy.attempt, os.fsync = (
        lambda self, run, what: attempt(self, lambda: (tick(what), run())[1], what),
        synced,
    )
    torch.set_num_threads(1)
    train(run_dir, "Noisy", *KILL_SETTINGS)


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_save_or_a_prune_loses_nothing_and_leaves_nothing(tmp_path):
    straight = train(tmp_path / "straight", "Noisy", *KILL_SETTINGS)
    expected = {folder: contents(tmp_path / "straight" / folder) for folder in ("checkpoints", "final")}
    newest, marks = 0, set()
    for count in itertools.count(1):
        (process := PROCESSES.Process(target=die_at, args=(folder := tmp_path / str(count), count))).start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        marks |= {path.name.split(".")[-1] for path in folder.glob("*/*/.*")}
        for checkpoint in (left := Run(folder).checkpoints):
            checkpoint.verify()
        step = left[-1].step if left else 0
        assert step >= newest, "a later kill has lost a checkpoint"
        newest = step
        run = train(folder, "Noisy", *KILL_SETTINGS)
        assert (f"Resuming from step {step}" in run.notes) == bool(step)
        assert {name: contents(folder / name) for name in expected} == expected
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000002"]
        assert [row["step"] for row in run.metrics] == [row["step"] for row in straight.metrics]
        assert not (folder / "damaged").exists()
    assert marks == {"saving", "removing", "partial"}


def test_an_error_that_passes_is_retried(tmp_path, before_writing):
    errors = [OSError(errno.EIO, "Input/output error"), OSError(errno.ESTALE, "Stale file handle")]

    def fail_twice(path):
        if path.name == "model-EMA.safetensors" and errors:
            raise errors.pop()

    before_writing(fail_twice)
    run = train(tmp_path, "Regression")
    assert (errors, steps(run)) == ([], [3, 6])
    assert run.notes.count("Trying again") == 1
    run.checkpoint(3).verify()


@pytest.mark.parametrize("end", [9, 12, 10**6])
def test_a_failed_save_surfaces_and_harms_no_earlier_checkpoint(tmp_path, before_writing, end):
    def fail(path):
        if path.match("step-00000009/state.safetensors"):
            raise OSError(errno.EROFS, "Read-only file system")

    train(tmp_path, "Regression", "checkpoint.keep=1")
    before = contents(tmp_path / "checkpoints")
    before_writing(fail)
    every = f"checkpoint.every={3 if end == 12 else 9}"
    with pytest.raises(RaywakeError, match=r"^Step 9 could not be saved.*Read-only.*of step 6, is kept"):
        train(tmp_path, "Regression", "checkpoint.keep=1", every, f"train.max_steps={end}")
    assert contents(tmp_path / "checkpoints") == before


def test_weights_that_turn_nan_are_not_saved_over_the_checkpoint_resumed_from(tmp_path):
    settings = "task.at=4", "checkpoint={keep: 1, monitor: null}"
    train(tmp_path, "Spoiled", *settings, stop_at=2)
    with pytest.raises(RaywakeError, match=r"non-finite \(NaN or inf\) at step 6.*of step 2, is kept"):
        train(tmp_path, "Spoiled", *settings, "checkpoint.every=6", workers=2)
    assert steps(Run(tmp_path)) == [2]


def on_a_small_disk(folder):
    """In a mount namespace of its own."""
    import ctypes

    torch.set_num_threads(1)
    if ctypes.CDLL(None).unshare(0x20000) or subprocess.call(["mount", "--make-rprivate", "/"]):
        os._exit(77)
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=7m", "tmpfs", folder / "disk"]):
        os._exit(77)
    run, settings = folder / "disk/run", ["checkpoint={every: 1, keep: 5, monitor: null, final: null}"]
    with pytest.raises(RaywakeError, match=r"^Step 4 could not be saved.*disk is full.*of step 3, is kept"):
        train(run, "Heavy", *settings)
    assert len(list(run.glob("checkpoints/*"))) == 3
    for checkpoint in Run(run).checkpoints:
        checkpoint.verify()

    train(run, "Heavy", *settings, "train.max_steps=3")
    with pytest.raises(OSError, match="No space"):
        Path(folder, "disk/filler").write_bytes(bytes(2**23))
    assert steps(
        raywake_service.train(config_for(run, "Heavy"), [*settings, "train.max_steps=3", "checkpoint.keep=1"])
    ) == [3]
    resumed = train(run, "Heavy", *settings, "checkpoint.keep=1")
    assert_same_weights(resumed, train(folder / "straight", "Heavy"))


def test_a_full_disk_harms_nothing_and_a_lower_k_makes_room(tmp_path, need):
    need(os.uname().sysname == "Linux", "needs Linux, to mount a small disk")
    (tmp_path / "disk").mkdir()
    (process := PROCESSES.Process(target=on_a_small_disk, args=(tmp_path,))).start()
    process.join()
    need(process.exitcode != 77, "needs the right to mount a small disk")
    assert process.exitcode == 0


def test_a_store_that_stays_down_is_waited_for_only_once():
    retry, tries = RetryPolicy(0.3), []

    def fail():
        tries.append(1)
        raise OSError("curlCode: 28, Timeout was reached")

    with pytest.raises(RaywakeError, match=r"^Cannot write a: the storage has been failing.*Timeout"):
        retry.attempt(fail, "write a")
    assert len(tries) > 1
    tries.clear()
    with pytest.raises(RaywakeError, match=r"^Cannot delete b: the storage has been failing"):
        retry.attempt(fail, "delete b")
    assert not tries
