import os

import pytest
import torch
from hypothesis import settings

from harness import TESTS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # tests download nothing


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the harness's ranks: the count can change torch's own rounding
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def cluster():
    """One private Ray, which `raywake_service.train` finds connected."""
    from raywake_service.cluster import Cluster

    with Cluster(workers=3, directory=str(TESTS)) as shared:
        shared.start()
        yield shared


@pytest.fixture
def need():
    """Skips a test that lacks something from outside. In CI that is a failure."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""
    from raywake_service.cli import main

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr("sys.argv", ["raywake", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture(params=["fused", "reference"])
def kernel(request, monkeypatch, need):
    """Runs a test with the C kernel, and as on a machine without a compiler."""
    from raywake.optim.kernels import cpu

    if request.param == "reference":
        monkeypatch.setattr(cpu, "library", lambda: None)
    else:
        need(cpu.library(), "the C kernel is not built: install a C compiler, then Raywake again")
    return request.param
