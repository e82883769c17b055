"""A run's whole life on a disk, on S3, on Google Cloud Storage and on Azure."""

import itertools
import json
import pickle
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import raywake_service
from harness import PROCESSES, assert_same_weights, column, config_for, steps, train, weights
from raywake import InputError, RaywakeError
from raywake.checkpoint import manifest
from raywake.checkpoint.manifest import list_checkpoints
from raywake.storage.path import StoragePath
from raywake_service import Run
from raywake_service.pages.views import stored_logs
from raywake_service.runs import lock
from serving import serving
from stores import NOWHERE, SERVERS

LATEST_TWO = "checkpoint={keep: 2, monitor: null}"
HALTS = "storage_tasks:Halts"
pytestmark = pytest.mark.slow


@pytest.fixture(params=["disk", *SERVERS])
def place(request, tmp_path, bucket_on):
    """Gives the location of a name on this storage."""
    if request.param == "disk":
        return lambda name: str(tmp_path / "disk" / name)
    return bucket_on(request.param).at


@pytest.fixture(autouse=True)
def _no_rival(monkeypatch):
    monkeypatch.setattr(lock, "SETTLE_SECONDS", 0.05)


def names(location, folder):
    """Of the files in one of a run's folders."""
    entries = (StoragePath.at(location) / folder).entries(recursive=True)
    return {name for name, info in entries.items() if info.is_file}


def drive(*arguments):
    torch.set_num_threads(1)
    lock.SETTLE_SECONDS = 0.05
    train(*arguments)


@contextmanager
def killed_after_the_block(*arguments):
    """Yields a function that waits for a condition, while a driver trains in a process of its own."""
    (driver := PROCESSES.Process(target=drive, args=arguments)).start()

    def wait_for(condition):
        give_up = time.monotonic() + 120
        while not condition():
            assert driver.is_alive()
            assert time.monotonic() < give_up
            time.sleep(0.1)

    try:
        yield wait_for
    finally:
        driver.kill()
        driver.join()


def test_train_kill_resume_prune_show_serve_and_export(place, cli, tmp_path):
    (halt := tmp_path / "halt").touch()
    settings = LATEST_TWO, "train.max_steps=12", "task.at=7", f"task.file={halt}"
    run = StoragePath.at(uri := place("runs/a run"))

    def has_log():
        return any(f"Run: {run}" in log.text for log in stored_logs(run))

    with killed_after_the_block(uri, HALTS, *settings) as wait_for:
        wait_for(lambda: len(list_checkpoints(run)) == 2 and has_log())
        assert Run(uri).status == "running"
    halt.unlink()
    shown = json.loads(cli("show", uri, "--json")[1])
    assert (shown["status"], [item["step"] for item in shown["checkpoints"]]) == ("failed", [3, 6])

    run.write("checkpoints/step-00000006/model.safetensors", cut := b"cut off")
    for name in ("step-00000003/mine.txt", "step-00000006/my notes/a.txt"):
        run.write(f"checkpoints/{name}", b"mine")
    straight, resumed = train(tmp_path / "straight", HALTS, *settings), train(uri, HALTS, *settings)
    assert "Resuming from step 3" in resumed.notes
    assert_same_weights(straight, resumed)
    assert column(resumed, "train/loss") == column(straight, "train/loss")
    assert names(uri, "checkpoints") == names(straight.path, "checkpoints") | {"step-00000003/mine.txt"}
    assert [folder.name[-2:] for folder in (run / "checkpoints").folders()] == ["03", "09", "12"]
    assert run.read("damaged/step-00000006/model.safetensors") == cut
    assert run.read("damaged/step-00000006/my notes/a.txt") == b"mine"
    assert resumed.final.files == straight.final.files
    resumed.final.verify()
    assert any(name.startswith("events.") for name in names(uri, "tensorboard"))

    listed = json.loads(cli("runs", place("runs"), "--json")[1])
    assert [item["status"] for item in listed] == ["finished"]
    with serving(place("runs")) as service:
        assert [(item["name"], item["step"]) for item in service.read("runs")["runs"]] == [("a run", 12)]
        sent = service.get("runs/a run/checkpoints/last/weights/ema").content
        torch.testing.assert_close(load(sent), weights(straight, "ema"), rtol=0, atol=0)
        assert f"Run: {run}" in service.read("runs/a run/logs")[-1]["text"]
        checked = service.post("validate", json={"config": "lm-tiny", "name": "new"}).json()["config"]
        assert checked["run"]["dir"].partition("sig=")[0] in f"{place('runs/new')}#"

    exported = place("m.safetensors")
    assert cli("export", uri, "-o", exported)[0] == 0
    scored = train(tmp_path / "scored", "Noisy", f"init.weights='{exported}'", "train.max_steps=0")
    assert column(scored, "val/base/loss")[0] == pytest.approx(column(resumed, "val/ema/loss")[12])
    assert steps(train(uri, HALTS, *settings, "checkpoint.keep=1")) == [12]


def test_a_kill_in_the_middle_of_a_save_loses_nothing_and_leaves_nothing(bucket, tmp_path):
    settings, reached, killed = [LATEST_TWO, "train.max_steps=9"], threading.Event(), threading.Event()

    def holds_the_manifest(method, path):
        # On Azure, the request that would fill the file comes after the one that makes it empty.
        is_first_of_azure = "sig=" in path and "comp=" not in path
        if method != "GET" and re.search(r"step-00000006/\.?manifest", path) and not is_first_of_azure:
            reached.set()
            return killed.wait(120)
        return False

    bucket.fails = holds_the_manifest
    with killed_after_the_block(uri := bucket.at("run"), "Noisy", *settings) as wait_for:
        wait_for(reached.is_set)
    bucket.fails = lambda method, path: False
    killed.set()
    assert "step-00000006/model.safetensors" in names(uri, "checkpoints")
    assert steps(Run(uri)) == [3]
    straight, resumed = train(tmp_path, "Noisy", *settings), train(uri, "Noisy", *settings)
    assert_same_weights(straight, resumed)
    assert names(uri, "checkpoints") == names(tmp_path, "checkpoints")
    assert names(uri, "damaged") == set()


def test_a_uris_options_reach_the_work_dir_the_workers_and_an_export(bucket, cli, tmp_path, monkeypatch):
    uri = bucket.at("100%25 run")
    if not bucket.options:  # S3's server is now named by the URI alone
        uri += f"?endpoint_override=127.0.0.1:{bucket.port}&scheme=http&region=eu-west-1"
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://{NOWHERE}")
    run = train(uri, "storage_tasks:Prepared", workers=2)
    assert "shards/index.json" in names(uri, "prepared")
    folder = StoragePath.at(uri)
    for again in (pickle.loads(pickle.dumps(folder)), StoragePath.at(folder.uri)):
        assert again.read("run.json") == folder.read("run.json")
    assert cli("export", uri, "-o", tmp_path / "export")[0] == 0
    kept = json.loads((tmp_path / "export/export.json").read_text())["run"]
    assert kept == folder.address == re.sub(r"&sig=[^&]+", "", uri) + "#"
    assert run.checkpoint("last").path == kept.replace("?", "/checkpoints/step-00000006?")
    assert not re.search(
        rb"sig=[^<]", folder.read("run.json") + folder.read(f"logs/{min(names(uri, 'logs'))}")
    )


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_restart_reads_each_kept_checkpoints_manifest_once_and_nothing_else(bucket_on, kind, monkeypatch):
    monkeypatch.setattr(manifest, "SETTLED_SECONDS", -60)
    bucket, settings = bucket_on(kind), ["checkpoint={every: 1, keep: 20, monitor: null}", "eval.every=null"]
    train(bucket.at("run"), "Regression", *settings, "train.max_steps=20")
    manifest._manifests_read.cache_clear()
    bucket.requests.clear()
    assert steps(train(bucket.at("run"), "Regression", *settings, "train.max_steps=21")) == list(range(2, 22))
    for step in range(2, 20):
        asked = [path for method, path in bucket.requests if method == "GET" and f"step-{step:08d}" in path]
        assert len(asked) == 1, asked


@pytest.mark.parametrize("place", ["disk", "s3"], indirect=True)
def test_a_failed_runs_log_has_the_error(place):
    with pytest.raises(KeyError):
        train(uri := place("run"), "storage_tasks:Raises")
    assert "a bug of the task's" in stored_logs(StoragePath.at(uri))[0].text


def test_a_log_that_cannot_be_stored_stays_on_the_disk(s3, capfd, monkeypatch):
    opened = StoragePath.for_runs

    def impatient(location):
        run = opened(location)
        return replace(run, retry=type(run.retry)(0))

    monkeypatch.setattr(StoragePath, "for_runs", impatient)
    s3.fails = lambda method, path: method == "PUT" and "/logs/" in path and (403, "AccessDenied")
    train(s3.uri, "Regression")
    kept = Path(re.search(r"The whole log is (\S+)\.", capfd.readouterr().err)[1])
    assert f"Run: {s3.uri}" in kept.read_text()
    kept.unlink()
    kept.parent.rmdir()


@pytest.mark.quick
@pytest.mark.parametrize(
    "location",
    ["fsspec+memory://runs/a", f"hdfs://{NOWHERE}/a", f"http://{NOWHERE}/a"],
    ids=["fsspec", "hdfs", "http"],
)
def test_other_storage_is_refused_before_training(location, cli):
    for command in ["train", "lm-tiny", f"run.dir={location}"], ["serve", "--store", location]:
        status, _, said = cli(*command)
        assert (status, "a run cannot be kept on" in said, "Traceback" in said) == (2, True, False)


def test_wrong_credentials_are_refused_at_once(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="your credentials"):
        raywake_service.train(config_for(s3.uri, "Regression"))
    assert len(s3.requests) == 1


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_ray_resumes_and_prunes(bucket_on, kind, tmp_path):
    uri, settings = bucket_on(kind).at("run"), [LATEST_TWO, "train.max_steps=12", "workers.threads=1"]
    train(uri, "Noisy", *settings, stop_at=7)
    run = raywake_service.train(config_for(uri, "Noisy"), [*settings, "workers.count=1"])
    assert_same_weights(run, train(tmp_path, "Noisy", *settings))
    assert names(uri, "checkpoints") == names(tmp_path, "checkpoints")
    listed = StoragePath.at(uri).read_json("checkpoint_manager_snapshot.json")["checkpoint_results"]
    assert [item["checkpoint_dir_name"][-2:] for item in listed] == ["09", "12"]


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_through_ray_a_store_that_stays_down_fails_the_run_and_the_same_command_resumes(s3, tmp_path):
    down = []

    def goes_down(method, path):
        if "step-00000009/state.safetensors" in path:
            down.append(path)
        return bool(down)

    s3.fails = goes_down
    settings = [LATEST_TWO, "train.max_steps=15", "run.retry_seconds=2"]
    with pytest.raises(
        RaywakeError, match=r"^Step 9 could not be saved.*has been failing.*of step 6, is kept"
    ):
        raywake_service.train(config_for(s3.uri, "Noisy"), settings)

    tries = itertools.count()  # now only Ray's own first writes fail
    s3.fails = lambda method, path: method in ("PUT", "POST") and "snapshot.json" in path and next(tries) < 7
    earlier = Run(s3.uri)
    assert steps(earlier) == [3, 6]
    for checkpoint in earlier.checkpoints:
        checkpoint.verify()
    run = raywake_service.train(config_for(s3.uri, "Noisy"), settings)
    straight = train(tmp_path, "Noisy", *settings, workers=2)
    assert_same_weights(run, straight)
    assert names(s3.uri, "checkpoints") == names(tmp_path, "checkpoints")
