"""Tries a kernel on a small problem before it is trusted with a model."""

import torch
from torch import Tensor

from raywake.optim.kernels.reference import ReferenceKernel
from raywake.optim.kernels.table import Algorithm, Gradients, Group, KernelType, TensorEntry, is_inexact

SIZE = 9001  # whole blocks, a second chunk and a ragged end
GROUPS = (Group(0.1, 0.9, 0.99, 1e-3, l2=0.1), Group(0.05, 0.8, 0.9, 1e-3, decoupled=0.2, nesterov=1))
KINDS = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int32)


def check(kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm) -> None:
    """Raises if `kernel` on `device` differs from the reference on the CPU."""
    found = _results(kernel, device, averages, algorithm)
    expected = _results(ReferenceKernel, torch.device("cpu"), averages, algorithm)
    for name, (wanted, tolerance) in expected.items():
        if not torch.allclose(value := found[name][0], wanted, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"its {name} is off by {(value - wanted).abs().max():.3g}")


def _results(
    kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm
) -> dict[str, tuple[Tensor, float]]:
    """Everything that a skipped step and a real one leave behind, each with its tolerance."""
    generator = torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, offset: int = 0) -> Tensor:
        values = 4 * torch.rand(SIZE + offset, generator=generator, device="cpu", dtype=torch.float32) + 1
        return values.to(device, dtype)[offset:]

    rows, grads = [], []
    for index, dtype in enumerate(KINDS):
        row = TensorEntry(draw(dtype, offset=int(index == 1)), group=index % 2)  # one that is not aligned
        row.first, row.second = draw(torch.float32), draw(torch.float32)
        row.step = torch.full((), 3, dtype=torch.float32, device=device)
        row.averages = {k: draw(torch.float32 if dtype.is_floating_point else dtype) for k in range(averages)}
        rows.append(row)
        grads.append(draw(dtype) if is_inexact(row.weight) else None)

    runner, results = kernel(rows, averages, algorithm), {}
    for should_step in (0.0, 1.0):
        runner.take(Gradients.of(grads))
        results["gradient norm"] = torch.as_tensor(runner.sum_squares(0.5)).cpu().double(), 1e-5
        runner.update(GROUPS, 0.5, [(0.25, 0.75)[k % 2] for k in range(averages)], should_step)
    for index, row in enumerate(rows):
        rounding = (
            torch.finfo(row.weight.dtype).eps if is_inexact(row.weight) else 0
        )  # a tie may fall either way
        state = {"first moment": row.first, "second moment": row.second, "step": row.step}
        weights = {"weight": row.weight} | {f"average {k}": item for k, item in row.averages.items()}
        for name, tensor in (state | weights).items():
            assert tensor is not None
            results[f"{name} of tensor {index}"] = (
                tensor.cpu().double(),
                1e-5 + rounding * (name not in state),
            )
    return results
