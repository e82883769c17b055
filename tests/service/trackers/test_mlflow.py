"""A real MLflow server on loopback, behind a gateway that can refuse requests."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress
from importlib.util import find_spec

import pytest
import requests
from PIL import Image

from gateway import Gateway, never
from harness import train
from ports import reserved_port
from raywake_service.launch import tracking
from raywake_service.trackers.mlflow_sink import MlflowSink, accepted_name
from tracked import KEYS, SECRET, TASK, comparable, killed_after, pictures, points, until

pytestmark = pytest.mark.slow
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


class Server:
    """Reads through the REST API, and not through the client that the sink uses."""

    def __init__(self, port):
        self.port = port

    def ask(self, route, method="GET", **fields):
        where = "params" if method == "GET" else "json"
        url = f"http://127.0.0.1:{self.port}/api/2.0/mlflow/{route}"
        return requests.request(method, url, timeout=120, **{where: fields}).json()

    def runs(self):
        found = self.ask("experiments/get-by-name", experiment_name=os.environ["MLFLOW_EXPERIMENT_NAME"])
        ids = [found["experiment"]["experiment_id"]] if "experiment" in found else []
        return self.ask("runs/search", "POST", experiment_ids=ids).get("runs", [])

    def points(self, run):
        history = (
            self.ask(
                "metrics/get-history", run_id=run["info"]["run_id"], metric_key=item["key"], max_results=99
            )
            for item in run["data"].get("metrics", [])
        )
        return comparable(
            (it["key"], it["step"], float(it["value"])) for one in history for it in one["metrics"]
        )

    def pictures(self, run):
        """By their previews. A kill between an image's two uploads leaves a PNG that has none."""
        files = self.ask("artifacts/list", run_id=run["info"]["run_id"], path="images")["files"]
        parts = [file["path"].removeprefix("images/").split("+") for file in files if ".webp" in file["path"]]
        return sorted((name.replace("~", "/"), int(step)) for name, _, step, *_ in parts)

    def has_step(self, step):
        latest = (item for run in self.runs() for item in run["data"].get("metrics", []))
        return any((item["key"], item["step"]) == ("train/loss", step) for item in latest)


@pytest.fixture(scope="module")
def server(need, tmp_path_factory):
    need(find_spec("mlflow"), "needs mlflow-skinny")
    need(
        shutil.which("mlflow-server"),
        "needs `mlflow-server` on the PATH: a link to a full install's `mlflow`",
    )
    folder, port = tmp_path_factory.mktemp("mlflow"), reserved_port()
    command = (
        f"mlflow-server server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///db"
    )
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command.split(),
            cwd=folder,
            env=os.environ | QUIET,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(requests.RequestException):
            return "experiment" in Server(port).ask("experiments/get", experiment_id="0")

    try:
        until(is_ready)
        yield Server(port)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def gateway(server, monkeypatch):
    with Gateway(server.port) as gateway:
        variables = QUIET | {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{gateway.server_address[1]}",
            "MLFLOW_EXPERIMENT_NAME": uuid.uuid4().hex,
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
        monkeypatch.setattr(tracking, "LAST_SECONDS", 240)  # for a busy machine
        yield gateway


def values(run, kind):
    return {item["key"]: item["value"] for item in run["data"][kind]}


def renamed(found):
    return comparable((accepted_name(name), step, value) for name, step, value in found)


def test_one_run_through_kills_and_an_outage(tmp_path, server, gateway):
    folder, keys = tmp_path / "run", ("log.sinks=mlflow", "train.max_steps=12", "checkpoint.every=6")
    with killed_after(4, folder, *keys):  # before any checkpoint
        until(lambda: server.has_step(4))
    gateway.fails = lambda method, path: "log-batch" in path
    with killed_after(10, folder, *keys):  # it has trained through the outage
        until(lambda: any("Cannot send to mlflow" in log.read_text() for log in folder.glob("logs/*")))
        assert server.has_step(4)
        gateway.fails = never
        until(lambda: server.has_step(10))
    # As after kills that came before the record was written: only the server knows what it has.
    record = folder / "trackers/mlflow.sink.json"
    record.write_text(record.read_text().partition('"sent"')[0] + '"sent": {}}')
    run = train(folder, TASK, *KEYS, *keys, "train.max_nonfinite_steps=7")

    (there,) = server.runs()
    assert server.points(there) == renamed(points(run))
    assert server.pictures(there) == pictures(run)
    assert (there["info"]["status"], there["info"]["run_name"]) == ("FINISHED", "run")
    params, tags = values(there, "params"), values(there, "tags")
    assert (params["optim.lr"], params["task.api_key"], SECRET in str(there)) == ("0.01", "<secret>", False)
    assert (tags["raywake.best_step"], tags["raywake.now.train.max_nonfinite_steps"]) == (
        str(run.best_step),
        "7",
    )


def test_the_last_ending_counts_and_a_deleted_run_is_made_again(server, gateway):
    sink = MlflowSink()
    for status, error in (("failed", "an error"), ("stopped", None)):
        sink.open("ended", "run", {})
        sink.log_metrics(1, {"a": 1.0})
        sink.flush()
        sink.finish(status, {"error": error})
        (there,) = server.runs()
        assert values(there, "tags").get("raywake.error") == error
        assert there["info"]["status"] == ("FAILED" if error else "KILLED")
    server.ask("runs/delete", "POST", run_id=there["info"]["run_id"])
    sink.open("ended", "run", {})
    assert (sink.last_step("metric", "a"), len(server.runs())) == (-1, 1)


def test_any_name_is_taken_and_found_again(server, gateway):
    names = ["a@1", "a#1", "a_1", "a//b", "../a", "a/./b", "a/", "/a", "é 損失", "a\n", "x" * 300, "x" * 301]
    first, second = MlflowSink(), MlflowSink()
    first.open("names", "run", {"task": dict.fromkeys(names, "long" * 9000)})
    for step, name in enumerate(names):
        first.log_metrics(step, {name: 1.0})
        first.log_image(step, name, Image.new("RGB", (2, 2)))
    first.flush()
    second.open("names", "run", {})
    for kind in ("metric", "image"):
        assert [second.last_step(kind, name) for name in [*names, "other"]] == [*range(len(names)), -1]
    assert "a_1" in values(server.runs()[0], "metrics")
