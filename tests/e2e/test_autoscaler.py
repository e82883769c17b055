"""A job's life on a cluster like those of deploy/: it begins with no worker node, and its head is deleted."""

import time

import pytest
import yaml

from autoscaled import Autoscaled
from harness import REPOSITORY, blocks, column, steps
from raywake_service import Run

pytestmark = pytest.mark.ray
TASK = """
import pathlib, time, raywake, torch

class Waiting(raywake.Task):
    def build_model(self):
        return torch.nn.Linear(3, 1)

    def dataset(self, split):
        return torch.randn(12, 3) if split == "train" else None

    def loss(self, model, batch):
        pathlib.Path({marker!r}).write_text(str(self.context.step + 1))
        time.sleep(0.05)
        return model(batch).square().mean()
"""


def test_a_job_scales_its_group_from_zero_and_saves_when_the_head_is_deleted(tmp_path, monkeypatch):
    from ray.autoscaler._private.kuberay.autoscaling_config import _node_type_from_group_spec

    spec = yaml.safe_load((REPOSITORY / "deploy/raycluster.yaml").read_text())["spec"]
    declared = yaml.safe_load(blocks("docs/deploying.md", "yaml")[0])[0]
    node_type = _node_type_from_group_spec(spec["workerGroupSpecs"][0] | declared, is_head=False)
    node_type["resources"] |= {"CPU": 1, "GPU": 1, "object_store_memory": 2**27}  # a node that fits here
    del node_type["resources"]["memory"]
    (head,) = spec["headGroupSpec"]["template"]["spec"]["containers"]
    variables = {item["name"]: item["value"] for item in head["env"]}

    (project := tmp_path / "project").mkdir()
    (project / "waiting.py").write_text(TASK.format(marker=str(marker := tmp_path / "step")))
    monkeypatch.chdir(project)
    config = {
        "run": {"dir": str(tmp_path / "run")},
        "task": {"name": "waiting:Waiting"},
        "train": {"batch_size": 4, "max_steps": 10**6},
        "workers": {"count": 1, "backend": "gloo", "accelerator_type": "A100", "labels": {"zone": "a"}},
        "checkpoint": {"every": None},
        "log": {"every": 1},
    }
    with Autoscaled(tmp_path, node_type, variables) as cluster:
        client = cluster.client()
        job = client.submit(config)
        while not marker.exists():
            assert client.job(job.id).exit_status is None, client.logs(job.id)
            time.sleep(0.2)
        assert "Waiting for room on the cluster" in client.logs(job.id)
        cluster.terminate_head()
        while (run := Run(tmp_path / "run")).status == "running":
            time.sleep(0.2)
    assert run.to_dict()["error"].startswith("The driver's node is shutting down")
    assert steps(run) == [int(marker.read_text())] == [max(column(run, "train/loss"))]
