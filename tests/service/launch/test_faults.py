"""Which errors restart the workers, which end the run, and what the user is told of each."""

import re
from datetime import timedelta

import pytest
import ray
import torch
import torch.distributed as dist

import harness
from fault_tasks import ECC, Unanswering
from harness import assert_same_weights, column, config_for, on_ranks
from raywake import InputError, RaywakeError
from raywake.config.schema import WorkersConfig
from raywake.distributed import Ranks
from raywake.environment import LOOPBACK
from raywake.events import Fault, Heartbeat, WorkerStatus
from raywake.training.ray import faults
from raywake.training.ray.process_group import interface_with, try_connections
from raywake_service import train
from raywake_service.launch.setup_check import find_setup_failure
from tasks import Regression

NCCL = "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.27.5\n{}\nLast error:\n{}"
SMALL_SHM = NCCL.format("ncclSystemError", "Error while creating shared memory segment /dev/shm/nccl-x")
CLOSED = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4242"


def cuda_in_nccl(text):
    return dist.DistBackendError(NCCL.format("ncclUnhandledCudaError", f"Cuda failure {text}"))


@pytest.mark.parametrize(
    ("error", "kinds"),  # while connecting, building and training
    [
        (dist.DistBackendError(SMALL_SHM), ["setup", "setup", "peer"]),
        (RuntimeError(CLOSED), ["setup", "setup", "peer"]),
        (RuntimeError("Distributed package doesn't have NCCL built in"), ["setup", None, None]),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), ["setup", "peer", "peer"]),
        (ray.exceptions.ActorDiedError(), ["peer"] * 3),
        (torch.AcceleratorError(ECC), ["gpu"] * 3),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), ["gpu"] * 3),
        (torch.AcceleratorError("CUDA error: unknown error"), ["gpu"] * 3),
        (RuntimeError("Triton Error [CUDA]: uncorrectable NVLink error detected"), ["gpu"] * 3),
        (cuda_in_nccl("999 'unknown error'"), ["gpu"] * 3),
        (cuda_in_nccl("2 'out of memory'"), ["setup", None, None]),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), ["setup", None, None]),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), ["setup", None, None]),
        (InputError("workers.gpu: torch finds no CUDA device"), [None] * 3),
    ],
)
def test_an_error_is_told_by_its_text_and_by_when_it_comes(error, kinds):
    assert [faults.kind_of(error, stage) for stage in ("connecting", "building", "training")] == kinds


def heard(*ranks):
    return [
        WorkerStatus(Heartbeat(rank, "n", f"host{rank}", 0, "", stage), *ages)
        for rank, (stage, *ages) in enumerate(ranks)
    ]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (SMALL_SHM, "--shm-size"),
        (str(cuda_in_nccl("'CUDA driver version is insufficient for CUDA runtime version'")), "Update"),
        (NCCL.format("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1"), "the same GPU"),
        (NCCL.format("ncclSystemError", "Call to ibv_reg_mr failed"), "locked memory"),
        (NCCL.format("ncclInternalError", ""), "NCCL_DEBUG"),
        ("Gloo connectFullMesh failed with Connection refused", "all TCP ports"),
    ],
)
def test_an_error_of_setup_comes_with_its_own_text_and_a_fix(text, fix):
    fault = Fault("setup", "worker 1 on host1", faults.summary(RuntimeError(text)))
    what, how = find_setup_failure(heard(*[("connecting", 1, 5)] * 2), 2, fault, 5, 120).splitlines()
    assert what.endswith(f"worker 1 on host1: {' '.join(text.split())}.")
    assert fix in how


def test_an_error_of_setup_waits_for_a_worker_that_may_have_died():
    ranks, fault = heard(("building", 0, 9), ("building", 9, 9)), Fault("setup", "worker 0", CLOSED)
    assert find_setup_failure(ranks, 2, fault, 8, 120) is None
    assert find_setup_failure(ranks[:1], 2, fault, 8, 120) is None
    assert CLOSED in find_setup_failure(ranks, 2, fault, 120, 120)


def test_the_time_to_connect_runs_from_when_the_last_worker_begins():
    def failure(*others):
        return find_setup_failure(heard(("connecting", 0, 500), *others), 2, None, 0, 120)

    assert [failure(), failure(("starting", 0, 500)), failure(("connecting", 0, 119))] == [None] * 3
    assert "Still waiting: rank 0 on host0.\n" in failure(("building", 0, 3))


def test_an_interface_is_found_by_its_address_or_its_name():
    assert [interface_with(host) for host in ("127.0.0.1", "localhost", "192.0.2.77")] == [
        LOOPBACK,
        LOOPBACK,
        None,
    ]


def ranks_after_a_trial():
    try_connections(torch.device("cpu"), timedelta(seconds=60))
    return Ranks(torch.device("cpu")).for_another_thread().all_gather_object(dist.get_rank)


@pytest.mark.slow
def test_groups_can_be_made_after_the_trial_of_the_connections():
    assert on_ranks(3, ranks_after_a_trial) == [[0, 1, 2]] * 3


def test_workers_nccl_takes_gloos_variables_and_no_others():
    assert WorkersConfig(nccl={"GLOO_SOCKET_IFNAME": "eth1"}).nccl == {"GLOO_SOCKET_IFNAME": "eth1"}
    with pytest.raises(ValueError, match="LD_PRELOAD is not a variable of NCCL's or gloo's"):
        WorkersConfig(nccl={"LD_PRELOAD": "x"})


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    def test_a_worker_that_dies_in_setup_is_replaced(self, tmp_path, capfd):
        run = train(config_for(tmp_path / "run", "fault_tasks:DiesInSetup"), [f"task.file={tmp_path}/died"])
        assert (run.status, capfd.readouterr().err.count("A worker was lost (rank 1).")) == ("finished", 1)

    def test_a_failing_gpu_counts_as_a_lost_worker(self, tmp_path, capfd):
        settings = ["task.at=1", "task.file=unused", "workers.max_failures=1"]
        with pytest.raises(RaywakeError, match=r"max_failures \(1\) allows\. Check that node's GPUs"):
            train(config_for(tmp_path, "fault_tasks:BrokenGpu"), settings)
        assert re.search(
            r"its GPU failed\. The error of worker 1 on \S+: CUDA error: uncorrectable ECC error "
            r"encountered\. Restarting",
            capfd.readouterr().err,
        )

    def test_only_failures_without_progress_count(self, tmp_path):
        settings = [f"task.file={tmp_path}/died", "workers.max_failures=1"]
        assert train(config_for(tmp_path / "a", "fault_tasks:DiesOften"), settings).status == "finished"
        assert len(list(tmp_path.glob("died-*"))) == 2
        with pytest.raises(RaywakeError, match=r"without progress than workers.max_failures \(1\)"):
            train(config_for(tmp_path / "b", "fault_tasks:DiesOften"), [*settings, "task.at=2"])

    def test_the_first_error_of_a_lost_connection_is_shown(self, tmp_path):
        with pytest.raises(
            RaywakeError, match=r"^A worker was lost\. The error of worker 1 on \S+: No route"
        ):
            train(
                config_for(tmp_path, "fault_tasks:BrokenNetwork"),
                ["task.file=unused", "workers.max_failures=0"],
            )

    def test_loader_workers_get_cpus_and_leave_the_result_as_it_is(self, tmp_path):
        class Reserving(Regression):
            def loss(self, model, batch):
                self.context.log("cpus", ray.get_runtime_context().get_assigned_resources()["CPU"])
                self.context.log("threads", torch.get_num_threads())
                return super().loss(model, batch)

        run = train(config_for(tmp_path / "run", "Regression"), ["data.loader_workers=1"], task=Reserving)
        assert (column(run, "train/cpus")[6], column(run, "train/threads")[6]) == (2, 1)
        assert_same_weights(run, harness.train(tmp_path / "plain", "Regression", workers=2))

    def test_workers_that_do_not_connect_in_time_end_the_run(self, tmp_path, capfd):
        class Late(Regression):
            obstacle = Unanswering()

        with pytest.raises(RaywakeError, match=r"did not connect to each other in 5 s .* rank 1 on"):
            train(config_for(tmp_path, "Regression"), ["workers.connect_seconds=5"], task=Late)
        assert "Restarting" not in capfd.readouterr().err
