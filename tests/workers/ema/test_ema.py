import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from raywake import EMA, InputError, RaywakeError
from raywake.ema.decay import Decay, gamma_of
from raywake.optim import SGD, AdamW

pytestmark = pytest.mark.usefixtures("kernel")
EXACT = {"rtol": 0, "atol": 0}


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(16, 4) + 5).square().mean().backward()
    optimizer.step()


@torch.no_grad()
def shift(model, amount=1.0):
    for param in model.parameters():
        param += amount


def test_starts_equal_and_matches_torchs_averaged_model():
    model = network()
    ema = EMA(model, decay=0.9)
    torch.testing.assert_close(ema.weights(), model.state_dict(), **EXACT)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    theirs.update_parameters(model)
    optimizer = torch.optim.RMSprop(model.parameters())
    for _ in range(10):
        train_step(model, optimizer)
        ema.update()
        theirs.update_parameters(model)
    expected = theirs.module.state_dict() | {"1.num_batches_tracked": torch.tensor(10)}
    torch.testing.assert_close(ema.weights(), expected)


@pytest.mark.parametrize("decay", [-0.1, 1.01, float("nan")])
def test_decay_out_of_range(decay):
    with pytest.raises(ValueError, match="between 0 and 1"):
        EMA(network(), decay)


def test_decay_0_copies_and_decay_1_stands_still():
    model = network()
    start = copy.deepcopy(model.state_dict())
    copying, still = EMA(model, 0), EMA(model, 1)
    train_step(model, AdamW(model.parameters(), lr=10, ema=[copying, still]))
    torch.testing.assert_close(copying.weights(), model.state_dict(), **EXACT)
    torch.testing.assert_close(still.weights(), start, **EXACT)


def test_never_two_updates_a_step():
    model = network()
    ema = EMA(model)
    AdamW(model.parameters(), ema=ema)
    with pytest.raises(RaywakeError, match="belongs to an optimizer"):
        ema.update()


def test_applied_is_undone_exactly_even_by_an_exception():
    model = network()
    ema = EMA(model, 0.9)
    optimizer = AdamW(model.parameters(), lr=0.1, ema=ema)
    for _ in range(3):
        train_step(model, optimizer)
    base, average = copy.deepcopy(model.state_dict()), ema.weights()

    def misuse():
        with ema.applied():
            torch.testing.assert_close(model.state_dict(), average, **EXACT)
            train_step(model, optimizer)  # its forward pass changes the BatchNorm buffers

    with pytest.raises(RaywakeError, match=r"leave ema\.applied"):
        misuse()
    torch.testing.assert_close([model.state_dict(), ema.weights()], [base, average], **EXACT)
    assert not torch.equal(base["1.running_mean"], average["1.running_mean"])


def test_an_average_of_bf16_weights_moves():
    model = nn.ParameterList([torch.ones(100, dtype=torch.bfloat16)])
    ema = EMA(model, 0.9999)
    shift(model, 0.5)
    for _ in range(1000):
        ema.update()
    assert ema.weights()["0"].tolist() == pytest.approx([1.5 - 0.5 * 0.9999**1000] * 100, abs=2e-5)


@pytest.mark.parametrize("buffers", ["average", "copy"])
def test_buffers_follow_the_live_ones(buffers):
    model = network()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    ema = EMA(model, 0.8, buffers=buffers)
    optimizer = AdamW(model.parameters(), lr=1e-4, ema=ema)
    for _ in range(60):
        model.flags = ~model.flags  # a new tensor each time
        train_step(model, optimizer)
    average, live = ema.weights(), model.state_dict()
    assert list(average) == list(live)
    assert live["1.running_mean"].abs().max() > 1
    torch.testing.assert_close(average, live, rtol=0.1, atol=0.1)
    assert torch.equal(average["1.running_mean"], live["1.running_mean"]) == (buffers == "copy")
    assert not torch.equal(average["0.weight"], live["0.weight"])
    assert average["1.num_batches_tracked"] == 60


def test_tied_weights_move_once_and_frozen_ones_are_kept():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    start = copy.deepcopy(model.state_dict())
    whole, lean = EMA(model, 0.75), EMA(model, 0.75, skip_frozen=True)
    shift(model)
    whole.update()
    lean.update()
    expected = {name: value + 0.25 for name, value in start.items()}
    torch.testing.assert_close(whole.weights(), expected)
    torch.testing.assert_close(lean.weights(), expected | {"0.bias": start["0.bias"] + 1})


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.__setitem__(0, copy.deepcopy(model[0])),
        lambda model: model.__setitem__(0, torch.compile(model[0], backend="eager")),
    ],
)
def test_follows_a_model_that_was_moved_or_reloaded(change):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    start = copy.deepcopy(model[0].weight.detach())
    ema = EMA(model, 0.5)
    shift(model)
    ema.update()
    change(model)
    shift(model)
    ema.update()
    torch.testing.assert_close(ema.weights()["0.weight"].float(), start + 1.25)


def test_resumes_in_the_middle_of_a_warm_up():
    model = network()
    ema = EMA(model, 0.99, warmup="ratio")
    for step in range(10):
        if step == 5:
            resumed = EMA(model, 0.99, warmup="ratio")
            resumed.load_state_dict(ema.state_dict())
        shift(model)
        ema.update()
        if step >= 5:
            resumed.update()
    torch.testing.assert_close(resumed.state_dict(), ema.state_dict(), **EXACT)
    with pytest.raises(InputError, match="nothing for weight"):
        EMA(nn.Linear(2, 2)).load_state_dict(ema.state_dict())


def test_reset_starts_from_the_present_weights():
    model = network()
    ema = EMA(model, 0.9)
    shift(model)
    ema.update()
    ema.reset()
    assert ema.step == 0
    torch.testing.assert_close(ema.weights(), model.state_dict(), **EXACT)


# Reference values from the formulas of TensorFlow, timm and Karras et al., worked out in float64.
@pytest.mark.parametrize(
    ("settings", "decays"),
    [
        (
            {"decay": 0.9999, "warmup": "ratio"},
            {1: 0.1, 2: 0.181818, 10: 0.526316, 1000: 0.991080, 10**6: 0.9999},
        ),
        ({"decay": 0.9999, "warmup": "power"}, {1: 0, 2: 0.370039, 10: 0.784557, 1000: 0.99, 31_623: 0.999}),
        ({"half_life": 500_000, "batch_size": 256}, {1: 0.99964517}),
        ({"decay": 0.999, "every": 8}, {1: 1, 7: 1, 8: 0.99202794, 9: 1, 16: 0.99202794}),
        ({"decay": 0.9, "start_step": 100}, {1: 0, 100: 0, 101: 0.9}),
        ({"decay": 0.9, "start_step": 3, "every": 2}, {3: 0, 4: 1, 5: 0.81}),
        ({"sigma_rel": 0.05}, {1: 0, 100: 0.8347469683, 1000: 0.9821795063}),
        ({"sigma_rel": 0.10}, {1: 0, 100: 0.9233272423, 1000: 0.9920902726}),
        ({"sigma_rel": 0.10, "every": 4}, {3: 1, 4: 0, 8: 0.5**7.9372039376}),
    ],
)
def test_decay_schedules(settings, decays):
    schedule = Decay(**settings)
    for step, decay in decays.items():
        assert 1 - schedule.lerp_weight(step) == pytest.approx(decay, abs=1e-6)
        assert float(schedule.lerp_weight(torch.tensor(step).double())) == pytest.approx(
            schedule.lerp_weight(step), abs=1e-12
        )


def test_gamma_of_sigma_rel():
    assert [gamma_of(0.05), gamma_of(0.1)] == pytest.approx([16.9721986023, 6.9372039376], abs=1e-9)
    with pytest.raises(InputError, match=r"at most 0\.2886"):
        gamma_of(0.3)


def test_a_skipped_parameter_is_averaged_once_it_is_unfrozen():
    model = nn.ParameterList([torch.zeros(1)]).requires_grad_(False)
    ema = EMA(model, 0.9, skip_frozen=True)
    optimizer = SGD(model.parameters(), lr=1, ema=ema)
    optimizer.step()
    model.requires_grad_(True)
    model[0].grad = -torch.ones(1)
    for expected in (0.1, 0.29, 0.561):
        optimizer.step()
        assert ema.weights()["0"].item() == pytest.approx(expected)


def test_applied_inside_one_autocast_block():
    model, x = nn.Linear(1, 1), torch.zeros(1, 1)
    nn.init.ones_(model.bias)
    ema = EMA(model)
    shift(model)
    with torch.autocast(x.device.type):
        before = model(x).item()
        with ema.applied():
            inside = model(x).item()
        assert (before, inside, model(x).item()) == (2, 1, 2)


@pytest.mark.parametrize("decay", [0.25, 0.75])
def test_odd_buffers(decay):
    model = nn.Module()
    model.register_buffer("lowest", torch.tensor([torch.inf, 0]))  # as a quantisation observer starts
    model.register_buffer("positions", torch.arange(4).expand(2, -1))
    with torch.inference_mode():
        ema = EMA(model, decay)
    model.lowest.copy_(torch.tensor([3, -torch.inf]))
    ema.update()
    with ema.applied():
        assert model.lowest.tolist() == [3, -torch.inf]
    ema.reset()
    assert model.positions.tolist() == [[0, 1, 2, 3]] * 2


def test_an_ema_is_copied_with_a_model_that_holds_its_optimizer():
    model = network()
    ema = EMA(model, 0.9)
    model.optimizer = AdamW(model.parameters(), ema=ema)
    train_step(model, model.optimizer)
    clone_ema, clone = copy.deepcopy((ema, model))
    train_step(clone, clone.optimizer)
    assert (ema.step, clone_ema.step) == (1, 2)


def test_the_pickled_state_of_an_earlier_release_loads():
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(3)
    state = {
        "_decay": Decay(0.5),
        "_model": model,
        "_copies_buffers": False,
        "_device": None,
        "_step": 7,
        "_applied": False,
        "_averages": {"weight": torch.ones(1, 1)},
        "_binding": None,
        "_alone": None,
        "_owned": False,
        "_skipped": set(),
        "_frozen": [],
    }
    ema = EMA.__new__(EMA)
    ema.__setstate__(state)
    ema.update()
    assert (ema.step, ema.weights()["weight"].item()) == (8, 2)


def test_an_optimizer_refuses_another_kind_of_average():
    model = network()
    with pytest.raises(InputError, match=r"ema takes a raywake\.EMA, or several; got AveragedModel"):
        AdamW(model.parameters(), ema=AveragedModel(model))
