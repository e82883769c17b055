"""Tries a kernel on a small problem before it is trusted with a model."""

import torch
from torch import Tensor

from raywake.optim.kernels import formats
from raywake.optim.kernels.formats import HALF_TYPES, Packed, StateFormat
from raywake.optim.kernels.reference import ReferenceKernel
from raywake.optim.kernels.table import Algorithm, Gradients, Group, KernelType, Move, TensorEntry, is_inexact

SIZE = 9001  # whole blocks, a second chunk and a ragged end
GROUPS = (Group(0.1, 0.9, 0.99, 1e-3, l2=0.1), Group(0.05, 0.8, 0.9, 1e-3, decoupled=0.2, nesterov=1))
KINDS = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int32)
TOLERANCE = 1e-5
TIES = 0.005  # the share of rounded values that may fall the other way, by one step of at most an eighth


def check(
    kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm, is_plain: bool = True
) -> None:
    """Raise if `kernel` on `device` differs from the reference. `is_plain` leaves out formats.py."""
    found = _results(kernel, device, averages, algorithm, is_plain)
    expected = _results(ReferenceKernel, torch.device("cpu"), averages, algorithm, is_plain)
    for name, (wanted, is_rounded) in expected.items():
        value, _ = found[name]
        errors = (value - wanted).abs() / (1 + wanted.abs())
        differing = 1 - (errors <= TOLERANCE).double().mean()
        if differing > TIES * is_rounded or not errors.max() <= 1 / 8:
            raise ArithmeticError(f"its {name} is off by {(value - wanted).abs().max():.3g}")


def _results(
    kernel: KernelType, device: torch.device, averages: int, algorithm: Algorithm, is_plain: bool
) -> dict[str, tuple[Tensor, bool]]:
    """Everything that a skipped step and a real one leave behind, and whether each is rounded below fp32."""
    draw = _Draws(device)
    states = [None] if is_plain else [None, *StateFormat]
    entries = [
        draw.entry(dtype, index, state, averages, algorithm)
        for state in states
        for index, dtype in enumerate(KINDS)
    ]
    grads = [draw.values(entry.weight.dtype) if is_inexact(entry.weight) else None for entry in entries]
    runner = kernel(entries, averages, algorithm)
    results = {}
    for should_step in (0.0, 1.0):
        runner.take(Gradients.of(grads))
        results["gradient norm"] = torch.as_tensor(runner.sum_squares(0.5)), False
        runner.update(GROUPS, 0.5, [Move((0.25, 0.75)[k % 2], 5) for k in range(averages)], should_step)
    for index, entry in enumerate(entries):
        is_rounded = entry.weight.dtype in HALF_TYPES or not entry.is_plain
        parts = {"weight": (entry.weight, entry.remainder), "step": (entry.step, None)}
        parts |= {
            f"average {k}": (item, entry.average_remainders.get(k)) for k, item in entry.averages.items()
        }
        for name, (tensor, remainder) in parts.items():
            assert tensor is not None
            whole = tensor if remainder is None else formats.joined(tensor, remainder)
            results[f"{name} of tensor {index}"] = whole, is_rounded
        for name, moment in ("first", entry.first), ("second", entry.second):
            if moment is not None:
                whole = moment.read() if isinstance(moment, Packed) else moment
                results[f"{name} moment of tensor {index}"] = whole, bool(entry.state_format)
    return {name: (tensor.cpu().double(), is_rounded) for name, (tensor, is_rounded) in results.items()}


class _Draws:
    """The same numbers on any device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def values(self, dtype: torch.dtype, offset: int = 0, signed: bool = True) -> Tensor:
        shares = torch.rand(SIZE + offset, generator=self._generator, device="cpu", dtype=torch.float32)
        return (8 * shares - 4 if signed else 4 * shares + 1).to(self._device, dtype)[offset:]

    def entry(
        self, dtype: torch.dtype, index: int, state: StateFormat | None, averages: int, algorithm: Algorithm
    ) -> TensorEntry:
        """Without `state` it has nothing of formats.py."""
        entry = TensorEntry(self.values(dtype, offset=int(index == 1)), index % 2)  # one that is not aligned
        entry.step = torch.full((), 3, dtype=torch.float32, device=self._device)
        if not dtype.is_floating_point:
            entry.averages = {k: self.values(dtype) for k in range(averages)}
            return entry
        entry.first = self._moment(entry.weight, state, signed=True)
        if algorithm == Algorithm.ADAM:
            entry.second = self._moment(entry.weight, state, signed=False)
        is_int8 = state == StateFormat.INT8
        if state is not None and dtype in HALF_TYPES:
            entry.remainder = self._remainder(torch.int8 if is_int8 else torch.int16)
        entry.averages = {
            k: self.values(torch.bfloat16 if is_int8 else torch.float32) for k in range(averages)
        }
        entry.average_remainders = {k: self._remainder(torch.int8) for k in range(averages) if is_int8}
        return entry

    def _remainder(self, dtype: torch.dtype) -> Tensor:
        return (self.values(torch.float32) * (torch.iinfo(dtype).max / 8)).to(dtype)

    def _moment(self, weight: Tensor, state: StateFormat | None, signed: bool) -> Tensor | Packed:
        values = self.values(torch.bfloat16 if state == StateFormat.BF16 else torch.float32, signed=signed)
        if state != StateFormat.INT8:
            return values
        packed = Packed.zeros_like(weight, signed)
        packed.write(values)
        return packed
