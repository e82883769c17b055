"""Tries a kernel on a small problem before it is trusted with a model."""

import torch
from torch import Tensor

from raywake.optim.kernels.reference import ReferenceKernel
from raywake.optim.kernels.table import Algorithm, Gradients, Group, KernelType, TensorEntry, is_inexact

SIZE = 9001  # whole blocks, a second chunk and a ragged end
GROUPS = (Group(0.1, 0.9, 0.99, 1e-3, l2=0.1), Group(0.05, 0.8, 0.9, 1e-3, decoupled=0.2, nesterov=1))
KINDS = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int32)


def check(kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm) -> None:
    """Raise if `kernel` on `device` differs from the reference on the CPU."""
    found = _results(kernel, device, averages, algorithm)
    expected = _results(ReferenceKernel, torch.device("cpu"), averages, algorithm)
    for name, (wanted, tolerance) in expected.items():
        value, _ = found[name]
        if not torch.allclose(value, wanted, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"its {name} is off by {(value - wanted).abs().max():.3g}")


def _results(
    kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm
) -> dict[str, tuple[Tensor, float]]:
    """Everything that a skipped step and a real one leave behind, each with its tolerance."""
    generator = torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, offset: int = 0) -> Tensor:
        values = 4 * torch.rand(SIZE + offset, generator=generator, device="cpu", dtype=torch.float32) + 1
        return values.to(device, dtype)[offset:]

    entries = []
    grads = []
    for index, dtype in enumerate(KINDS):
        entry = TensorEntry(draw(dtype, offset=int(index == 1)), group=index % 2)  # one that is not aligned
        entry.first, entry.second = draw(torch.float32), draw(torch.float32)
        entry.step = torch.full((), 3, dtype=torch.float32, device=device)
        entry.averages = {
            k: draw(torch.float32 if dtype.is_floating_point else dtype) for k in range(averages)
        }
        entries.append(entry)
        grads.append(draw(dtype) if is_inexact(entry.weight) else None)

    runner = kernel(entries, averages, algorithm)
    results = {}
    for should_step in (0.0, 1.0):
        runner.take(Gradients.of(grads))
        results["gradient norm"] = torch.as_tensor(runner.sum_squares(0.5)).cpu().double(), 1e-5
        runner.update(GROUPS, 0.5, [(0.25, 0.75)[k % 2] for k in range(averages)], should_step)
    for index, entry in enumerate(entries):
        # When a weight is rounded to its type, a tie may fall either way.
        rounding = torch.finfo(entry.weight.dtype).eps if is_inexact(entry.weight) else 0
        state = {"first moment": entry.first, "second moment": entry.second, "step": entry.step}
        weights = {"weight": entry.weight} | {f"average {k}": item for k, item in entry.averages.items()}
        for name, tensor in (state | weights).items():
            assert tensor is not None
            tolerance = 1e-5 if name in state else 1e-5 + rounding
            results[f"{name} of tensor {index}"] = tensor.cpu().double(), tolerance
    return results
