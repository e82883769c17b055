"""16-bit weights and compact state, against torch's optimizers in fp32 and fp64."""

import copy
import pickle

import pytest
import torch
from torch import nn

from raywake import EMA, InputError, optim
from raywake.optim.kernels import cpu, formats, selfcheck
from raywake.optim.kernels.table import Algorithm

STATES = ["fp32", "bf16", "int8"]
HALVES = [torch.bfloat16, torch.float16]
SHAPES = [(1,), (), (7, 9), (4, 3, 5, 5), (16_385,), (0, 3)]


@pytest.fixture
def c_kernel(need):
    need(cpu.library(), "the C kernel is not built: install a C compiler, then Raywake again")


def new_model(dtype, shapes=SHAPES):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)
    return model.to(memory_format=torch.channels_last)


def take_steps(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for param in model:
            param.grad = (0.3 + torch.randn(param.shape)).bfloat16().to(param.dtype)
        optimizer.step()


def everything(model, optimizer, ema):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], ema.state_dict()["weights"]])


@pytest.mark.parametrize("algorithm", Algorithm)
def test_the_c_kernel_matches_the_reference_in_every_format(c_kernel, algorithm):
    selfcheck.check(cpu.CpuKernel, torch.device("cpu"), 2, algorithm, is_plain=False)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("name", "settings"), [("AdamW", {"weight_decay": 0}), ("SGD", {})])
def test_ten_thousand_small_updates_land_where_fp32_does(c_kernel, name, settings, dtype, state):
    torch.manual_seed(0)
    model = nn.ParameterList([(1 + 0.05 * torch.randn(2048)).to(dtype)])
    wide, start = copy.deepcopy(model).float(), model[0].detach().float()
    ema, wide_ema = EMA(model, 0.999), EMA(wide, 0.999)
    ours = getattr(optim, name)(model.parameters(), 1e-5, **settings, ema=ema, state=state)
    theirs = getattr(torch.optim, name)(wide.parameters(), 1e-5, **settings)
    grads = (torch.randn(2048).sign() + 0.3 * torch.randn(101, 2048)).to(dtype)
    for step in range(10_000):
        model[0].grad, wide[0].grad = grads[step % 101], grads[step % 101].float()
        ours.step()
        theirs.step()
        wide_ema.update()
    assert (wide[0] - start).abs().min() > 0.08
    # Rounded moments change each step's size a little, which fp16's finer weights can show.
    rounding = torch.finfo(torch.bfloat16 if state != "fp32" and name == "AdamW" else dtype).eps
    torch.testing.assert_close(model[0].float(), wide[0], rtol=rounding, atol=0)
    tolerance = 1e-4 if state == "fp32" else rounding
    torch.testing.assert_close(ema.weights()["0"], wide_ema.weights()["0"], rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("route", ["fused", "update", "another optimizer"])
def test_the_average_is_of_the_unrounded_weight(kernel, dtype, route):
    model = nn.ParameterList([torch.ones(5, dtype=dtype), torch.ones(5, dtype=dtype)])
    ema = EMA(model, 0.5)
    first = optim.SGD([model[0]], 1e-4, ema=ema if route == "fused" else None)
    last = optim.SGD([model[1]], ema=ema if route == "another optimizer" else None)
    model[0].grad = torch.ones_like(model[0])
    first.step()
    last.step()
    if route == "update":
        ema.update()
    assert torch.equal(model[0], torch.ones_like(model[0]))
    torch.testing.assert_close(ema.weights()["0"], torch.full([5], 1 - 5e-5), rtol=0, atol=2e-7)


@pytest.mark.parametrize("state", ["bf16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_compact_state_follows_torch_closely(kernel, name, settings, dtype, state):
    model = new_model(dtype)
    exact = copy.deepcopy(model).double()
    ema, exact_ema, start = EMA(model, 0.5), EMA(exact, 0.5), copy.deepcopy(exact.state_dict())
    take_steps(
        model, getattr(optim, name)(model.parameters(), 0.01, **settings, ema=ema, state=state), range(6)
    )
    theirs = getattr(torch.optim, name)(exact.parameters(), 0.01, **settings)
    for step in range(6):
        take_steps(exact, theirs, [step])
        exact_ema.update()
    for key in "2", "3", "4":
        found, wanted = ema.weights()[key] - start[key], exact_ema.weights()[key] - start[key]
        assert (found - wanted).norm() < (0.06 if state == "int8" else 0.005) * wanted.norm()


def test_neighbours_of_a_huge_gradient_keep_their_rate(c_kernel):
    model = nn.ParameterList([torch.zeros(100, 32)])
    exact = copy.deepcopy(model)
    ours, theirs = optim.AdamW(model.parameters(), state="int8"), torch.optim.AdamW(exact.parameters())
    torch.manual_seed(0)
    for step in range(1000):
        grad = (1 + torch.randn(100, 32)) * torch.tensor([1000.0] + [1] * 31)
        model[0].grad = exact[0].grad = grad * (step % 10 == 0) if step > 500 else grad
        ours.step()
        theirs.step()
    assert (model[0] / exact[0]).mean().item() == pytest.approx(1, abs=0.01)
    assert (model[0] / exact[0] - 1).abs().max() < 0.3


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_a_resume_is_exact_and_threads_play_no_part(kernel, dtype, state):
    def build():
        model = new_model(dtype, [*SHAPES, (70_000,)] if kernel == "c" else SHAPES)
        ema = EMA(model, 0.9)
        return model, optim.AdamW(model.parameters(), 0.01, max_grad_norm=1, ema=ema, state=state), ema

    straight, resumed = build(), build()
    take_steps(*straight[:2], range(2))
    for source, target in zip(straight, resumed, strict=True):
        target.load_state_dict(source.state_dict())
    others = [resumed]
    if kernel != "gpu":  # the shadow GPU's tensors would be unpickled on the host, for another kernel
        others.append(pickle.loads(pickle.dumps(straight)))
    for threads, parts in enumerate([straight, *others], 1):
        torch.set_num_threads(threads)
        take_steps(*parts[:2], range(2, 4))
    for parts in others:
        torch.testing.assert_close(everything(*parts), everything(*straight), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"), [("fp32", "int8"), ("int8", "fp32"), ("bf16", "int8"), ("int8", "bf16")]
)
def test_a_state_loads_into_another_format(before, after):
    model = new_model(torch.bfloat16, [(1000,)])
    first, second = (optim.AdamW(model.parameters(), state=state) for state in (before, after))
    take_steps(model, first, range(3))
    second.load_state_dict(first.state_dict())
    old, new = (optimizer.state_dict()["state"][0] for optimizer in (first, second))
    for key in "exp_avg", "exp_avg_sq":
        torch.testing.assert_close(new[key].float(), old[key].float(), rtol=1 / 16, atol=1e-4)
    whole = [formats.joined(model[0].detach(), state["remainder"]) for state in (old, new)]
    torch.testing.assert_close(*whole, rtol=2**-15, atol=0)
    assert not torch.equal(whole[1], model[0].float())


def test_bf16_weights_with_int8_state_hold_at_most_ten_and_a_half_bytes():
    model = new_model(torch.bfloat16, [(512, 512)])
    with torch.profiler.profile(profile_memory=True) as profile:
        own = copy.deepcopy(model)
        optimizer = optim.AdamW(own.parameters(), max_grad_norm=1, ema=EMA(own), state="int8")
        take_steps(own, optimizer, range(2))
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    assert 10 <= held / 512**2 <= 10.5


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("dtype", HALVES)
def test_weights_that_are_zeroed_from_outside_stay_zero(kernel, dtype, state):
    model = new_model(dtype, [(64,)])
    optimizer = optim.SGD(model.parameters(), 1e-3, state=state)
    take_steps(model, optimizer, [0])
    model[0].data.zero_()
    model[0].grad.zero_()
    optimizer.step()
    assert not model[0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compact_average_serves_as_a_teacher_and_can_be_applied(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(dtype)
    ema = EMA(model, 0.5)
    teacher = ema.module
    optimizer = optim.AdamW(model.parameters(), 0.1, ema=ema, state="int8")
    for _ in range(3):
        model(torch.randn(8, 4, dtype=dtype)).pow(3).sum().backward()
        optimizer.step()
    wanted = {key: item.to(model.state_dict()[key].dtype) for key, item in ema.weights().items()}
    assert not torch.equal(wanted["0.weight"], model[0].weight)
    exactly = {"rtol": 0, "atol": 0} if dtype == torch.float32 else {}
    torch.testing.assert_close(dict(teacher.state_dict()), wanted, **exactly)
    with ema.applied():
        torch.testing.assert_close(dict(model.state_dict()), wanted, rtol=0, atol=0)


def test_an_unknown_state_is_refused():
    with pytest.raises(InputError, match="state must be 'fp32', 'bf16' or 'int8'"):
        optim.AdamW([nn.Parameter(torch.ones(1))], state="fp8")
