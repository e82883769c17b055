import functools
import gc
import os
import shutil
import uuid
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import gateway
import stores
from shadow import shadow_gpu

gc.set_threshold(20_000)  # as in the command
os.environ.update(stores.ENVIRONMENT)  # before any process starts, and so that no test reaches a real account
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # tests download nothing
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the harness's ranks: the count can change torch's own rounding
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def shadow(need):
    """The log of a shadow GPU, which is there until the test ends. A device fault fails the test."""
    need(find_spec("triton"), "needs triton")
    with shadow_gpu() as log:
        yield log


@pytest.fixture(autouse=True)
def _gpu(request):
    if request.config.option.shadow and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("shadow")


@pytest.fixture(scope="module")
def cluster():
    """A private Ray, which `raywake_service.train` finds connected. Left idle, it would slow other files."""
    from raywake.environment import environment
    from raywake_service.cluster.session import Cluster

    # As on a real cluster, the nodes have the tasks' module installed.
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("support")), os.getenv("PYTHONPATH")]))
    with environment({"PYTHONPATH": path}), Cluster(workers=3) as shared:
        shared.start()
        yield shared


@pytest.fixture(scope="session")
def _servers(need, tmp_path_factory):
    """Starts the server of an object store when it is first asked for."""

    @functools.cache
    def started(kind):
        server = stores.SERVERS[kind]
        need(shutil.which(server.program), f"needs `{server.program}` on the PATH ({server.source} has it)")
        return running.enter_context(server.start(tmp_path_factory.mktemp(kind)))

    with ExitStack() as running:
        yield started


@pytest.fixture
def bucket_on(_servers):
    """Gives the `stores.Bucket` of "s3", "gcs" or "azure", with a place of this test's own."""

    def opened(kind):
        bucket = _servers(kind)
        bucket.uri, bucket.requests = f"{bucket.root}/{uuid.uuid4().hex}", []
        mend.callback(setattr, bucket, "fails", gateway.never)
        return bucket

    with ExitStack() as mend:
        yield opened


@pytest.fixture
def s3(bucket_on):
    return bucket_on("s3")


@pytest.fixture(params=list(stores.SERVERS))
def bucket(request, bucket_on):
    return bucket_on(request.param)


@pytest.fixture(scope="session")
def need():
    """Skips a test that lacks something from outside. In CI that is a failure."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""
    from raywake_service.cli.app import main

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr("sys.argv", ["raywake", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture(
    params=[
        "c",
        "reference",
        pytest.param("triton", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def kernel(request, monkeypatch, need):
    """Runs a test with the C kernel, as without a compiler, in Triton's interpreter, and on a GPU."""
    from raywake.optim.kernels import cpu, dispatch, fingerprint

    device = "cpu"
    if request.param == "c":
        need(cpu.library(), "the C kernel is not built: install a C compiler, then Raywake again")
    elif request.param == "reference":
        monkeypatch.setattr(cpu, "library", lambda: None)
        monkeypatch.setattr(fingerprint, "_fingerprint", lambda _: None)
        monkeypatch.setattr(fingerprint, "_locate", lambda _: None)
    elif request.param == "triton":
        if torch.cuda.is_available():
            pytest.skip("runs on the GPU instead")
        need(find_spec("triton"), "needs triton")
        from raywake.optim.kernels import triton

        monkeypatch.setattr(triton, "BLOCK", 2**15)  # the interpreter's time goes by the number of blocks
        monkeypatch.setattr(triton, "BLOCKS_IN_CHUNK", 2)
        monkeypatch.setattr(dispatch, "fused_kernel", lambda *_: triton.TritonKernel)
    else:
        device = "cuda"
        for algorithm in dispatch.Algorithm:  # or these tests would pass on the fallback
            assert dispatch.checked_triton(torch.device("cuda", 0), 1, algorithm)
    torch.set_default_device(device if device == "cuda" else None)
    yield request.param
    torch.set_default_device(None)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "slow"], help="run one tier of the tests; by default, both")
    parser.addoption("--shadow", action="store_true", help="run the tests marked `gpu` on the shadow GPU")


def tier_of(item):
    """`quick` with arguments brings only the cases of those ids back into the quick tier."""
    quick = item.get_closest_marker("quick")
    if quick and (not quick.args or item.callspec.id in quick.args):
        return "quick"
    starts_a_server = item.get_closest_marker("ray") or "bucket_on" in item.fixturenames
    return "slow" if starts_a_server or item.get_closest_marker("slow") else "quick"


def pytest_collection_modifyitems(config, items):
    """Files that use Ray are slow, and go first, so that quick ones fill the end of a parallel run.

    Without a GPU, tests that need one are left out, so that they do not bury the skips that matter.
    """
    leaves_out_gpu = not torch.cuda.is_available() and "gpu" not in config.option.markexpr

    def is_selected(item):
        is_in_tier = config.option.tier in (None, tier_of(item))
        return is_in_tier and not (leaves_out_gpu and item.get_closest_marker("gpu"))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in with_ray)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not (item.config.option.shadow or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.config.option.shadow and (real := item.get_closest_marker("real_gpu")):
        pytest.skip(f"the shadow GPU lacks {real.args[0]}")
