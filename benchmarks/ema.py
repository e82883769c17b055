"""The fused update beside its peers and the memory floor. Run it while nothing else runs.

Contenders take turns in each round, in a shuffled order, so that a machine's drift reaches all of them.
A ratio is the median over the rounds of that round's ratio.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from ema_pytorch import EMA as EmaPytorch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import raywake
from raywake.optim import AdamW

DECAY, MAX_NORM, LR = 0.999, 1.0, 1e-5
MODELS = ["small", "resnet-50", "bert-base"]
Step = Callable[[], object]
Batch = Mapping[str, Tensor]


def build(name: str) -> tuple[nn.Module, Batch]:
    """A model with random weights, and a batch for it."""
    labels = torch.zeros(4, dtype=torch.long)
    if name == "resnet-50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        return model, {"pixel_values": torch.randn(4, 3, 224, 224), "labels": labels}
    config = transformers.BertConfig()
    if name == "small":
        config = transformers.BertConfig(
            vocab_size=2560,
            hidden_size=64,
            intermediate_size=256,
            num_hidden_layers=16,
            num_attention_heads=4,
        )
    batch = {"input_ids": torch.randint(2560, (4, 128)), "labels": labels}
    return transformers.BertForSequenceClassification(config), batch


def torch_update(model: nn.Module, fused: bool) -> Step:
    """The update in torch alone. It averages the parameters only, while Raywake averages buffers too."""
    params = list(model.parameters())
    averages = [param.detach().clone() for param in params]
    optimizer = torch.optim.AdamW(params, LR, fused=fused or None)

    @torch.no_grad()
    def step() -> None:
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        if fused:
            torch._foreach_lerp_(averages, params, 1 - DECAY)
        else:  # as NeMo's EMA does
            torch._foreach_mul_(averages, DECAY)
            torch._foreach_add_(averages, params, alpha=1 - DECAY)

    return step


def our_update(model: nn.Module, ema: bool = True, state: str = "fp32") -> Step:
    average = raywake.EMA(model, DECAY) if ema else None
    return AdamW(model.parameters(), LR, max_grad_norm=MAX_NORM, ema=average, state=state).step


def floor(model: nn.Module) -> Step:
    """The update's traffic, 40 bytes a parameter (24 read, 16 written), in flat torch operations."""
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    grad, weight, first, second, average = (torch.rand_like(flat) for _ in range(5))

    def step() -> None:
        grad.sum()  # reads 4
        weight.add_(grad, alpha=LR)  # reads 8, writes 4
        for tensor in (first, second, average):
            tensor.neg_()  # reads 4, writes 4

    return step


UPDATES: dict[str, Callable[[nn.Module], Step]] = {
    "Raywake": our_update,
    "default AdamW + mul, add": lambda model: torch_update(model, fused=False),
    "fused AdamW + lerp": lambda model: torch_update(model, fused=True),
}


def updates(model: nn.Module, batch: Batch) -> dict[str, Step]:
    steps = {"floor": floor(model)}
    for name, make in (UPDATES | {"Raywake without EMA": lambda own: our_update(own, ema=False)}).items():
        own = copy.deepcopy(model)
        for param in own.parameters():
            param.grad = torch.randn_like(param)
        steps[name] = make(own)
    return steps


def torchao_update(model: nn.Module) -> Step:
    """8-bit moments and bf16 weights rounded stochastically, with the average in fp32."""
    from torchao.optim import AdamW8bit

    params = list(model.parameters())
    averages = [param.detach().float() for param in params]
    optimizer = AdamW8bit(params, LR, bf16_stochastic_round=True)
    lerp = torch.compile(lambda average, weight: average.lerp_(weight.float(), 1 - DECAY), dynamic=True)

    @torch.no_grad()
    def step() -> None:
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        for average, param in zip(averages, params, strict=True):
            lerp(average.view(-1), param.detach().view(-1))  # compiled, so that the cast makes no copy

    return step


def compact_updates(model: nn.Module, batch: Batch) -> dict[str, Step]:
    """Here "Raywake" has bf16 weights and int8 state. torchao is left out unless it is installed."""
    makers: dict[str, tuple[torch.dtype, Callable[[nn.Module], Step]]] = {
        "Raywake": (torch.bfloat16, partial(our_update, state="int8")),
        "Raywake, bf16 state": (torch.bfloat16, partial(our_update, state="bf16")),
        "Raywake, fp32 state": (torch.bfloat16, our_update),
        "Raywake, all in fp32": (torch.float32, our_update),
    }
    if find_spec("torchao"):
        makers["torchao AdamW8bit + lerp"] = torch.bfloat16, torchao_update
    steps = {}
    for name, (dtype, make) in makers.items():
        own = copy.deepcopy(model).to(dtype)
        for param in own.parameters():
            param.grad = torch.randn_like(param)
        steps[name] = make(own)
    return steps


def averages_alone(model: nn.Module, batch: Batch) -> dict[str, Step]:
    models = [copy.deepcopy(model) for _ in range(4)]
    averaged = AveragedModel(models[1], multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    settings = {"beta": DECAY, "update_after_step": 0, "update_every": 1}
    return {
        "Raywake": raywake.EMA(models[0], DECAY).update,
        "AveragedModel": lambda: averaged.update_parameters(models[1]),
        "ema-pytorch": EmaPytorch(models[2], **settings).update,
        "ema-pytorch, foreach": EmaPytorch(models[3], **settings, use_foreach=True).update,
    }


def whole_steps(model: nn.Module, batch: Batch) -> dict[str, Step]:
    def training(make_update: Callable[[nn.Module], Step]) -> Step:
        own = copy.deepcopy(model)
        update = make_update(own)

        def step() -> None:
            own(**batch).loss.backward()
            update()
            own.zero_grad()

        return step

    return {name: training(make) for name, make in UPDATES.items()}


PARTS = {"update": updates, "compact": compact_updates, "alone": averages_alone, "whole": whole_steps}


def compare(title: str, steps: Mapping[str, Step], seconds: float, device: torch.device) -> None:
    def timed(step: Step) -> float:
        started = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    for step in [*steps.values()] * 2:
        timed(step)
    times: dict[str, list[float]] = {name: [] for name in steps}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["Raywake"]) < 5:
        for name in random.sample(list(steps), len(steps)):
            times[name].append(timed(steps[name]))

    ours = times.pop("Raywake")
    print(f"  {title}: Raywake {1000 * statistics.median(ours):.2f} ms, {len(ours)} rounds")
    for name, theirs in times.items():
        ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
        is_bound = name.startswith(("floor", "Raywake"))
        verdict = f"Raywake takes {1 / ratio:.2f}x this" if is_bound else f"{ratio:.2f}x Raywake's time"
        print(f"    {name:<26}{1000 * statistics.median(theirs):9.2f} ms   {verdict}", flush=True)


def largest_allocation(step: Step) -> int:
    """The size in bytes of the largest allocation that torch makes in one step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return max(max(item.self_cpu_memory_usage, item.self_device_memory_usage) for item in profile.events())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=6, help="for each comparison")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    random.seed(0)
    for name in options.models:
        model, batch = build(name)
        model.to(options.device)
        batch = {key: item.to(options.device) for key, item in batch.items()}
        sizes = [param.numel() for param in model.parameters()]
        print(f"{name} on {options.device}: {sum(sizes):,} parameters in {len(sizes)} tensors")
        for part in options.parts:
            steps = PARTS[part](model, batch)
            for threads in options.threads:
                torch.set_num_threads(threads)
                compare(f"{part}, threads={threads}", steps, options.seconds, options.device)
            if part == "update":
                largest = (f"{who} {largest_allocation(steps[who]):,} B" for who in UPDATES)
                print("  largest allocation:", "; ".join(largest))
            del steps


if __name__ == "__main__":
    main()
