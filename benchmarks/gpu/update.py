"""Clip + AdamW + EMA on a GPU, beside torch's fused AdamW and the card's copy bandwidth."""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import nn

import raywake
from raywake.optim import AdamW
from report import Figure

BYTES_A_PARAMETER = 40  # the norm reads 4; the update reads 20 and writes 16
ROUNDS, STEPS_A_ROUND = 7, 20
DECAY, MAX_NORM, LR = 0.999, 1.0, 1e-5
Step = Callable[[], object]


def with_gradients(model: nn.Module) -> nn.Module:
    own = copy.deepcopy(model)
    for param in own.parameters():
        param.grad = torch.randn_like(param)
    return own


def our_update(model: nn.Module, state: str = "fp32") -> Step:
    ema = raywake.EMA(model, DECAY)
    return AdamW(model.parameters(), LR, max_grad_norm=MAX_NORM, ema=ema, state=state).step


def torch_update(model: nn.Module) -> Step:
    params = list(model.parameters())
    averages = [param.detach().clone() for param in params]
    optimizer = torch.optim.AdamW(params, LR, fused=True)

    @torch.no_grad()
    def step() -> None:
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        torch._foreach_lerp_(averages, params, 1 - DECAY)

    return step


def plain_copy(size: int, device: torch.device) -> Step:
    """Reads and writes `size` bytes in all."""
    source = torch.randn(size // 8, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def milliseconds(step: Step) -> float:
    """For one of several steps in a row, by CUDA's events. The first step gets the host ahead of the GPU."""
    step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(STEPS_A_ROUND):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / STEPS_A_ROUND


def figures(name: str, model: nn.Module, device: torch.device) -> Iterator[Figure]:
    model.to(device)
    size = BYTES_A_PARAMETER * sum(param.numel() for param in model.parameters())
    steps = our_update(with_gradients(model)), torch_update(with_gradients(model)), plain_copy(size, device)
    in_int8 = our_update(with_gradients(copy.deepcopy(model).bfloat16()), "int8")
    rounds = [[milliseconds(step) for step in (*steps, in_int8)] for _ in range(ROUNDS)]
    ours, theirs, floor, compact = (statistics.median(times) for times in zip(*rounds, strict=True))
    what, measured = f"Clip + AdamW + EMA, {name}", f"{ours:.2f} ms"
    copying = f"A copy of as many bytes: {floor:.2f} ms, {size / floor / 1e9:.2f} TB/s"
    yield Figure(what, measured, copying, floor / ours, 0.85)
    peer = f"`clip_grad_norm_`, `AdamW(fused=True)`, `_foreach_lerp_`: {theirs:.2f} ms"
    yield Figure(what, measured, peer, theirs / ours, 1.25)
    yield Figure(
        f"{what}, bf16 weights and int8 state",
        f"{compact:.2f} ms",
        f"In fp32: {measured}",
        ours / compact,
        1.3,
    )
