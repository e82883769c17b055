import re
from typing import get_args

import pytest
from pydantic import BaseModel

from harness import REPOSITORY, SUPPORT
from raywake import InputError
from raywake.config.schema import Config
from raywake.job import RECIPES, import_object
from raywake_service.config.compose import load_config, override, ready_configs

MINIMAL = "task: {name: language_model}\n"


def test_extends_interpolation_and_overrides(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "40")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.yaml").write_text(
        "extends: lm-tiny\noptim: {lr: 1e-4}\neval:\n  every: ${log.every}\n"
    )
    (tmp_path / "job.yaml").write_text(
        "extends: parts/base.yaml\ntrain:\n  max_steps: ${oc.env:STEPS}\ndata:\n"
    )
    config = load_config(
        tmp_path / "job.yaml", ["log.every=7", "optim.groups=[{match: a}]", "optim.groups.0.lr=1"]
    )
    assert (config.optim.lr, config.optim.warmup, config.optim.groups[0].lr) == (1e-4, 30, 1)
    assert (config.eval.every, config.train.max_steps, config.run.dir) == (7, 40, "runs/job")


@pytest.mark.parametrize("text", ["*.txt", "a: b #c", "007", "é 'x'", "a=b", "s3://b/x", "1.10.2"])
def test_text_in_an_override_stays_text(text):
    config = load_config("lm-tiny", [f"task.files={text}", f"run.dir={text}"])
    assert config.task.files == config.run.dir == text


def test_a_stored_config_is_not_interpolated_again():
    config = load_config("lm-tiny", [r"task.files=\${oc.env:HOME}"])
    assert override(config, ["log.every=1"]).task.files == "${oc.env:HOME}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "job.yaml").write_text(f"{MINIMAL}run: {{dir: é}}\n", encoding, newline="\r\n")
    assert load_config(path).run.dir == "é"


@pytest.mark.parametrize(
    ("overrides", "monitor", "mode"),
    [
        ([], "val/ema/accuracy", "max"),
        (["ema=null"], "val/base/accuracy", "max"),
        (["ema.decay=null", "checkpoint.monitor=loss"], "val/base/loss", "min"),
        (["checkpoint.monitor=val/base/loss", "checkpoint.mode=max"], "val/base/loss", "max"),
        (["eval.every=null"], None, "min"),
    ],
)
def test_the_monitor_follows_what_is_scored(overrides, monitor, mode):
    config = load_config("digits", overrides)
    assert (config.monitor, config.mode) == (monitor, mode)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.max_step=5", r"train\.max_step: unknown key\. Did you mean train\.max_steps\?"),
        ("optimizer.lr=5", r"optimizer: unknown key\. Did you mean optim\?"),
        ("train.lr=5", r"train\.lr: unknown key\. Did you mean optim\.lr\?"),
        ("train.loss_scale.inital=5", r"Did you mean train\.loss_scale\.initial\?"),
        ("ema.averages.slow.decy=0.5", r"Did you mean ema\.averages\.slow\.decay\?"),
        ("optim.groups=[{match: a, lrr: 1}]", r"Did you mean optim\.groups\.0\.lr\?"),
        ("task.widht=5", r"task\.widht: unknown key\. Did you mean task\.width\?"),
        ("train.batch_size=many", r"train\.batch_size: expected a valid integer; got 'many'"),
        ("train.batch_size=true", r"train\.batch_size: this is not a switch"),
        ("ema=false", r"ema: this is not a switch.*set it to null"),
        ("train={loss_scale.initial: 3}", "Only an override joins keys with dots"),
        ("train.batch_size=0", r"train\.batch_size: expected greater than 0"),
        ("train=3", r"train: expected a mapping"),
        ("workers.gpu=perhaps", r"workers\.gpu: expected 'auto' or a valid boolean"),
        ("eval.every=2epochs", r"eval\.every: expected a number of steps"),
        ("ema.decay=1.5", r"ema\.decay: must be between 0 and 1"),
        ("optim.momentum=0.9", "adamw has no momentum"),
        ("optim.name=lion", "or an import path"),
        ("optim.name=torch.optim.RMSProp", r"Did you mean RMSprop\?"),
        ("optim.name=torch.optim.LBFGS", "needs a closure"),
        ("optim={name: torch.optim.RMSprop, args: {alfa: 1}}", "unexpected keyword argument 'alfa'"),
        ("ema.sigma_rel=0.1", "set decay to null"),
        ("ema.averages.base.decay=0.5", "the name base is taken"),
        (
            "ema.posthoc.sigma_rels=[0.5]",
            r"ema\.posthoc\.sigma_rels\.0: expected less than or equal to 0\.2886",
        ),
        ("optim.schedule=piecewise", r"optim\.milestones"),
        ("optim.lr=${nothing}", r"optim\.lr: Interpolation key 'nothing' not found"),
        ("task.files=missing.txt", r"task\.files.*: there is no file or folder /.*missing\.txt"),
        ("task.heads=5", r"task\.width must be a multiple"),
        ("task.name=language_modle", r"Did you mean language_model\?"),
        ("task.name=nowhere:Task", "there is no module nowhere"),
        ("task.name=tasks:Regresion", r"Did you mean Regression\?"),
        ("task.name=tasks:Jittered", r"must be a subclass of raywake\.Task"),
        ("task.name=tasks:NeedsArguments", "must take no arguments"),
        ("task.name=tasks.py:Regression", "not of the form my_module:MyClass"),
        ("checkpoint.monitor=val/ema/los", r"no metric val/ema/los\. Did you mean val/ema/loss\?"),
        ("workers={gpu: true, count: 99}", "99 workers need a GPU each"),
        ("workers={strategy: fsdp, hierarchical: true}", "fsdp has no all-reduce"),
        ("workers.count=[2,8,9]", "fewest, most"),
        ("data.cache_limit=lots", "data.cache_limit: it must be a number of bytes"),
        ("max_steps", "Write key=value"),
        ("run.dir=nowhere://x", "run.dir: a run cannot be kept on nowhere://"),
        ("run.dir=s3://x/y?nothing=1", "Cannot open s3://x/y: Unexpected query parameter"),
        (f"run.dir={SUPPORT / 'tasks.py'}", "it is a file"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(cli, tmp_path, monkeypatch, argument, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    status, out, err = cli("train", "lm-tiny", argument)
    assert (status, out) == (2, "")
    assert re.search(message, err), err
    assert len(err.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task:\n\tname: x\n", r"job\.yaml, line 2: .*Indent with spaces"),
        (b"task: {name: x}\ntask: {name: y}\n", r"job\.yaml, line 2: .*duplicate key task"),
        (b"run: {seed: 1}\ntask:\xc2\xa0{name: x}\n", r"job\.yaml, line 2: a no-break space"),
        (b"- a\n", "must be a YAML mapping"),
        (b"", "must be a YAML mapping"),
        (b"run: {seed: 1}\n", "task: this key is required"),
        (b"task: {name: x}\n# caf\xe9\n", r"job\.yaml, line 2: not UTF-8"),
        (b"extends: job.yaml\n", "goes in a circle"),
        (b"extends: other.yaml\n", r"no config file .*other\.yaml"),
        (b"task: !!python/object/apply:os.getcwd []\n", r"job\.yaml, line 1"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "job.yaml")


@pytest.mark.parametrize("name", ready_configs())
def test_ready_configs_load(name):
    assert load_config(name).run.dir == f"runs/{name}"


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind)


def test_the_docs_name_every_key():
    recipes = {name: import_object(path, "", ".").Config for name, path in RECIPES.items()}
    pages = {
        "config.md": [Config],
        "recipes.md": [recipes["language_model"], recipes["classification"]],
        "tagging.md": [recipes["tagging"]],
        "retrieval.md": [recipes["retrieval"]],
    }
    for page, models in pages.items():
        named = set(
            re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (REPOSITORY / "docs" / page).read_text())))
        )
        assert {key for model in models for key in keys_of(model)} <= named
