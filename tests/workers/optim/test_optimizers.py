"""The fused update against torch's own optimizers, run in fp64."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from raywake import EMA, InputError, RaywakeError, optim
from raywake.optim.schedules import Schedule

pytestmark = pytest.mark.usefixtures("kernel")

SHAPES = [(1,), (), (7, 9), (16_384,), (16_385,), (300, 301), (0, 3)]
CASES = [
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "betas": (0.3, 0.9), "eps": 1e-3}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True, "foreach": False}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
]


def tensors(shapes=SHAPES, dtype=torch.float32):
    return nn.ParameterList(nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes)


def two_groups(model):
    params = list(model.parameters())
    return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.003, "weight_decay": 0.0}]


def give_gradients(*models, skip=()):
    for index, params in enumerate(zip(*(model.parameters() for model in models), strict=True)):
        grad = torch.randn_like(params[0])
        for param in params:
            param.grad = None if index in skip else torch.empty_like(param).copy_(grad)


def assert_near(ours, theirs, atol=2e-6):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a.detach().to(b.dtype), b.detach(), rtol=1e-5, atol=atol)


@pytest.mark.parametrize("max_norm", [None, 0.5, 1e9])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_matches_torch_with_clipping_and_two_averages(name, settings, max_norm):
    model = tensors()
    clone = copy.deepcopy(model).double()
    decays = [0.9, 0.25]
    emas = [EMA(model, decay) for decay in decays]
    averages = [[param.detach().clone() for param in clone] for _ in decays]
    ours = getattr(optim, name)(two_groups(model), **settings, max_grad_norm=max_norm, ema=emas)
    theirs = getattr(torch.optim, name)(two_groups(clone), **settings)
    for step in range(8):
        give_gradients(model, clone, skip={2} if step in (0, 1, 4) else ())
        before = model[5].grad.clone()
        ours.step()
        assert torch.equal(model[5].grad, before)
        if max_norm:
            norm = nn.utils.clip_grad_norm_(clone.parameters(), max_norm)
            assert float(ours.grad_norm) == pytest.approx(float(norm), rel=1e-6)
        theirs.step()
        for decay, average in zip(decays, averages, strict=True):
            average[:] = [decay * e + (1 - decay) * w.detach() for e, w in zip(average, clone, strict=True)]
    assert_near(model, clone)
    for ema, average in zip(emas, averages, strict=True):
        assert_near(ema.weights().values(), average)


def test_norm_of_a_large_tensor_matches_fp64():
    model = tensors([(6_000_000,)])
    model[0].grad = torch.rand_like(model[0]) + 1
    optimizer = optim.SGD(model.parameters(), max_grad_norm=1)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(float(model[0].grad.double().norm()), rel=1e-6)


def test_results_do_not_depend_on_the_thread_count():
    results = []
    for threads in (1, 2, 5):
        torch.manual_seed(1)
        model = tensors()
        ema = EMA(model, 0.9)
        optimizer = optim.AdamW(model.parameters(), max_grad_norm=0.1, ema=ema)
        for _ in range(3):
            torch.set_num_threads(1)
            give_gradients(model)
            torch.set_num_threads(threads)
            optimizer.step()
        results.append([optimizer.grad_norm, *model, *ema.weights().values()])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_parameters_follow_fp32_ones(dtype):
    model = tensors([(5000,)], dtype)
    clone = copy.deepcopy(model).float()
    ema = EMA(model, 0.9)
    ours = optim.AdamW(model.parameters(), lr=0.05, ema=ema)
    theirs = torch.optim.AdamW(clone.parameters(), lr=0.05)
    average = clone[0].detach().double()
    for _ in range(5):
        give_gradients(model, clone)
        ours.step()
        theirs.step()
        assert (model[0] != clone[0].to(dtype)).float().mean() < 0.01  # ties may round the other way
        assert_near([model[0]], [clone[0]], atol=0.04)
        average = 0.9 * average + 0.1 * clone[0].detach().double()
    assert ema.weights()["0"].dtype == ours.state[model[0]]["exp_avg_sq"].dtype == torch.float32
    assert_near(ema.weights().values(), [average])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_converts_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite() & ((values == 0) | (values.float().abs() > 1e-30))]
    model = nn.ParameterList([values.clone()])
    model[0].grad = values[torch.randperm(len(values))]
    ema = EMA(model, 0.0)
    optim.SGD(model.parameters(), lr=0.5, ema=ema).step()
    exact = values.float() - 0.5 * model[0].grad.float()
    is_usual = exact.to(dtype).isfinite()
    errors = [(rounded - exact).abs() for rounded in (model[0], exact.to(dtype))]
    torch.testing.assert_close(*errors, rtol=0, atol=0, equal_nan=True)  # a tie may fall either way
    assert torch.equal(ema.weights()["0"][is_usual], exact[is_usual])


def test_any_layout_and_type():
    def build():
        torch.manual_seed(2)
        shapes = (6, 5, 3, 3), (6, 5, 1, 1)
        last = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes]
        odd = [torch.randn(8, 9).T, torch.randn(8, 9)[:, ::2], torch.randn(11)[1:]]
        return nn.ParameterList([*last, *odd, torch.randn(5).double(), torch.randn(5, dtype=torch.cfloat)])

    model, clone = build(), build()
    ema = EMA(model, 0.0)
    ours = optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=1, ema=ema)
    theirs = torch.optim.AdamW(clone.parameters(), lr=0.01)
    for step in range(4):
        give_gradients(model, clone)
        if step % 2:  # laid out unlike the parameters
            for param in model:
                param.grad = param.grad.contiguous()
        ours.step()
        nn.utils.clip_grad_norm_(clone.parameters(), 1)
        theirs.step()
    assert_near(model, clone)
    assert_near(ema.weights().values(), clone)


def test_follows_parameters_state_and_groups_that_change():
    model, clone = (nn.Conv2d(3, 4, 3) for _ in range(2))
    clone.load_state_dict(model.state_dict())
    ema = EMA(model, 0.0)
    ours = optim.AdamW([model.weight], lr=0.01, ema=ema)
    theirs = torch.optim.AdamW([clone.weight], lr=0.01)
    changes = [
        lambda net, _: None,
        lambda net, _: setattr(net.weight, "data", net.weight.data * 2),
        lambda net, optimizer: optimizer.add_param_group({"params": [net.bias], "lr": 0.1}),
        lambda net, optimizer: optimizer.state[net.weight].update(exp_avg=torch.ones_like(net.weight)),
        lambda net, optimizer: setattr(
            optimizer.state[net.weight]["exp_avg"], "data", -torch.ones(4, 3, 3, 3)
        ),
        lambda net, _: setattr(net.weight, "data", net.weight.data.transpose(2, 3)),  # at the same address
        lambda net, _: net.to(memory_format=torch.channels_last),
        lambda net, optimizer: optimizer.state.clear(),
    ]
    for change in changes:
        change(model, ours)
        change(clone, theirs)
        give_gradients(model, clone)
        ours.step()
        theirs.step()
        assert_near(model.parameters(), clone.parameters())
        assert_near(ema.weights().values(), clone.parameters())


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_state_dict_interchanges_with_torch(name, settings, ours_first):
    model = tensors(SHAPES[:3])
    clone = copy.deepcopy(model)
    first, second = (optim, torch.optim) if ours_first else (torch.optim, optim)
    optimizer = getattr(first, name)(two_groups(model), **settings)
    straight = getattr(torch.optim, name)(two_groups(clone), **settings)
    for step in range(6):
        if step == 3:
            state, optimizer = optimizer.state_dict(), getattr(second, name)(two_groups(model))
            optimizer.load_state_dict(state)
        give_gradients(model, clone)
        optimizer.step()
        straight.step()
    assert_near(model, clone)


def test_loading_keeps_the_fp32_moments_of_half_parameters():
    model = tensors([(100,)], torch.bfloat16)
    first, second = optim.AdamW(model.parameters()), optim.AdamW(model.parameters())
    give_gradients(model)
    first.step()
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.state[model[0]], first.state[model[0]], rtol=0, atol=0)


def test_a_copy_is_independent():
    model = tensors(SHAPES[:3])
    ema = EMA(model, 0.5)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, ema=ema)
    give_gradients(model)
    optimizer.step()
    clone, clone_ema, clone_optimizer = copy.deepcopy((model, ema, optimizer))
    give_gradients(model, clone)
    optimizer.step()
    clone_optimizer.step()
    assert ema.step == clone_ema.step == 2
    torch.testing.assert_close(ema.weights(), clone_ema.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_and_lr_scheduler(unscale_first):
    model = nn.Linear(4, 3)
    clone = copy.deepcopy(model)
    ema = EMA(model, 0.5)
    ours = optim.AdamW(model.parameters(), lr=0.1, max_grad_norm=0.5, ema=ema)
    theirs = torch.optim.AdamW(clone.parameters(), lr=0.1)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(item, 0.1, total_steps=10) for item in (ours, theirs)]
    scalers = [
        torch.amp.GradScaler(model.weight.device.type, init_scale=1024, growth_interval=2) for _ in range(2)
    ]
    for step in range(7):
        x = torch.randn(5, 4) * (torch.inf if step == 3 else 1)
        before = ema.weights()
        for net, optimizer, scaler, scheduler in zip(
            (model, clone), (ours, theirs), scalers, schedulers, strict=True
        ):
            optimizer.zero_grad()
            scaler.scale(net(x).square().mean()).backward()
            if optimizer is theirs or unscale_first:
                scaler.unscale_(optimizer)
            if optimizer is theirs:
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert torch.equal(before["weight"], ema.weights()["weight"]) == (step == 3) == bool(ours.skipped)
    assert ema.step == 6
    assert scalers[0].get_scale() == scalers[1].get_scale()
    assert_near(model.parameters(), clone.parameters())


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("skip", [True, False])
def test_a_gradient_that_is_not_finite_is_skipped_only_on_request(bad, skip):
    model = tensors(SHAPES[:3])
    before = copy.deepcopy(model.state_dict())
    ema = EMA(model, 0.5)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, ema=ema, skip_nonfinite=skip)
    give_gradients(model)
    model[2].grad[3, 3] = bad
    optimizer.step()
    if skip:
        torch.testing.assert_close([model.state_dict(), ema.weights()], [before, before], rtol=0, atol=0)
        assert ema.step == optimizer.state[model[0]]["step"] == 0
    else:
        assert model[2].isnan().any()


def test_a_step_allocates_nothing_the_size_of_a_parameter(kernel):
    model = tensors([(200, 200), (40_000,)])
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, ema=[EMA(model), EMA(model, sigma_rel=0.1)])
    alone = EMA(model)
    for _ in range(2):  # the first makes the state
        give_gradients(model)
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
            alone.update()
    largest = max(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()
    )
    assert (largest >= model[0].nbytes) == (kernel == "reference")


def test_an_average_in_host_memory_matches_one_beside_the_weights():
    model = tensors(SHAPES[:4])
    near, far = EMA(model, 0.9, warmup="ratio"), EMA(model, 0.9, warmup="ratio", device="cpu")
    optimizer = optim.AdamW(model.parameters(), lr=0.1, ema=[far, near])
    for _ in range(3):
        give_gradients(model)
        optimizer.step()
    assert all(value.is_cpu for value in far.weights().values())
    with far.applied():
        assert_near(model, near.weights().values())


def test_hooks_closures_and_the_profiler_work_as_with_torch():
    model, calls = tensors([(3,)]), []
    optimizer = optim.SGD(model.parameters(), lr=1)
    registers = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*registers, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: calls.append(1)):
            optimizer.step()
    assert len(calls) == 4
    before = model[0].detach().clone()
    with torch.profiler.profile() as profile:
        assert optimizer.step(lambda: model[0].sum().backward() or "loss") == "loss"
    assert_near(model, [before - 1])
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}


def test_autograd_sees_the_update():
    model = nn.Linear(2, 2)
    stale = model(torch.ones(2, requires_grad=True)).sum()
    give_gradients(model)
    optim.AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_refusals():
    model = nn.Embedding(5, 2, sparse=True)
    for settings in ({"lr": -1}, {"betas": (0.9, 1.0)}, {"max_grad_norm": 0}, {"amsgrad": True}):
        with pytest.raises(InputError, match=next(iter(settings))):
            optim.AdamW(model.parameters(), **settings)
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(InputError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters(), amsgrad=True).state_dict())
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RaywakeError, match="sparse=False"):
        optimizer.step()


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        (Schedule("constant", 20, 4), lambda s, o: s.ConstantLR(o, 1.0)),
        (Schedule("linear", 20, 4), lambda s, o: s.LinearLR(o, 1.0, 0.0, 16)),
        (Schedule("cosine", 20, 4, final_factor=0.1), lambda s, o: s.CosineAnnealingLR(o, 16, 0.1)),
        (
            Schedule("piecewise", 20, 4, milestones=(9, 14), factor=0.3),
            lambda s, o: s.MultiStepLR(o, [5, 10], 0.3),
        ),
    ],
)
def test_schedules_match_torch_after_a_linear_warm_up(schedule, make):
    optimizer = torch.optim.SGD(tensors([(1,)]).parameters(), lr=1.0)
    scheduler, expected = make(torch.optim.lr_scheduler, optimizer), [0.25, 0.5, 0.75, 1.0]
    for _ in range(16):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [schedule(step) for step in range(20)] == pytest.approx(expected)
