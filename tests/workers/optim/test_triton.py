"""What the GPU kernel must do beyond the tests that the `kernel` fixture runs on it."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from raywake import EMA
from raywake.optim import AdamW
from raywake.optim.kernels import dispatch
from raywake.optim.kernels.table import Algorithm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _triton(need):
    need(find_spec("triton"), "needs triton")
    dispatch.checked_triton.cache_clear()
    yield
    dispatch.checked_triton.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("averages", "algorithm", "is_plain"),
    [
        (0, Algorithm.ADAM, True),
        (3, Algorithm.ADAM, True),
        (1, Algorithm.SGD, True),
        (1, Algorithm.ADAM, False),
    ],
)
def test_the_kernel_passes_its_own_check_at_its_real_block_size(averages, algorithm, is_plain):
    assert dispatch.checked_triton(DEVICE, averages, algorithm, is_plain).name == "the fused Triton kernel"


def test_a_kernel_that_differs_is_not_used(monkeypatch):
    from raywake.optim.kernels.triton import TritonKernel

    update = TritonKernel.update
    monkeypatch.setattr(
        TritonKernel, "update", lambda self, groups, factor, *rest: update(self, groups, factor * 1.01, *rest)
    )
    with pytest.warns(UserWarning, match="is off by .* Using torch's operations"):
        assert dispatch.checked_triton(DEVICE, 1, Algorithm.ADAM) is None


def compile_kernels(capability):
    """Runs in a process without the interpreter, and prints each kernel's PTX and registers."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from raywake.optim.kernels import triton as ours

    types = {
        "numbers": "*fp64",
        "sums": "*fp64",
        "steps": "*fp32",
        "rows": "*i64",
        "grads": "*i64",
        "chunks": "*i64",
    }
    adam, sgd = (
        {"COUNT": 2, "ALGORITHM": int(algorithm), "BLOCK": ours.BLOCK, "PLAIN": True}
        for algorithm in Algorithm
    )
    jobs = (ours.sum_squares_kernel, adam), (ours.update_kernel, adam), (ours.update_kernel, sgd)
    if capability == 90:
        jobs += ((ours.update_kernel, adam | {"COUNT": 1, "PLAIN": False}),)
    for kernel, values in (*jobs, (ours.begin_step_kernel, adam), (ours.begin_step_kernel, sgd)):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, {name: values[name] for name in signature if name in values})
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        cubin = Path(os.environ["TRITON_CACHE_DIR"], "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        print(compiled.asm["ptx"], usage, end="\f")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_compiles_with_vectorised_loads_and_stores(capability, tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", f"import test_triton; test_triton.compile_kernels({capability})"]
    output = subprocess.check_output(
        command,
        cwd=Path(__file__).parent,
        env=env | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)},
        text=True,
    )
    norm, adam, sgd = output.split("\f")[:3]

    def vectors(ptx):
        return [len(re.findall(rf"{kind}\.global\.v4\.b32", ptx)) for kind in ("ld", "st")]

    # A thread has 4 elements of a block, which in fp32 are one 16-byte access. There is a branch for each
    # type of weight, so a weight or a gradient takes one such access, and a tensor that is always fp32 three.
    assert f".target sm_{capability}" in adam
    assert vectors(norm) == [1, 0]
    assert vectors(adam) == [2 + 4 * 3, 1 + 4 * 3]
    assert vectors(sgd) == [2 + 3 * 3, 1 + 3 * 3]
    assert "bar.sync" not in adam + sgd
    assert int(re.search(r"REG:(\d+)", adam)[1]) <= 64
    assert not re.search(r"(sqrt|div)\.(approx|full)", output)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(100)).cuda()
    emas = [EMA(model, 0.9, warmup="ratio"), EMA(model, sigma_rel=0.1)]
    optimizer = AdamW(model.parameters(), max_grad_norm=1, ema=emas, skip_nonfinite=True)
    scaler = torch.amp.GradScaler(init_scale=8)
    try:
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 100, device="cuda")).square().mean()).backward()
            if step == 2:
                model[0].bias.grad.fill_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.set_sync_debug_mode("error")  # after the first step, in which the kernel checks itself
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [ema.step for ema in emas] == [3, 3]
