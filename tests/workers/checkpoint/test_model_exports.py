"""What `from_pretrained` makes of an exported folder, against the trained model itself."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrizations, prune
from transformers import AutoModelForCausalLM

import raywake
from harness import contents, train, weights

TOKENS = torch.arange(8)[None]


def base():
    torch.manual_seed(1)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.generation_config.eos_token_id = [0, 7]
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True} | options)


def added(name=None, **options):
    (model := base()).add_adapter(lora(**options), name)
    return model


def with_a_trained_base():
    (model := added()).transformer.ln_f.requires_grad_(True)
    return model


def two_adapters():
    (model := added("a")).add_adapter(lora(target_modules=["c_fc"]), "b")
    model.set_adapter(["a", "b"])
    return model


def rescaled():
    (model := added()).transformer.h[0].attn.c_attn.set_scale("default", 0.3)
    return model


def reparametrized():
    block = (model := base()).transformer.h[0]
    parametrizations.weight_norm(block.attn.c_attn)
    prune.l1_unstructured(block.mlp.c_fc, "weight", 0.5)
    return model


def with_a_head():
    (model := base()).value_head = torch.nn.Linear(8, 1)
    return model


class Mixed(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int = 4):
        super().__init__()
        self.table = torch.nn.Embedding(16, width)

    def forward(self, tokens):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.table(tokens))


MODELS = {
    "plain": base,
    "added": added,
    "named": lambda: added("mine", modules_to_save=["ln_f"]),
    "trained_base": with_a_trained_base,
    "wrapped": lambda: peft.get_peft_model(base(), lora(task_type="CAUSAL_LM"), "mine"),
    "pissa": lambda: peft.get_peft_model(base(), lora(init_lora_weights="pissa", modules_to_save=["ln_f"])),
    "rescaled": rescaled,
    "dora": lambda: peft.get_peft_model(base(), lora(use_dora=True)),
    "two_adapters": two_adapters,
    "injected_in_tied": lambda: peft.inject_adapter_in_model(lora(target_modules=["lm_head"]), base()),
    "reparametrized": reparametrized,
    "prompt": lambda: peft.get_peft_model(
        base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "head": with_a_head,
    "mixin": lambda: Mixed(6),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


class Tuned(raywake.Task):
    class Config(BaseModel):
        model: str
        saves: str = ""

    def build_model(self):
        return MODELS[self.config.model]()

    def dataset(self, split):
        return None if split == "test" else torch.randint(16, (8, 8))

    def loss(self, model, batch):
        return model(batch).logits.square().mean()


class OwnHook(Tuned):
    def save_model(self, model, directory):
        match self.config.saves:
            case "merged":
                model.merge_and_unload().save_pretrained(directory)
            case "shards":
                model.merge_and_unload().save_pretrained(directory, max_shard_size=2000)
            case "adapter":
                model.save_pretrained(directory)
            case "error":
                raise KeyError("mine")
            case name:
                save_file({"other": torch.ones(1)}, directory / name)


def trained(folder, model, task="Tuned", *settings, workers=1):
    """The run, and the logits of its EMA."""
    keys = f"task.model={model}", "train.max_steps=3", "optim.lr=0.1", "log.tensorboard=false", *settings
    run = train(folder / "run", f"test_model_exports:{task}", *keys, workers=workers)
    reference = MODELS[model]().eval()
    untrained = reference(TOKENS).logits
    reference.load_state_dict(weights(run, "ema"))
    logits = reference(TOKENS).logits
    assert (logits - untrained).abs().max() > 0.01
    return run, logits


def assert_gives(model, logits):
    torch.testing.assert_close(model.eval()(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "has_adapter"),
    [
        *((name, True) for name in ("added", "named", "trained_base", "wrapped")),
        *(
            (name, False)
            for name in ("pissa", "rescaled", "two_adapters", "injected_in_tied", "reparametrized")
        ),
    ],
)
def test_from_pretrained_gives_the_trained_outputs(cli, tmp_path, model, has_adapter):
    run, logits = trained(tmp_path, model)
    status, out, err = cli("export", run.path, "-o", tmp_path / "first")
    assert (status, out, "Warning:" in err) == (0, f"{tmp_path}/first\n", False)
    folder = shutil.move(tmp_path / "first", tmp_path / "moved")
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert_gives(loaded, logits)
    assert loaded.generation_config.eos_token_id == [0, 7]
    assert (folder / "adapter_config.json").exists() == has_adapter
    torch.testing.assert_close(load_file(folder / "model.safetensors"), weights(run, "ema"), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["added", "wrapped", "prompt", "dora"])
def test_peft_puts_the_adapter_on_the_original_base(cli, tmp_path, model):
    run, logits = trained(tmp_path, model)
    assert cli("export", run.path, "-o", tmp_path / "out")[0] == 0
    (config,) = (tmp_path / "out").rglob("adapter_config.json")
    assert_gives(peft.PeftModel.from_pretrained(base(), config.parent), logits)


def test_a_sharded_run_with_an_adapter(cli, tmp_path):
    run, logits = trained(tmp_path, "added", "Tuned", "workers.strategy=fsdp", workers=2)
    assert cli("export", run.path, "-o", tmp_path / "out")[0] == 0
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits)
    for folder in ("out", "run/model-config"):
        assert json.loads((tmp_path / folder / "config.json").read_text())["architectures"] == [
            "GPT2LMHeadModel"
        ]


def test_another_librarys_model_saves_itself(cli, tmp_path):
    run, logits = trained(tmp_path, "mixin")
    assert cli("export", run.path, "-o", tmp_path / "out")[0] == 0
    assert_gives(Mixed.from_pretrained(tmp_path / "out"), logits)


def test_an_fp32_adapter_is_not_rounded_into_a_bf16_base(tmp_path):
    model = peft.get_peft_model(base().bfloat16(), lora(init_lora_weights=False))
    raywake.Task().save_model(model.eval(), tmp_path)
    assert (tmp_path / "adapter_config.json").exists()
    key = "transformer.h.0.attn.c_attn.weight"
    assert torch.equal(load_file(tmp_path / "model.safetensors")[key], base().bfloat16().state_dict()[key])


def test_a_part_that_will_not_load_is_named(cli, tmp_path):
    run, logits = trained(tmp_path, "head")
    err = cli("export", run.path, "-o", tmp_path / "out")[2]
    assert "does not describe: value_head.weight, value_head.bias" in err
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits)


@pytest.mark.parametrize("model", ["plain", "added", "wrapped"])
def test_runs_without_the_note_and_exports_are_exported_too(cli, tmp_path, model):
    run, logits = trained(tmp_path, model)
    (tmp_path / "run/model-config/model.json").unlink()
    assert cli("export", run.path, "-o", tmp_path / "first")[0] == 0
    assert not (tmp_path / "first/README.md").exists()
    assert cli("export", tmp_path / "first", "-o", tmp_path / "second")[0] == 0
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "second"), logits)
    assert (tmp_path / "second/pretrained.safetensors").exists() == (model != "plain")


def test_a_plain_model_is_not_built_and_replaces_an_earlier_adapter(cli, tmp_path, monkeypatch):
    assert cli("export", trained(tmp_path / "a", "added")[0].path, "-o", tmp_path / "out")[0] == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")  # it names pretrained.safetensors
    monkeypatch.setitem(MODELS, "plain", lambda: transformers.GPT2LMHeadModel(config))
    run, logits = trained(tmp_path, "plain")
    monkeypatch.delitem(MODELS, "plain")
    status, _, err = cli("export", run.path, "-o", tmp_path / "out")
    assert (status, "Warning" in err) == (0, False)
    assert set(contents(tmp_path / "out")) == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("export.json", "manifest.json", "state.json", "state.safetensors"),
    }
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits)


@pytest.mark.parametrize("model", ["plain", "added"])
def test_without_the_tasks_code_a_folder_loads_right_or_not_at_all(cli, tmp_path, model):
    run, logits = trained(tmp_path, model)
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    record["config"]["task"]["name"] = "gone:Tuned"
    path.write_text(json.dumps(record))
    status, _, err = cli("export", run.path, "-o", tmp_path / "out")
    assert (status, "there is no module gone" in err) == (0, True)
    if model == "plain":
        assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits)
    else:
        assert "has no config.json" in err
        with pytest.raises((OSError, ValueError)):
            AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_a_tasks_own_hook(cli, tmp_path):
    run, logits = trained(tmp_path, "wrapped", "OwnHook")
    out = tmp_path / "out"
    for saves in ("merged", "shards"):
        assert cli("export", run.path, "-o", out, f"task.saves={saves}")[0] == 0
        assert_gives(AutoModelForCausalLM.from_pretrained(out), logits)
    assert json.loads(cli("eval", out, "--json")[1])["val/ema/loss"] == pytest.approx(
        run.checkpoint().metrics["val/ema/loss"]
    )
    before = contents(out)
    for saves, expected, message in [
        ("error", 1, "KeyError: 'mine'"),
        ("manifest.json", 2, "wrote manifest.json"),
        ("model.safetensors", 2, "wrote other weights as model.safetensors"),
    ]:
        status, _, err = cli("export", run.path, "-o", out, f"task.saves={saves}")
        assert (status, message in err) == (expected, True)
    assert contents(out) == before


def test_a_hook_that_saves_only_the_adapter_leaves_no_config_to_mislead(cli, tmp_path):
    run, logits = trained(tmp_path, "added", "OwnHook", "task.saves=adapter")
    assert cli("export", run.path, "-o", tmp_path / "out")[0] == 0
    assert not (tmp_path / "out/config.json").exists()
    assert_gives(peft.PeftModel.from_pretrained(base(), tmp_path / "out"), logits)


def test_all_of_a_processors_files_go_beside_the_weights(cli, tmp_path, monkeypatch):
    theirs = {
        "video_preprocessor_config.json",
        "additional_chat_templates/tools.jinja",
        "source.spm",
        "bpe.codes",
    }
    others = {"notes.txt", "tokenizer_drafts/old.json"}

    def save_assets(self, directory):
        for name in theirs | others:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(name)

    monkeypatch.setattr(raywake.Task, "save_assets", save_assets)
    assert cli("export", trained(tmp_path, "plain")[0].path, "-o", tmp_path / "out")[0] == 0
    assert contents(tmp_path / "out").keys() & (theirs | others) == theirs


@pytest.mark.parametrize("model", ["named", "wrapped", "dora", "injected_in_tied"])
def test_merge_writes_a_plain_model(cli, tmp_path, model):
    run, logits = trained(tmp_path, model)
    assert cli("export", run.path, "-o", tmp_path / "out", "--merge")[0] == 0
    assert set(contents(tmp_path / "out")) == {"config.json", "generation_config.json", "model.safetensors"}
    assert load_file(tmp_path / "out/model.safetensors").keys() <= base().state_dict().keys()
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits)
