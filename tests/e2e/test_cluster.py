"""Jobs submitted to a cluster of several nodes, which has token authentication and lacks Raywake."""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.request
import zipfile

import pytest
import torch

from harness import column, contents, weights
from many_nodes import ManyNodes
from raywake import InputError
from raywake.storage.path import StoragePath
from raywake.streaming import ShardWriter
from raywake_service import Client, Run

pytestmark = pytest.mark.ray
SAMPLES, BATCH = 6000, 6
TASK = """
import os, time, pydantic, ray, raywake, torch
from raywake.streaming import StreamingDataset

class Tally(raywake.Task):
    '''Under plain SGD, weight i counts how often sample i has been trained on.'''

    class Config(pydantic.BaseModel):
        shards: str
        pace: raywake.InputPath  # seconds a step, from a file that .gitignore lists
        hurry: str
        api_key: str

    def setup(self):
        import extra_package

        print("The key is", self.config.api_key, "and the secret is", os.environ["AWS_SECRET_ACCESS_KEY"])
        self.pace = float(open(self.config.pace).read()) * extra_package.FACTOR

    def build_model(self):
        return torch.nn.Embedding.from_pretrained(torch.zeros(6000, 1), freeze=False)

    def dataset(self, split):
        return StreamingDataset(self.config.shards) if split == "train" else None

    def loss(self, model, batch):
        time.sleep(0 if os.path.exists(self.config.hurry) else self.pace)
        self.context.log("workers", self.context.world_size)
        return -model(batch["id"]).mean()

class Placed(raywake.Task):
    def setup(self):
        assert os.path.exists("placed.yaml") and os.getcwd() in os.environ["PYTHONPATH"]  # this node's copy
        labels = ray.get_runtime_context().get_node_labels()
        print(f"rank {self.context.rank} in {labels['zone']} sees GPUs {os.environ['CUDA_VISIBLE_DEVICES']}"
              f" with {os.environ['NCCL_DEBUG']}.")

    def build_model(self):
        return torch.nn.Linear(3, 5)

    def dataset(self, split):
        return torch.randn(12, 3)

    def loss(self, model, batch):
        return model(batch).square().mean()

class Piped(Placed):
    def setup(self):
        pass

    def dataset(self, split):
        import ray.data

        return ray.data.range_tensor(12, shape=(3,), override_num_blocks=1) if split == "train" else None

    def loss(self, model, batch):
        return super().loss(model, batch["data"].float())
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ManyNodes(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def project(nodes, tmp_path, monkeypatch):
    """A user's directory and shell."""
    (folder := tmp_path / "project").mkdir()
    (folder / "mine.py").write_text(TASK)
    (folder / "placed.yaml").write_text("task: {name: 'mine:Placed'}\ntrain: {batch_size: 6, max_steps: 4}")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RAY_AUTH_TOKEN", nodes.token)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", nodes.url)
    return folder


@pytest.fixture
def add(nodes):
    """Adds nodes that last for one test."""
    nodes.await_deaths()
    added = []
    yield lambda *arguments, **options: added.append(nodes.add(*arguments, **options)) or added[-1]
    for node in added:
        nodes.kill(node)


def write_wheel(folder):
    with zipfile.ZipFile(folder / "extra_package-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra_package.py", "FACTOR = 1")
        info = {"METADATA": "Metadata-Version: 2.1\nName: extra-package\nVersion: 1", "RECORD": ""}
        for name, text in (info | {"WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true"}).items():
            wheel.writestr(f"extra_package-1.dist-info/{name}", text)


def await_log(client, job, pattern):
    while not re.search(pattern, log := client.logs(job), re.DOTALL):
        assert client.job(job).exit_status is None, f"{log}{client.job(job)}"
        time.sleep(1)


def test_a_job_on_s3_outlasts_a_killed_node_a_new_one_a_notice_and_a_stop(
    nodes, add, project, s3, cli, tmp_path
):
    with ShardWriter(f"{s3.uri}/shards", columns={"id": "int"}, size_limit="4KB") as writer:
        for number in range(SAMPLES):
            writer.write({"id": number})
    write_wheel(tmp_path)
    (project / ".gitignore").write_text("*.txt")
    (project / "pace.txt").write_text("0.15")
    key, hurry = "a-key-of-the-users", tmp_path / "hurry"
    config = {
        "run": {"dir": f"{s3.uri}/run"},
        "task": {
            "name": "mine:Tally",
            "shards": f"{s3.uri}/shards",
            "pace": "pace.txt",
            "hurry": str(hurry),
            "api_key": key,
        },
        "workers": {"count": [1, 2], "strategy": "zero", "max_failures": 1},
        "data": {"cache_dir": str(tmp_path / "cache")},
        "train": {"batch_size": BATCH, "epochs": 1},
        "optim": {"name": "sgd", "lr": BATCH, "max_grad_norm": None},
        "eval": {"every": None},
        "checkpoint": {"every": 25, "keep": 2},
        "log": {"every": 1},
    }
    (project / "job.yaml").write_text(json.dumps(config))
    submit = ["submit", "job.yaml", "--pip", "extra-package", "--env", "PIP_NO_INDEX=1"]
    submit += [
        "--env",
        f"PIP_FIND_LINKS={tmp_path}",
        "--env",
        "AWS_SECRET_ACCESS_KEY",
        "--secret",
        "AWS_ACCESS_KEY_ID",
    ]
    first, second, client = add(), add(), Client()

    status, out, err = cli(*submit, "--detach")
    assert (status, "Sending Raywake, since the cluster has none" in err) == (0, True), err
    job = out.strip()
    await_log(client, job, r"2 CPU workers.*fused C kernel.*step \d+/.*step \d+/")
    nodes.kill(second)
    await_log(client, job, r"A worker was lost.*Starting 1 worker .*Resuming.*step \d+/")
    add()
    await_log(client, job, r"room for 2 workers.*Starting 2 workers.*step \d+/")
    nodes.give_notice(first)
    await_log(client, job, r"Preemption notice.*Starting 1 worker .*step \d+/")
    assert re.search(rf"{job} +running .* {s3.uri}/run", cli("jobs")[1])

    assert cli("stop", job)[:2] == (0, f"{job}: stopped. Its run is {s3.uri}/run\n")
    status, stopped_log, _ = cli("logs", job, "--follow")
    assert (status, stopped_log.count("A worker was lost")) == (143, 1)
    run = Run(f"{s3.uri}/run")
    assert (run.status, run.checkpoint("last").step) == ("stopped", max(column(run, "train/loss")))

    hurry.touch()
    status, out, err = cli(*submit, "checkpoint.every=500", "log.every=100")
    assert (status, f"finished at step {SAMPLES // BATCH}" in err) == (0, True), err
    run = Run(run.path)
    torch.testing.assert_close(weights(run)["weight"], torch.ones(SAMPLES, 1))  # each sample once
    counts = list(column(run, "train/workers").values())
    assert [now for before, now in zip([0, *counts], counts, strict=False) if now != before] == [2, 1, 2, 1]
    assert [item["status"] for item in json.loads(cli("jobs", "--json")[1])[-2:]] == ["stopped", "finished"]

    StoragePath.at(run.path).download_tree(tmp_path / "stored")
    stored = b"".join(contents(tmp_path / "stored").values())
    assert b"The key is <secret> and the secret is <secret:AWS_SECRET_ACCESS_KEY>" in stored
    request = urllib.request.Request(
        f"{nodes.url}/api/jobs/", headers={"authorization": f"Bearer {nodes.token}"}
    )
    rays = [
        text for text in contents(nodes.logs).values() if b"The key is" not in text
    ]  # but what it printed
    seen = b"".join([stored, (stopped_log + err).encode(), urllib.request.urlopen(request).read(), *rays])
    assert [
        text for text in (key, os.environ["AWS_SECRET_ACCESS_KEY"], nodes.token) if text.encode() in seen
    ] == []


def test_gpu_workers_are_placed_by_type_and_strategy_and_shard_across_nodes(add, project, cli, tmp_path):
    for zone, kind in {"a": "T4", "b": "A100", "c": "A100"}.items():
        add(num_cpus=2, num_gpus=2, resources={f"accelerator_type:{kind}": 1}, labels={"zone": zone})
    workers = "{accelerator_type: A100, placement: strict_spread, strategy: fsdp, nccl: {NCCL_DEBUG: WARN}}"
    submit = (
        "submit",
        "placed.yaml",
        f"run.dir={tmp_path}/run",
        f"workers={workers}",
        "--env",
        "RAY_DEDUP_LOGS=0",
    )

    status, _, err = cli(*submit, "workers.count=3", "workers.wait_seconds=0")
    assert (status, "Traceback" in err) == (2, False), err
    assert re.search(
        r"Error: workers.count: .* fit 2 such workers under workers.placement=strict_spread", err
    )

    status, _, err = cli(*submit, "workers.backend=gloo")
    assert status == 0, err
    logs = b"".join(contents(tmp_path / "run/logs").values()).decode()
    assert set(re.findall(r"rank \d in (\w) sees GPUs 0 with WARN\.", logs)) == {"b", "c"}
    assert Run(tmp_path / "run").checkpoint("last").ranks == 2


def test_storage_that_a_node_lacks_is_reported_before_training(nodes, add, project, cli, tmp_path, need):
    can_mount = shutil.which("unshare") and subprocess.run(["unshare", "--mount", "true"]).returncode == 0
    need(can_mount, "needs the right to make a mount namespace")
    (local := tmp_path / "local").mkdir()
    add(labels={"zone": "a"})
    add(local, num_gpus=1, labels={"zone": "b"})
    job = "placed.yaml", f"run.dir={local}/run"

    status, out, _ = cli("doctor", *job, "--address", nodes.url)
    assert status == 1
    assert sorted(re.findall(r"(?m)^FAILED +(\w+)", out)) == ["gpu", "storage"], out
    assert re.search(r"ok +kernel +\d+ nodes: on CPUs, the fused C kernel", out)
    assert not list(local.iterdir())

    status, _, err = cli("submit", *job)
    assert (status, err.count("Error"), "Traceback" in err) == (2, 1, False), err
    assert re.search(
        rf"run.dir: worker \d on \S+ cannot see {local}/run. Use storage that all nodes share", err
    )
    assert Run(local / "run").step == 0


def test_a_wrong_or_missing_token_and_an_unknown_job_are_named(nodes, project, cli, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"has no job \.\./version"):
        Client().logs("../version")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    status, out, err = cli("jobs")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "refuses the token from RAY_AUTH_TOKEN" in err
    assert Client(token=nodes.token).address == nodes.url

    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "needs a token. Set RAY_AUTH_TOKEN" in cli("jobs")[2]
    (tmp_path / "token").write_text(f"{nodes.token}\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    assert cli("jobs")[0] == 0


def test_a_job_shrinks_when_ray_data_loses_its_cpu(nodes, add, project, tmp_path):
    add(num_cpus=2, labels={"zone": "a"})
    spare, client = add(), Client()
    keys = ["task.name=mine:Piped", f"run.dir={tmp_path}/run", "workers={count: [1, 2], labels: {zone: a}}"]
    job = client.submit("placed.yaml", [*keys, "train.max_steps=100000", "eval.every=null", "log.every=1"]).id
    await_log(client, job, r"Starting 2 workers.*step \d+/")
    nodes.kill(spare)
    await_log(client, job, r"Starting 1 worker .*step \d+/")
    assert client.stop(job).status == Run(tmp_path / "run").status == "stopped"
