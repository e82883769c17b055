"""A new run that starts from another's checkpoint, or from weights."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import raywake_service
import tasks
from harness import assert_same_weights, column, config_for, contents, steps, train, training_state, weights
from raywake import InputError

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its best checkpoint is that of step 3, and its last that of step 6."""
    settings = "checkpoint={monitor: loss, mode: max}", "ema.averages.slow.decay=0.9"
    run = train(tmp_path_factory.mktemp("init") / "source", "Regression", *settings)
    assert run.best_step == 3
    return run


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_the_whole_state_goes_on_as_the_source_would_and_leaves_it_untouched(tmp_path, workers):
    train(tmp_path / "a", "Noisy", "train.max_steps=4", workers=workers)
    before = contents(tmp_path / "a")
    settings = (
        f"init.checkpoint={tmp_path / 'a'}",
        "train.max_steps=12",
        "checkpoint={keep: 1, monitor: null}",
    )
    train(tmp_path / "b", "Noisy", *settings, workers=workers, stop_at=1)
    assert contents(tmp_path / "a") == before
    shutil.rmtree(tmp_path / "a")  # the new run has a checkpoint of its own now
    run = train(tmp_path / "b", "Noisy", *settings, workers=workers)
    assert (steps(run), list(column(run, "train/loss"))) == ([12], list(range(5, 13)))
    assert_same_weights(run, train(tmp_path / "straight", "Noisy", "train.max_steps=12", workers=workers))


def test_going_on_from_the_twin_keeps_the_rest_of_the_state(source, tmp_path):
    settings = f"init.checkpoint={source.path}", "init.use=ema", "train.max_steps=0"
    run = train(tmp_path, "Regression", *settings, "ema.averages.slow.decay=0.9")
    torch.testing.assert_close(weights(run), weights(source, "ema"), **EXACT)
    ours, theirs = (training_state(item.checkpoint(6)) for item in (run, source))
    assert ours.pop("model.safetensors") != theirs.pop("model.safetensors")
    assert ours == theirs


@pytest.mark.parametrize(
    ("path", "more", "name", "step"),
    [
        ("", [], "base", 3),
        ("", ["init.use=ema", "init.step=last"], "ema", 6),
        ("", ["init.step=6"], "base", 6),
        ("/checkpoints/step-00000006", ["init.use=EMA"], "ema", 6),
        ("/checkpoints/step-00000006/model-EMA.safetensors", [], "ema", 6),
        ("/final", ["init.use=ema"], "ema", 3),
    ],
)
def test_weights_of_a_run_are_only_evaluated_with_no_steps(source, tmp_path, path, more, name, step):
    run = train(tmp_path, "Regression", f"init.weights={source.path}{path}", *more, "train.max_steps=0")
    assert (run.status, run.step, column(run, "train/loss")) == ("finished", 0, {})
    score = source.checkpoint(step).metrics[f"val/{name}/loss"]
    assert run.metrics == [{"step": 0, "val/base/loss": score, "val/ema/loss": score}]
    assert "No key is missing or unexpected" in run.notes


def test_weights_alone_start_the_optimizer_and_the_average_anew(source, cli, tmp_path):
    assert cli("export", source.path, "-o", tmp_path / "model")[0] == 0
    settings = "optim.name=sgd", "optim.max_grad_norm=null", "optim.momentum=0.9", "train.batch_size=21"
    run = train(
        tmp_path / "run",
        "Regression",
        f"init.weights={tmp_path / 'model'}",
        *settings,
        "train.max_steps=1",
        workers=2,
    )
    (model := tasks.mlp()).load_state_dict(first := weights(source, "ema", 3))
    task = tasks.Regression()
    task.loss(model, task.collate(task.dataset("train"))).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()))
    torch.testing.assert_close(
        weights(run, "ema"), {key: first[key].lerp(now, 0.2) for key, now in weights(run).items()}
    )


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("w.safetensors", save_file),
        ("w.bin", save_file),
        ("w.pt", torch.save),
        ("old.pth", lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)),
        ("lightning.ckpt", lambda state, path: torch.save({"epoch": 1, "state_dict": state}, path)),
        (
            "ddp.pt",
            lambda state, path: torch.save({f"module._orig_mod.{k}": v for k, v in state.items()}, path),
        ),
    ],
)
def test_a_file_of_weights_with_misfits_reported(tmp_path, name, write):
    given = {"0.weight": torch.ones(8, 4).half(), "0.bias": torch.ones(8), "2.weight": torch.ones(3, 8)}
    write(given | {"extra": torch.ones(1)}, tmp_path / name)
    settings = f"init.weights={tmp_path / name}", "train.max_steps=0"
    run = train(tmp_path / "run", "Regression", *settings)
    for line in ("Missing keys (1): 2.bias", "Unexpected keys (1): extra", "(1): 2.weight [3, 8] for [1, 8]"):
        assert line in run.notes
    expected = tasks.mlp().state_dict() | {"0.weight": torch.ones(8, 4), "0.bias": torch.ones(8)}
    torch.testing.assert_close(weights(run, "ema"), dict(expected), **EXACT)
    with pytest.raises(InputError, match=r"(?s)init\.strict is true.*Missing keys"):
        train(tmp_path / "strict", "Regression", *settings, "init.strict=true")


def test_a_tied_weight_is_not_missing_under_its_other_name(tmp_path):
    state = {key: item for key, item in tasks.Stateful().state_dict().items() if key != "b.weight"}
    torch.save(state, tmp_path / "w.pt")
    run = train(
        tmp_path / "run",
        "Unusual",
        f"init.weights={tmp_path / 'w.pt'}",
        "init.strict=true",
        "train.max_steps=0",
    )
    torch.testing.assert_close(weights(run)["b.weight"], state["a.weight"], **EXACT)


def test_posthoc_averages_cover_the_new_runs_steps(source, cli, tmp_path):
    settings = (
        f"init.checkpoint={source.path}",
        "train.max_steps=20",
        "ema.posthoc=true",
        "checkpoint.monitor=null",
    )
    run = train(tmp_path / "run", "Regression", *settings)
    assert cli("export", run.path, "--sigma-rel", "0.1", "-o", tmp_path / "w.safetensors")[0] == 0
    from safetensors.torch import load_file

    tracked = load_file(Path(run.checkpoint("last").path, "model-EMA-posthoc-0.1.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), tracked, rtol=0, atol=1e-4)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["init.checkpoint={run}", "init.weights={run}"], "are both set"),
        (["init.use=ema"], "need init.checkpoint or init.weights"),
        (["init.weights={tmp}/none.pt"], "there is no file or folder"),
        (["init.weights={tmp}"], "is not a run, a checkpoint or a file of weights"),
        (["init.weights={tmp}/code.pt"], "could run any code"),
        (["init.weights={tmp}/cut.safetensors"], "is damaged"),
        (["init.weights={tmp}/empty.pt"], "is damaged"),
        (["init.weights={tmp}/list.pt"], "holds no state_dict"),
        (["init.weights={tmp}/other.pt", "init.use=ema"], "Leave them out"),
        (["init.weights={run}", "init.use=emma"], "Did you mean ema?"),
        (["init.weights={run}", "init.step=5"], "3, 6"),
        (["init.weights={run}/final/model.safetensors", "init.use=ema"], "Leave one out"),
        (["init.checkpoint={tmp}/other.pt"], "neither a run nor a checkpoint"),
        (["init.checkpoint={run}/final"], "has no training state"),
        (["init.checkpoint={run}", "train.max_steps=4"], "past this run's end at 4"),
        (["init.checkpoint={run}", "optim.name=sgd"], "has the state of adamw"),
        (
            ["init.checkpoint={run}", "ema.averages.new.decay=0.5"],
            "Unable to find the associated EMA weights",
        ),
    ],
)
def test_refusals_come_before_anything_is_written(source, tmp_path, settings, message):
    torch.save({"w": Payload(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save([torch.ones(1)], tmp_path / "list.pt")
    torch.save({"w": torch.ones(1)}, tmp_path / "other.pt")
    (tmp_path / "empty.pt").touch()
    (tmp_path / "cut.safetensors").write_bytes(Path(source.path, "final/model.safetensors").read_bytes()[:-4])
    overrides = [item.format(run=source.path, tmp=tmp_path) for item in settings]
    with pytest.raises(InputError) as refusal:
        raywake_service.train(config_for(tmp_path / "run", "Regression"), overrides)
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "ran").exists()


def test_another_model_is_refused_with_its_keys(source, tmp_path):
    with pytest.raises(
        InputError, match=r"(?s)does not fit.*Missing keys \(5\): 2\.running_mean.*init\.weights takes"
    ):
        train(tmp_path / "a", "Noisy", f"init.checkpoint={source.path}", "train.max_steps=9")
    with pytest.raises(InputError, match=r"(?s)init\.weights: no key of.*Unexpected keys \(4\)"):
        train(tmp_path / "b", "Branches", f"init.weights={source.path}")


def test_on_resume_init_may_be_left_out_but_not_changed(source, tmp_path):
    straight = train(tmp_path / "straight", "Regression", f"init.weights={source.path}")
    train(tmp_path / "run", "Regression", f"init.weights={source.path}", stop_at=2)
    with pytest.raises(InputError, match=r"^init\.use was None"):
        train(tmp_path / "run", "Regression", f"init.weights={source.path}", "init.use=ema")
    assert_same_weights(straight, train(tmp_path / "run", "Regression"))


def test_what_save_pretrained_wrote_is_found_under_the_models_own_keys(tmp_path):
    transformers = pytest.importorskip("transformers")
    pretrained = transformers.ViTForImageClassification(tasks.Vision.sizes(labels=5))
    pretrained.save_pretrained(tmp_path / "vit")
    run = train(tmp_path / "run", "Vision", f"init.weights={tmp_path / 'vit'}", "train.max_steps=0")
    assert "Keys of another shape (2): classifier.weight [5, 8] for [2, 8]" in run.notes
    assert "Missing" not in run.notes
    assert "Unexpected" not in run.notes
    ours, theirs = (
        {k: v for k, v in state.items() if k.startswith("vit.")}
        for state in (weights(run), pretrained.state_dict())
    )
    torch.testing.assert_close(ours, theirs, **EXACT)


def test_a_sharded_hugging_face_folder_loads_whole_or_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    pretrained = transformers.ViTForImageClassification(tasks.Vision.sizes(labels=2))
    pretrained.save_pretrained(folder := tmp_path / "vit", max_shard_size="1KB")
    index, shards = folder / "model.safetensors.index.json", sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    for name, source in {"folder": folder, "index": index}.items():
        run = train(
            tmp_path / name, "Vision", f"init.weights={source}", "init.strict=true", "train.max_steps=0"
        )
        torch.testing.assert_close(weights(run), dict(pretrained.state_dict()), **EXACT)
    for spoil, problem in [
        (lambda: shards[1].write_bytes(shards[1].read_bytes()[:-1]), f"{shards[1].name} is damaged"),
        (shards[1].unlink, f"lists {shards[1].name}, which is not in that folder"),
        (
            lambda: index.write_text(f'{{"weight_map": {{"a": "../vit/{shards[0].name}"}}}}'),
            "not in that folder",
        ),
        (lambda: index.write_text('{"weight_map": {"a": []}}'), "has no weight_map"),
        (lambda: index.write_text("{"), "index.json is damaged"),
    ]:
        spoil()
        with pytest.raises(InputError, match=problem):
            train(tmp_path / "refused", "Vision", f"init.weights={folder}")
    assert not (tmp_path / "refused").exists()
