"""`ema.module`, `match` and decay schedules, against deep copies and the published formulas."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from raywake import EMA, InputError
from raywake.ema.average import averaged_tensors
from raywake.ema.decay import Decay
from raywake.optim import AdamW


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.steps = [lambda x: self.first(x), self.last.forward]
        self.first.register_forward_hook(lambda module, inputs, output: output + self.last.bias)

    def forward(self, x):
        self.activation = self.steps[0](x)  # not a leaf, which copy.deepcopy refuses
        return self.steps[1](self.activation)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


class Renormalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 4, max_norm=0.1)

    def forward(self, x):
        return self.table((x[:, 0] > 0).long()) * x


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4))


def pruned():
    return prune.custom_from_mask(nn.Linear(4, 4), "weight", torch.eye(4))


MODELS = {
    "normed": normed,
    "closures": Closures,
    "recurrent": Recurrent,
    "renormalized": Renormalized,
    "pruned": pruned,
    "spectral": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "scripted": lambda: nn.Sequential(torch.jit.script(normed())),
    "bf16": lambda: normed().bfloat16(),
}


def step(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("name", MODELS)
def test_the_module_follows_the_average_and_calling_it_changes_nothing(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    x = torch.randn(6, 4, dtype=next(model.parameters()).dtype)
    ema = EMA(model, 0.5)
    optimizer = AdamW(model.parameters(), 0.1, ema=ema)
    step(model, optimizer, x)
    teacher = ema.module
    assert isinstance(teacher, type(model))
    for _ in range(3):
        step(model, optimizer, x)
        before = ema.weights(), copy.deepcopy(model.state_dict())
        plain = MODELS[name]().eval()
        plain.load_state_dict(before[0])
        output = teacher.eval()(x)
        torch.testing.assert_close(output, plain(x))
        assert not output.requires_grad
        teacher.train()(x)
        torch.testing.assert_close((ema.weights(), model.state_dict()), before, rtol=0, atol=0)
        assert model.training
    assert ema.module is teacher


def test_the_module_copies_no_weight_and_match_keeps_none_of_the_rest():
    model = normed()
    ema = EMA(model, 0.5, match=["0.*", "1.running_mean"])
    _, averages = averaged_tensors(ema)
    assert list(averages) == ["0.weight", "0.bias", "1.running_mean"]
    own = dict(model.named_parameters())
    for name, param in ema.module.named_parameters():
        assert param.data_ptr() == averages.get(name, own[name]).data_ptr()
    first = copy.deepcopy(model.state_dict())
    step(model, AdamW(model.parameters(), 0.1, ema=ema), torch.randn(6, 4))
    expected = {
        name: (first[name] + now) / 2 if name in averages else now for name, now in model.state_dict().items()
    }
    for found in (
        ema.weights(),
        ema.module.state_dict(),
        pickle.loads(pickle.dumps(ema)).module.state_dict(),
    ):
        torch.testing.assert_close(dict(found), expected)


def test_the_module_follows_a_model_that_is_cast_reloaded_or_given_another_layer():
    model, x = normed().eval(), torch.randn(3, 4).double()
    ema = EMA(model, 0.0)
    teacher = ema.module
    model.double().load_state_dict(normed().double().state_dict(), assign=True)
    ema.update()
    torch.testing.assert_close(teacher(x), model(x))
    model[3] = nn.Linear(4, 2).double()
    ema.update()
    torch.testing.assert_close(ema.module(x), model(x))


@pytest.mark.slow
def test_the_module_of_a_compiled_model_is_the_plain_one():
    model = torch.compile(normed(), backend="eager")
    assert type(EMA(model).module) is nn.Sequential


@pytest.mark.parametrize("final", [None, 0.9])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_decay_schedule_is_the_published_one(schedule, final):
    end, steps = final or 1.0, np.arange(1, 13, dtype=np.float64)
    done = [min(step - 1, 10) / 10 for step in steps]
    if schedule == "cosine":
        expected = [end - (end - 0.6) * (1 + math.cos(math.pi * share)) / 2 for share in done]
    else:
        expected = [0.6 + (end - 0.6) * share for share in done]
    decay = Decay(0.6, schedule=schedule, final_decay=final, schedule_steps=10)
    for given in (steps, torch.from_numpy(steps)):
        assert (1 - decay.lerp_weight(given)).tolist() == pytest.approx(expected, abs=1e-12)
    model = nn.Linear(1, 1, bias=False)
    ema, average = (
        EMA(model, 0.6, schedule=schedule, final_decay=final, schedule_steps=10),
        model.weight.item(),
    )
    for beta in expected:
        model.weight.data += 1
        ema.update()
        average = beta * average + (1 - beta) * model.weight.item()
    assert ema.module.weight.item() == pytest.approx(average, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"match": "9.*"}, r"no parameter or buffer matches 9\.\*"),
        ({"schedule": "cosine"}, "needs schedule_steps"),
        ({"final_decay": 1.0}, "final_decay needs schedule"),
        ({"schedule": "linear", "schedule_steps": 5, "sigma_rel": 0.1}, "schedule of its own"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        EMA(normed(), **arguments)
