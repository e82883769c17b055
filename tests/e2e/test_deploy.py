"""What can be checked of docker/ and deploy/ without a Docker engine or a Kubernetes cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib

import jsonschema
import pytest
import typer
import yaml

from harness import REPOSITORY
from raywake.sizes import parse_size
from raywake_service.cli.app import app
from raywake_service.config.compose import load_config
from raywake_service.jobs.submission import INSTALL_SECONDS

VERSION = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
RAY = re.search(r"(?m)^ray==(.+)$", (REPOSITORY / "constraints.txt").read_text())[1]
KEYS = {"RAY_AUTH_TOKEN": "a-token", "AWS_ACCESS_KEY_ID": "a-name", "AWS_SECRET_ACCESS_KEY": "a-password"}
KEYS["RAYWAKE_TOKEN"] = "another-token"


def read(name):
    return yaml.safe_load((REPOSITORY / "deploy" / name).read_text())


def closed(schema):
    """Kubernetes drops a misspelt field in silence, and the schemas allow one."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return (
        inner | {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else inner
    )


@pytest.mark.parametrize("kind", ["raycluster", "rayjob"])
def test_manifests_fit_kuberays_schemas(kind, need):
    path = REPOSITORY.parent / f"shared/schemas/{kind}-v1.json"
    need(path.exists(), f"needs KubeRay's schema in {path}")
    validator, manifest = (
        jsonschema.Draft4Validator(closed(json.loads(path.read_text()))),
        read(f"{kind}.yaml"),
    )
    validator.validate(manifest)
    manifest["spec"].get("rayClusterSpec", manifest["spec"])["workerGroupSpecs"][0]["maxReplica"] = 1
    assert not validator.is_valid(manifest)


@pytest.mark.parametrize(
    "spec",
    [read("raycluster.yaml")["spec"], read("rayjob.yaml")["spec"]["rayClusterSpec"]],
    ids=["cluster", "job"],
)
def test_pods_have_room_in_shared_memory_and_no_secret_or_open_door(spec):
    head, (gpus,) = spec["headGroupSpec"], spec["workerGroupSpecs"]
    assert (spec["rayVersion"], spec["authOptions"]["mode"]) == (RAY, "token")
    assert (head["serviceType"], head["enableIngress"]) == ("ClusterIP", False)
    assert spec["enableInTreeAutoscaling"]
    assert gpus["minReplicas"] < gpus["maxReplicas"]
    for group in (head, gpus):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert (container["image"], pod["securityContext"]["runAsNonRoot"]) == (
            f"raywake:{VERSION}-cuda",
            True,
        )
        assert "secretRef" in container["envFrom"][0]
        shm = next(item["name"] for item in container["volumeMounts"] if item["mountPath"] == "/dev/shm")
        size = next(item["emptyDir"]["sizeLimit"] for item in pod["volumes"] if item["name"] == shm)
        for_gpus = int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) * 4 * 2**30
        assert parse_size(f"{size}B", "it") >= int(group["rayStartParams"]["object-store-memory"]) + for_gpus


@pytest.mark.parametrize(
    "spec",
    [read("raycluster.yaml")["spec"], read("rayjob.yaml")["spec"]["rayClusterSpec"]],
    ids=["cluster", "job"],
)
def test_the_head_stays_while_workers_save_and_their_cache_fits_their_disk(spec):
    head, workers = (
        group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    )

    def variable(pod, name):
        return next(item["value"] for item in pod["containers"][0]["env"] if item["name"] == name)

    drain = [int(variable(pod, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S")) for pod in (workers, head)]
    assert 100 < drain[0] <= drain[1] < min(pod["terminationGracePeriodSeconds"] for pod in (workers, head))
    volume = next(item["emptyDir"]["sizeLimit"] for item in workers["volumes"] if item["name"] == "cache")
    disk = workers["containers"][0]["resources"]["requests"]["ephemeral-storage"]
    sizes = [parse_size(size, "it") for size in (variable(workers, "RAYWAKE_CACHE_LIMIT"), volume, disk)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_the_images_wait_for_as_long_as_a_job_may_install():
    from ray.dashboard.consts import RAY_JOB_START_TIMEOUT_SECONDS_ENV_VAR as name

    base = (REPOSITORY / "docker/Dockerfile").read_text().split("\nFROM ")[1]
    assert int(re.search(rf"(?m)^ENV {name}=(\d+)", base)[1]) > INSTALL_SECONDS


def test_the_rayjobs_command_is_a_config_that_its_cluster_can_hold():
    spec = read("rayjob.yaml")["spec"]
    _, _, name, *overrides, _, _ = shlex.split(spec["entrypoint"])
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    each = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert load_config(name, overrides).workers.count == [
        each * group["minReplicas"],
        each * group["maxReplicas"],
    ]


def serve_options(command):
    assert command[:2] == ["raywake", "serve"]
    return typer.main.get_command(app).commands["serve"].make_context("serve", command[2:]).params


def test_the_services_pod_has_both_tokens_from_secrets_and_finds_the_cluster():
    deployment, service = yaml.safe_load_all((REPOSITORY / "deploy/service.yaml").read_text())
    pod, cluster = deployment["spec"]["template"], read("raycluster.yaml")
    (container,) = pod["spec"]["containers"]
    options = serve_options(container["command"])
    secrets = {item["name"]: item["valueFrom"]["secretKeyRef"]["name"] for item in container["env"]}
    assert (
        secrets["RAY_AUTH_TOKEN"] == cluster["spec"]["authOptions"]["secretName"] != secrets["RAYWAKE_TOKEN"]
    )
    assert options["address"] == f"http://{cluster['metadata']['name']}-head-svc:8265"
    assert container["image"] == f"raywake:{VERSION}-cpu"
    assert service["spec"] == {
        "type": "ClusterIP",
        "selector": pod["metadata"]["labels"],
        "ports": [{"port": options["port"]}],
    }


def test_the_cuda_image_finds_gkes_driver_and_infiniband_and_does_not_run_as_root():
    stages = (REPOSITORY / "docker/Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")
    cuda = next(stage for stage in stages if stage.startswith("base AS cuda"))
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", cuda)[1].split(":")
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.search(r"apt-get install.*", cuda)[0].split())
    assert re.findall(r"(?m)^USER (.+)", cuda)[-1] == "1000"


def test_the_launchers_file_passes_rays_validation():
    from ray.autoscaler._private.util import validate_config

    config = read("cluster-aws.yaml")
    validate_config(config | {"cluster_synced_files": []})  # `ray up` fills that in
    assert config["docker"]["image"] == f"raywake:{VERSION}-cuda"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_compose_publishes_on_loopback_only_and_demands_its_secrets(need):
    plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    need(
        plugin or shutil.which("docker-compose"), "needs Docker Compose (conda-forge's docker-compose has it)"
    )
    command = [
        *(["docker", "compose"] if plugin else ["docker-compose"]),
        "-f",
        REPOSITORY / "docker/compose.yaml",
    ]
    command += ["config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | KEYS))["services"]
    assert services.keys() == {"head", "worker", "s3", "service"}
    assert serve_options(services["service"]["command"])["address"] == "http://head:8265"
    assert services["service"]["environment"].keys() >= KEYS.keys()
    assert "RAYWAKE_TOKEN" not in services["worker"]["environment"]
    assert {port["host_ip"] for item in services.values() for port in item.get("ports", ())} == {"127.0.0.1"}
    assert services["worker"]["image"] == services["head"]["image"] == f"raywake:{VERSION}-cpu"
    refused = subprocess.run(
        command, env=os.environ | KEYS | {"RAY_AUTH_TOKEN": ""}, capture_output=True, text=True
    )
    assert (refused.returncode != 0, "RAY_AUTH_TOKEN" in refused.stderr) == (True, True)
