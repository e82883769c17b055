"""`raywake rollback`, and the runs that go on after it."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import raywake_service
import reference
import tasks
from harness import assert_same_weights, column, config_for, contents, steps, train
from raywake import InputError
from raywake.checkpoint.manifest import list_checkpoints
from raywake.data import Loader
from raywake.storage import metrics_log
from raywake.storage.path import StoragePath
from raywake_service import Run, rollback
from raywake_service.pages.curves import read_metrics
from raywake_service.runs.lock import RunLock

KEYS = "train.max_steps=12", "checkpoint.keep=null"
EVERYTHING = *KEYS, "ema.posthoc={every: 2}", "task.test=5", "log.profile_step=8"


class Pictured(tasks.Noisy):
    def after_validation(self, model, scores):
        self.context.log_image("sample", [[0.5]])


def plain_torch(monkeypatch, skipped):
    """The reference loop, which throws these batches away."""

    def loader(dataset, size):
        whole = Loader(dataset, size)
        every = (next(iter(whole)) for _ in itertools.count())
        return (batch for number, batch in enumerate(every, 1) if number not in skipped)

    monkeypatch.setattr(reference, "Loader", loader)
    task = tasks.Regression()
    task.config = task.Config()
    return reference.plain_torch(task, steps=12)


def plotted(folder):
    """The steps of the loss in the event files, read without the purging that hides repeated ones."""
    files = sorted(Path(folder, "tensorboard").iterdir())
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [event.step for event in events if any(item.tag == "train/loss" for item in event.summary.value)]


def test_rollbacks_give_the_run_of_a_plain_loop_that_drops_those_batches(tmp_path, monkeypatch, capfd):
    train(tmp_path, "Regression", *KEYS)
    with pytest.raises(InputError, match="give steps as text"):
        rollback(tmp_path, skip=(8, 10))
    assert rollback(tmp_path, skip="8-9").step == 6
    run = train(tmp_path, "Regression", *KEYS)
    assert "these batches are skipped: 8-9" in capfd.readouterr().err
    reference.assert_matches(run, plain_torch(monkeypatch, {8, 9}))

    rollback(tmp_path, 3, ["5", "7-8", "11-11"])  # steps 8 and 11 have taken batches 10 and 13
    run = train(tmp_path, "Regression", *KEYS)
    reference.assert_matches(run, plain_torch(monkeypatch, {5, 7, 8, 9, 10, 13}))
    assert run.to_dict()["skipped_batches"] == [[5, 5], [7, 10], [13, 13]]
    assert [item["path"] for item in run.to_dict()["rollbacks"]] == [
        f"{tmp_path}/abandoned/{n}" for n in "12"
    ]


@pytest.mark.slow
def test_another_worker_count_skips_the_same_batches(tmp_path, monkeypatch):
    train(tmp_path, "Regression", *KEYS)
    rollback(tmp_path, 3, "5-8")
    run = train(tmp_path, "Regression", *KEYS, "workers.strategy=zero", workers=2)
    reference.assert_matches(run, plain_torch(monkeypatch, {5, 6, 7, 8}))


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_rays_store_forgets_the_later_checkpoints_and_its_workers_skip(tmp_path, monkeypatch):
    import ray.train

    def listed():
        return sorted(item.path for item, _ in ray.train.Result.from_path(str(tmp_path)).best_checkpoints)

    config, keys = config_for(tmp_path, "Regression"), ["train.max_steps=12", "checkpoint.keep=4"]
    raywake_service.train(config, [*keys, "workers.count=1"])
    assert listed()[:2] == [item.path for item in rollback(tmp_path, 6, "8-9").checkpoints] == listed()
    run = raywake_service.train(config, [*keys, "workers.count=1"])
    assert listed() == [item.path for item in run.checkpoints]
    reference.assert_matches(run, plain_torch(monkeypatch, {8, 9}))


def test_skips_survive_resumes_and_pass_to_a_run_that_continues_a_checkpoint(tmp_path):
    for name in ("straight", "resumed"):
        train(tmp_path / name, "Noisy", *KEYS, stop_at=8)
        rollback(tmp_path / name, 3, ["5-6", "10"])
    straight = train(tmp_path / "straight", "Noisy", *KEYS)
    for stop in (1, 2, 3):
        assert train(tmp_path / "resumed", "Noisy", *KEYS, stop_at=stop).status == "stopped"
    assert_same_weights(train(tmp_path / "resumed", "Noisy", *KEYS), straight)

    keys = *KEYS, f"init.checkpoint={straight.checkpoint(6).path}"
    assert "order differs" not in train(tmp_path / "new", "Noisy", *keys, stop_at=1).notes
    assert_same_weights(train(tmp_path / "new", "Noisy", *keys), straight)


def test_all_of_the_later_steps_is_set_aside_and_the_run_is_as_if_stopped_there(tmp_path, cli):
    folder, aside = tmp_path / "run", tmp_path / "run/abandoned/1"
    train(folder, "test_rollback:Pictured", *EVERYTHING, "train.max_steps=9")
    old = train(folder, "test_rollback:Pictured", *EVERYTHING)
    assert cli("eval", folder, "--sigma-rel", "0.1", "--checkpoint", "last")[0] == 0
    before, metrics, final = contents(folder), old.metrics, old.final

    status, printed, _ = cli("rollback", folder, "--to", 6)
    assert (status, "Rolled back from step 12 to step 6." in printed) == (0, True)
    run, now = Run(folder), contents(folder)
    assert (run.status, run.step, steps(run), run.final) == ("stopped", 6, [3, 6], None)
    assert run.metrics == metrics[:6]
    assert (
        plotted(folder) == read_metrics(StoragePath.at(folder)).series["train/loss"].steps == [*range(1, 7)]
    )
    assert [item.step for item in list_checkpoints(StoragePath.at(folder), "snapshots")] == [0, 2, 4, 6]
    assert sorted(name[:20] for name in now if name.startswith(("images", "sweeps", "traces", "final"))) == [
        "images/step-00000003",
        "images/step-00000006",
    ]
    for name in before.keys() - {"run.json", ".raywake-claim"}:
        assert before[name] in (now.get(name), now.get(f"abandoned/1/{name}")), name
    abandoned = Run(aside)
    assert (abandoned.metrics, steps(abandoned), abandoned.final.files) == (metrics, [9, 12], final.files)
    assert f"The later steps are in {aside}" in cli("show", folder)[1]
    assert [item["path"] for item in json.loads(cli("runs", tmp_path, "--json")[1])] == [str(folder)]

    again = train(folder, "test_rollback:Pictured", *EVERYTHING)
    assert (again.final.files, again.metrics[-1]) == (final.files, metrics[-1])
    assert plotted(folder) == [*range(1, 13)]
    assert contents(aside) == {name[12:]: item for name, item in now.items() if name.startswith("abandoned/")}

    keys = [*EVERYTHING, "workers.count=0"]
    anew = raywake_service.train(config_for(folder, "test_rollback:Pictured"), keys, overwrite=True)
    assert (anew.to_dict()["rollbacks"], aside.parent.exists()) == ([], False)


def test_steps_that_an_attempt_lost_do_not_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_log, "SEGMENT_ROWS", 2)
    for lost in train(tmp_path, "Regression", *KEYS).checkpoints[1:]:
        shutil.rmtree(lost.path)
    train(tmp_path, "Regression", *KEYS, "log.every=9", "eval.every=9")  # from step 3, with no row until 9
    run = rollback(tmp_path, 6)
    assert (run.step, [*column(run, "train/loss")]) == (6, [1, 2, 3])


class Killed(BaseException):
    pass


def cut_short(monkeypatch, changes, folder):
    """Whether a rollback had to stop, because the storage took only so many changes."""
    left = itertools.count(changes, -1)

    def counted(method):
        def call(self, *arguments):
            if ".raywake-claim" not in arguments and next(left) <= 0:
                raise Killed
            return method(self, *arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("write", "upload", "rename", "delete"):
            patch.setattr(StoragePath, name, counted(getattr(StoragePath, name)))
        try:
            rollback(folder, skip="8-9")
        except Killed:
            return True
    return False


def test_a_rollback_that_is_killed_anywhere_ends_the_same_when_run_again(tmp_path, monkeypatch):
    train(tmp_path / "old", "test_rollback:Pictured", *EVERYTHING)

    def files(folder):
        return {name: item for name, item in contents(folder).items() if name != ".raywake-claim"}

    rollback(shutil.copytree(tmp_path / "old", tmp_path / "whole"), skip="8-9")
    for changes in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(changes))
        was_killed = cut_short(monkeypatch, changes, folder)
        if changes == 6:
            with pytest.raises(InputError, match=f"raywake rollback {folder} --to 6 --skip 8-9"):
                train(folder, "test_rollback:Pictured", *EVERYTHING)
            with pytest.raises(InputError, match="A rollback is unfinished"):
                raywake_service.load(folder)
            with pytest.raises(InputError, match="A rollback is unfinished"):
                train(tmp_path / "fork", "test_rollback:Pictured", f"init.weights={folder}")
        rollback(folder, skip="8-9")
        assert files(folder) == files(tmp_path / "whole")
        if not was_killed:
            break
    assert changes > 15


def test_on_an_object_store_it_copies_before_it_deletes(s3, monkeypatch):
    monkeypatch.setattr("raywake_service.runs.lock.SETTLE_SECONDS", 0)
    old = train(s3.uri, "Regression", *KEYS)
    metrics = old.metrics
    while cut_short(monkeypatch, 14, s3.uri):
        assert sorted({*steps(Run(s3.uri)), *steps(Run(f"{s3.uri}/abandoned/1"))}) == [3, 6, 9, 12]
    aside = Run(f"{s3.uri}/abandoned/1")
    for checkpoint in (*aside.checkpoints, aside.final):
        checkpoint.verify()
    assert (steps(aside), aside.metrics) == ([9, 12], metrics)
    assert {name[:13] for name in StoragePath.at(f"{s3.uri}/checkpoints").entries(recursive=True)} == {
        "step-00000003",
        "step-00000006",
    }
    reference.assert_matches(train(s3.uri, "Regression", *KEYS), plain_torch(monkeypatch, {8, 9}))


def test_before_training_goes_on_another_rollback_replaces_the_last(tmp_path):
    train(tmp_path, "Regression", *KEYS)
    rollback(tmp_path, 9, "10-1100")
    record = rollback(tmp_path, 6, "10-11").to_dict()
    path = f"{tmp_path}/abandoned/1"
    assert record["rollbacks"] == [{"step": 6, "from_step": 12, "skipped_steps": [[10, 11]], "path": path}]
    assert (record["skipped_batches"], steps(Run(path))) == ([[10, 11]], [9, 12])


def test_a_start_that_takes_no_step_leaves_a_rollback_to_be_replaced(tmp_path, monkeypatch):
    train(tmp_path, "Regression", *KEYS)
    rollback(tmp_path, 6, "8-9")
    monkeypatch.setattr(tasks.Regression, "loss", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "Regression", *KEYS)
    assert rollback(tmp_path, 6, "8-9").to_dict()["skipped_batches"] == [[8, 9]]


def test_a_fork_of_a_run_that_was_just_rolled_back_skips_as_that_run_does(tmp_path):
    train(tmp_path / "run", "Regression", *KEYS)
    rollback(tmp_path / "run", skip="8-9")
    fork = train(tmp_path / "fork", "Regression", *KEYS, f"init.checkpoint={tmp_path / 'run'}")
    assert fork.to_dict()["skipped_batches"] == [[8, 9]]
    assert_same_weights(fork, train(tmp_path / "run", "Regression", *KEYS))


def test_a_refused_rollback_says_why_and_changes_nothing(tmp_path, cli):
    folder = tmp_path / "run"
    damaged = Path(train(folder, "Regression", *KEYS).checkpoint(3).path, "model.safetensors")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    before = contents(folder) | {".raywake-claim": None}
    for arguments, problem in [
        ([], "--to, the steps to skip with --skip"),
        (["--to", 5], "no checkpoint 5. Choose best, last or a step: 3, 6, 9, 12."),
        (["--to", "last"], "at step 12 already"),
        (["--to", 3], "damaged. Choose another checkpoint"),
        (["--to", 6, "--skip", "6-8"], "Skip from step 7 on"),
        (["--skip", "2-8"], "no checkpoint before step 2; it keeps 3, 6, 9, 12"),
        *((["--skip", text], f"--skip: {text} is not") for text in ("9-8", "0", "7..9", "7-", "9" * 30)),
    ]:
        status, _, said = cli("rollback", folder, *arguments)
        assert (status, problem in said) == (2, True), said
    with RunLock(StoragePath.at(folder)), pytest.raises(InputError, match="is training"):
        rollback(folder, 6)
    assert contents(folder) | {".raywake-claim": None} == before
    assert "is not a run" in cli("rollback", tmp_path / "none", "--to", 6)[2]
    assert not (tmp_path / "none").exists()
