"""Several optimizers, in phases or on one loss, against plain torch loops."""

import copy

import pytest
import torch
from torch import nn

import method_tasks
from harness import assert_same_weights, column, make_job, train, weights
from raywake import InputError
from raywake.data import Loader
from raywake_service.config.redaction import redacted_config
from reference import CLOSE
from shadow import GPU

STEPS = 6
slow = pytest.mark.slow
GAN = "method_tasks:Adversarial"
CRITIC = "optim.phases.critic={match: 'critic.*', lr: 0.02, betas: [0.5, 0.9], max_grad_norm: 0.1}"
GENERATOR = "optim.phases.generator={match: 'generator.*', name: sgd, momentum: 0.9, warmup: 4}"
PENALTY = "optim.phases.penalty={match: 'critic.*', name: torch.optim.RMSprop, every: 4}"
PHASES = CRITIC, GENERATOR, "ema.match=generator.*"


def gan_by_hand(kind=method_tasks.Adversarial, every=1, penalty=False):
    task = kind()
    model, loader = task.build_model(), Loader(task.dataset("train"), 8)
    critic, generator = (list(model[name].parameters()) for name in ("critic", "generator"))
    sgd = torch.optim.SGD(generator, 0.01, momentum=0.9)
    phases = [("critic", critic, torch.optim.AdamW(critic, 0.02, (0.5, 0.9)), 0.1, 1)]
    phases += [("generator", generator, sgd, 1.0, every)]
    phases += [("penalty", critic, torch.optim.RMSprop(critic, 0.01), 1.0, 4)] if penalty else []
    average, losses = copy.deepcopy(model.state_dict()), {name: [] for name, *_ in phases}
    for step in range(STEPS):
        batch = next(iter(loader))
        sgd.param_groups[0]["lr"] = 0.01 * min(1, (step + 1) / 4)
        for name, params, optimizer, most, interval in phases:
            if step % interval:
                losses[name].append(losses[name][-1])
                continue
            task.context.step, task.context.phase = step, name
            model.zero_grad()
            loss = task.loss(model, copy.deepcopy(batch))
            losses[name].append(loss.item())
            if loss.requires_grad:
                loss.backward()
                nn.utils.clip_grad_norm_(params, most)
                optimizer.step()
        for key, now in model.state_dict().items():
            average[key] = 0.8 * average[key] + 0.2 * now if key.startswith("generator.") else now
    return [dict(model.state_dict()), dict(average)], losses


def assert_trained_as(run, expected):
    states, losses = expected
    torch.testing.assert_close([weights(run), weights(run, "ema")], states, **CLOSE)
    for phase, values in losses.items():
        assert list(column(run, f"train/{phase}/loss").values()) == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize(
    ("workers", "key"),
    [
        (1, "train.micro_batch_size=3"),
        pytest.param(2, "train.micro_batch_size=3", marks=slow),
        pytest.param(3, "workers.bucket_size=100", marks=slow),
        pytest.param(2, "workers.strategy=zero", marks=slow),
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_phases_train_as_by_hand_and_resume(tmp_path, workers, key, is_lazy):
    keys = GAN, *PHASES, key, *([PENALTY, "optim.phases.generator.every=2"] if is_lazy else [])
    run = train(tmp_path / "a", *keys, workers=workers)
    assert_trained_as(run, gan_by_hand(every=1 + is_lazy, penalty=is_lazy))
    train(tmp_path / "b", *keys, workers=workers, stop_at=1)
    resumed = train(tmp_path / "b", *keys, workers=workers)
    assert_same_weights(resumed, run)
    assert column(resumed, "train/generator/loss") == column(run, "train/generator/loss")


@pytest.mark.parametrize(
    ("name", "workers", "key"),
    [
        ("CheckpointedGenerator", 1, "run.seed=0"),
        ("LateCritic", 1, "run.seed=0"),
        pytest.param("LateCritic", 2, "workers.bucket_size=100", marks=slow),
        pytest.param("NormedCritic", 2, "workers.sync_batchnorm=true", marks=slow),
    ],
)
def test_unusual_phases_train_as_by_hand(tmp_path, name, workers, key):
    run = train(tmp_path, f"method_tasks:{name}", *PHASES, key, workers=workers)
    assert_trained_as(run, gan_by_hand(getattr(method_tasks, name)))
    assert run.notes.count("phase critic gave none of its parameters a gradient") == (name == "LateCritic")


def test_the_average_moves_in_steps_in_which_the_last_phase_rests(tmp_path):
    assert_trained_as(train(tmp_path, GAN, *PHASES, "optim.phases.generator.every=3"), gan_by_hand(every=3))


def test_a_phase_that_is_never_finite_fails_the_run_however_seldom_it_runs(tmp_path):
    keys = *PHASES, PENALTY, "train.max_steps=20", "train.max_nonfinite_steps=3"
    with pytest.raises(RuntimeError, match=r"phase penalty was non-finite .* 3 steps up to step 9"):
        train(tmp_path, "method_tasks:BrokenPenalty", *keys)


def test_another_run_goes_on_from_a_run_with_phases(tmp_path):
    first = train(tmp_path / "a", GAN, *PHASES, "train.max_steps=3")
    assert_trained_as(
        train(tmp_path / "b", GAN, *PHASES, f"init.checkpoint={first.path}"), (gan_by_hand()[0], {})
    )
    with pytest.raises(InputError, match="not those of init"):
        train(tmp_path / "c", GAN, f"init.checkpoint={first.path}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((CRITIC,), r"no phase matches generator\.0\.weight"),
        ((*PHASES, "optim.phases.critic.match=crit.*"), r"phases.critic.match: .* Did you mean critic\.\*"),
        ((*PHASES, "optim.phases.critic.learning_rate=1"), r"optim\.phases\.critic\.learning_rate: unknown"),
        ((*PHASES, "workers.strategy=fsdp"), "cannot run optim.phases"),
        ((CRITIC, "optim.phases.critic.every=2"), "some steps would train nothing"),
        (("optim.name=muon", "workers.strategy=zero"), "may not suit muon"),
        (("optim.groups=[{match: '*', momentum: 0.9}]",), "names no optimizer has no momentum"),
        (("optim.groups=[{match: '*.bias', name: muon}]",), "muon takes matrices"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, GAN, *keys)


@pytest.mark.parametrize(
    "changed",
    [
        (GENERATOR, CRITIC),
        (CRITIC, GENERATOR, "optim.phases.critic.name=adam"),
        (CRITIC, GENERATOR, "optim.phases.critic.groups=[{match: '*.bias', name: sgd}]"),
    ],
)
def test_a_resume_keeps_each_parameters_optimizer(tmp_path, changed):
    train(tmp_path, GAN, CRITIC, GENERATOR, stop_at=1)
    with pytest.raises(InputError, match="when the run was started"):
        train(tmp_path, GAN, *changed)


def test_a_phases_secrets_are_not_stored(tmp_path):
    secret = "args: {api_key: not-to-be-seen}"
    keys = (
        f"optim.phases.a={{match: '*', name: a.B, {secret}, groups: [{{match: '*', name: a.B, {secret}}}]}}"
    )
    assert "not-to-be-seen" not in str(redacted_config(make_job(tmp_path, GAN, keys).config))


def on_one_loss(choose):
    """`choose` makes the optimizers, from the parameters by name."""
    task = method_tasks.Embedded()
    model, loader = task.build_model(), Loader(task.dataset("train"), 8)
    optimizers, average = choose(dict(model.named_parameters())), copy.deepcopy(model.state_dict())
    schedulers = [torch.optim.lr_scheduler.LambdaLR(it, lambda step: 1 - step / STEPS) for it in optimizers]
    norms = []
    for _ in range(STEPS):
        model.zero_grad()
        task.loss(model, next(iter(loader))).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for item in (*optimizers, *schedulers):
            item.step()
        average = {key: 0.8 * average[key] + 0.2 * now for key, now in model.state_dict().items()}
    return [dict(model.state_dict()), average], norms


def with_muon(params):
    hidden = [params.pop(f"blocks.{number}.weight") for number in (0, 2)]
    muon = torch.optim.Muon(hidden, 0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    return muon, torch.optim.AdamW(params.values(), 0.01)


def with_three(params):
    sgd = torch.optim.SGD([params.pop("embedding.weight")], 0.5, momentum=0.8)
    rms = torch.optim.RMSprop([params.pop("head.weight"), params.pop("head.bias")], 0.01, alpha=0.5)
    return sgd, rms, torch.optim.AdamW(params.values(), 0.01)


THREE = (
    "optim.groups=[{match: embedding.*, name: sgd, lr: 0.5, momentum: 0.8},"
    " {match: head.*, name: torch.optim.RMSprop, args: {alpha: 0.5}}]"
)


@pytest.mark.parametrize(
    ("workers", "keys", "choose"),
    [
        (1, ("optim.name=muon",), with_muon),
        (1, ("optim.groups=[{match: 'blocks.*.weight', name: muon}]",), with_muon),
        (1, (THREE,), with_three),
        pytest.param(2, ("optim.name=muon",), with_muon, marks=slow),
        pytest.param(2, (THREE, "workers.strategy=zero"), with_three, marks=slow),
        pytest.param(2, (THREE, "workers.strategy=fsdp"), with_three, marks=slow),
    ],
)
def test_optimizers_on_one_loss_are_clipped_together_and_resume(tmp_path, workers, keys, choose):
    keys = "method_tasks:Embedded", *keys, "optim.schedule=linear"
    run = train(tmp_path / "a", *keys, workers=workers)
    states, norms = on_one_loss(choose)
    tolerance = {"rtol": 0, "atol": 5e-4} if choose is with_muon else CLOSE  # Muon computes in bf16
    torch.testing.assert_close([weights(run), weights(run, "ema")], states, **tolerance)
    assert list(column(run, "train/grad_norm").values()) == pytest.approx(norms, rel=1e-3)
    train(tmp_path / "b", *keys, workers=workers, stop_at=2)
    assert_same_weights(train(tmp_path / "b", *keys, workers=workers), run)


@slow
@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "zero")])
def test_on_a_gpu_phases_add_no_host_sync_but_for_recovery(tmp_path, shadow, workers, strategy):
    keys = "log.every=6", "eval.every=6", "checkpoint.every=6", "train.precision=fp16"
    keys += f"workers.strategy={strategy}", "optim.phases.generator.every=2", "train.loss_scale.initial=8"
    keys += ("optim.phases.critic.groups=[{match: '*.bias', name: sgd}]",)
    run = train(tmp_path / "a", GAN, *PHASES, *keys, "workers.recovery=false", workers=workers, device=GPU)
    for log in shadow.ranks or [shadow]:
        assert [str(event) for step in (3, 4, 5) for event in log.of("sync", step)] == []
    if strategy == "ddp":
        assert_same_weights(train(tmp_path / "b", GAN, *PHASES, *keys, workers=workers, device=GPU), run)


@slow
def test_on_a_gpu_muon_trains(tmp_path, shadow):
    run = train(tmp_path, "method_tasks:Embedded", "optim.name=muon", "optim.schedule=linear", device=GPU)
    torch.testing.assert_close(weights(run), on_one_loss(with_muon)[0][0], rtol=0, atol=5e-4)
