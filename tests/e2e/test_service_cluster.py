"""The service in front of a real cluster, which has a token of its own and lacks Raywake."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from harness import assert_same_weights, config_for, train
from many_nodes import ManyNodes
from raywake_service import Run
from serving import TOKEN, serving

pytestmark = pytest.mark.ray
TASK = """
import os, time, pydantic, raywake, torch

class Slow(raywake.Task):
    class Config(pydantic.BaseModel):
        pause: raywake.InputPath  # seconds a step

    def build_model(self):
        return torch.nn.Linear(3, 1)

    def dataset(self, split):
        return torch.randn(40, 3)

    def loss(self, model, batch):
        time.sleep(float(open(self.config.pause).read()))
        return model(batch).square().mean()
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ManyNodes(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add()
        yield cluster


def test_a_run_is_submitted_once_stopped_and_resumed_across_a_restart(nodes, tmp_path, cli, monkeypatch):
    (code := tmp_path / "code").mkdir()
    (code / "teams.py").write_text(TASK)
    (pause := tmp_path / "pause").write_text("0.5")
    options = "--code", code, "--allow-task", "teams:Slow", "--data-root", tmp_path
    start = partial(serving, tmp_path / "store", *options, cluster=nodes)
    changes = [
        f"task.pause={pause}",
        "train.max_steps=300",
        "workers.count=1",
        "eval.every=null",
        "checkpoint.every=null",
    ]
    body, key = (
        {"config": config_for("first", "teams:Slow"), "overrides": changes},
        {"idempotency-key": "one"},
    )
    monkeypatch.setenv("RAYWAKE_TOKEN", TOKEN)

    with start() as service, ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: service.post("runs", json=body, headers=key), range(3)))
        assert sorted(answer.status_code for answer in answers) == [200, 200, 201], answers[0].text
        (job,) = {answer.json()["job"]["id"] for answer in answers}
        assert [run["name"] for run in service.read("runs")["runs"]] == ["first"]
    with start() as service:
        assert service.post("runs", json=body, headers=key).json()["job"]["id"] == job
        assert service.post("runs", json=body | {"name": "other"}, headers=key).status_code == 422
        assert service.post("runs", json=body).status_code == 409
        service.await_run(
            "first",
            lambda run: (
                run["status"] == "running" and "The update runs" in service.read("runs/first/logs")[0]["text"]
            ),
        )
        address = "--address", service.url
        assert [item["id"] for item in json.loads(cli("jobs", "--json", *address)[1])] == [job]
        assert f"{job}: stopped" in cli("stop", job, *address)[1]
        stopped = service.await_run("first", lambda run: run["status"] == "stopped")
        assert 0 < stopped["checkpoints"][-1]["step"] < 300

        pause.write_text("0")
        refused = service.post("runs/first/resume", json={"overrides": ["train.batch_size=4"]})
        assert (refused.status_code, "train.batch_size was 8" in refused.text) == (422, True)
        again = service.post("runs/first/resume").json()["job"]["id"]
        status, log, _ = cli("logs", again, "--follow", *address)
        assert (status, f"Resuming from step {stopped['step']}" in log) == (0, True)
        assert service.read("runs/first/metrics")["restarts"] == [stopped["step"]]
    assert_same_weights(
        Run(tmp_path / "store/first"), train(tmp_path / "plain", "teams:Slow", *changes, directory=code)
    )


def test_submit_follows_a_job_and_schemathesis_finds_no_fault(nodes, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("RAYWAKE_TOKEN", TOKEN)
    train(tmp_path / "store/foreign", "Regression", stop_at=2)
    with serving(tmp_path / "store", "--max-workers", 1, cluster=nodes) as service:
        short = "workers.count=1", "train.max_steps=2", "eval.limit_batches=1"
        status, out, err = cli("submit", "lm-tiny", *short, "--name", "mine", "--address", service.url)
        assert (status, out, "finished at step 2" in err) == (0, "mine\n", True), err
        assert service.post("runs/lm-tiny/stop").json()["status"] == "finished"
        assert service.post("runs/foreign/stop").status_code == 409
        assert service.post("runs/foreign/resume").status_code == 403  # its task is not on the list
        assert [job["id"] for job in service.read("jobs")] == ["mine"]  # and none of another store

        # No job starts, since its example asks for two workers. Most configs that fit the schema are invalid.
        options = "--exclude-checks", "positive_data_acceptance", "--max-examples", "15", "--seed", "0"
        command = Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/v1/openapi.json"
        (tmp_path / "store/lm-tiny").rename(tmp_path / "aside")
        done = subprocess.run(
            [*command, *options, "--header", f"Authorization: Bearer {TOKEN}"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-6000:]
