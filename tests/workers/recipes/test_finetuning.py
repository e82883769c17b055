"""Whole runs on chats, with and without LoRA, against transformers and peft."""

import json
import shutil
import sys

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chat_files import MARKED, random_chats, tiny_chat_model, tiny_tokenizer, turns, write_jsonl
from harness import REPOSITORY, assert_same_weights, column, contents, train, weights
from raywake import InputError

CHATS, VAL = random_chats(60), random_chats(7, seed=1)
LORA = "task.lora={r: 2, lora_alpha: 8, target_modules: all-linear}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("chats")
    tiny_chat_model(home / "model")
    write_jsonl(home / "chats.jsonl", CHATS)
    pq.write_table(pa.Table.from_pylist(VAL), home / "val.parquet")
    return home


def tune(home, folder, *keys, **options):
    usual = f"task.model={home}/model", f"task.files={home}/chats.jsonl", "log.tensorboard=false"
    return train(folder, "language_model", *usual, "task.context=96", "train.batch_size=4", *keys, **options)


@pytest.fixture(scope="module")
def tuned(home):
    return tune(home, home / "run", LORA, f"task.val_files={home}/val.parquet")


def loss_of(model, rows):
    """The mean over the answers' tokens, by transformers' own mask and loss."""
    tokenizer, total, count = tiny_tokenizer(MARKED), 0, 0
    for row in rows:
        chat = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
        )
        tokens, mask = chat["input_ids"], chat["assistant_masks"].bool()
        total += model(input_ids=tokens, labels=tokens.masked_fill(~mask, -100)).loss * mask.sum()
        count += mask.sum()
    return total / count


def test_steps_are_those_of_a_plain_peft_loop(home, tmp_path):
    keys = LORA, "task.val_fraction=0", "task.packing=false", "data.shuffle=false", "optim.max_grad_norm=null"
    start = weights(tune(home, tmp_path / "start", *keys, "train.max_steps=0"))
    run = tune(home, tmp_path / "run", *keys, "train.micro_batch_size=3")
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(home / "model"), config)
    model.load_state_dict({key: item for key, item in start.items() if "lora_A" in key}, strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, found in column(run, "train/loss").items():
        (loss := loss_of(model, CHATS[4 * step - 4 : 4 * step])).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert found == pytest.approx(loss.item(), rel=1e-4)
    trainable, size = model.get_nb_trainable_parameters()
    assert f"{size:,} parameters ({trainable:,} trainable), 6 steps" in run.notes
    assert "eval mode" not in run.notes
    tokens = sum(
        len(tiny_tokenizer().apply_chat_template(it["messages"])["input_ids"]) - 1 for it in CHATS[:4]
    )
    first = run.metrics[0]
    assert first["train/tokens_per_s"] / first["train/steps_per_s"] == pytest.approx(tokens)


@pytest.mark.parametrize("name", ["base", "ema"])
def test_an_export_loads_with_peft_and_merges(cli, home, tuned, tmp_path, name):
    expected = pytest.approx(tuned.checkpoint("last").metrics[f"val/{name}/loss"], rel=1e-5)
    for folder, *flags in (["adapter"], ["merged", "--merge"]):
        options = "--weights", name, "--checkpoint", "last", *flags
        status, _, err = cli("export", tuned.path, "-o", tmp_path / folder, *options)
        assert (status, "Warning" in err) == (0, False), err
    base = AutoModelForCausalLM.from_pretrained(home / "model")
    assert loss_of(base, VAL).item() != expected
    assert loss_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), VAL).item() == expected
    assert (
        loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), VAL).item() == expected
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert loss_of(merged, VAL).item() == expected
    assert contents(tmp_path / "merged").keys() == contents(home / "model").keys()
    assert merged.generation_config.eos_token_id == [0, 319]
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tiny_tokenizer().chat_template


@pytest.mark.parametrize("keys", [[LORA, "checkpoint.frozen=once"], ["optim.state=int8"]])
def test_a_model_in_bf16_learns_as_in_fp32_and_exports(cli, home, tmp_path, keys):
    keys = *keys, f"task.val_files={home}/val.parquet", "optim.lr=1e-3"
    wide, run = (tune(home, tmp_path / it, *keys, f"task.dtype={it}") for it in ("float32", "bfloat16"))
    assert column(run, "train/loss") == pytest.approx(column(wide, "train/loss"), rel=0.01)
    assert next(it.dtype for key, it in weights(run).items() if "embed_tokens" in key) == torch.bfloat16
    assert cli("export", run.path, "-o", tmp_path / "out", "--checkpoint", "last")[0] == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loss_of(model, VAL).item() == pytest.approx(column(run, "val/ema/loss")[6], rel=0.005)


def test_an_adapter_is_trained_further_or_merged_first(cli, home, tuned, tmp_path):
    out = tmp_path / "out"
    assert cli("export", tuned.path, "-o", out, "--checkpoint", "last")[0] == 0
    run = tune(home, tmp_path / "run", LORA, f"init.weights={out}", "train.max_steps=0")
    torch.testing.assert_close(weights(run), weights(tuned, "ema"))
    with pytest.raises(InputError, match="has an adapter already"):
        tune(home, tmp_path / "other", LORA, f"task.model={out}")
    status, _, err = cli("export", tuned.path, "-o", out, "--merge")
    assert (status, "is not empty" in err) == (2, True)


@pytest.mark.parametrize("more", [{}, {"use_dora": True, "modules_to_save": ["norm"]}])
def test_an_adapter_that_peft_has_saved_is_a_start(home, tmp_path, more):
    keys = {"r": 2, "target_modules": ["q_proj", "v_proj"], **more}
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(home / "model"), peft.LoraConfig(**keys))
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.data += torch.randn_like(param) / 4
    model.save_pretrained(tmp_path / "adapter")
    start = f"init.weights={tmp_path}/adapter", f"task.val_files={home}/val.parquet", "train.max_steps=0"
    run = tune(home, tmp_path / "run", f"task.lora={json.dumps(keys)}", *start)
    assert column(run, "val/ema/loss")[0] == pytest.approx(loss_of(model, VAL).item(), rel=1e-5)


def test_replicated_layers_come_from_the_whole_model_and_a_bias_cannot_merge(cli, home, tmp_path):
    keys = "task.lora={layer_replication: [[1, 2]], lora_bias: true}", "train.max_steps=1"
    run = tune(home, tmp_path / "run", *keys)
    second = AutoModelForCausalLM.from_pretrained(home / "model").model.layers[1].mlp.up_proj.weight
    assert torch.equal(weights(run)["base_model.model.model.layers.0.mlp.up_proj.weight"], second)
    status, _, err = cli("export", run.path, "-o", tmp_path / "merged", "--merge")
    assert (status, "Traceback" in err, "bias" in err) == (2, False, True), err


def test_packed_batches_do_not_depend_on_workers_or_stops(home, tuned, tmp_path):
    keys = LORA, f"task.val_files={home}/val.parquet"
    assert tune(home, tmp_path / "stopped", *keys, stop_at=2).checkpoint("last").step == 2
    assert_same_weights(tune(home, tmp_path / "stopped", *keys), tuned)
    spread = tune(home, tmp_path / "spread", *keys, "train.micro_batch_size=1", workers=2)
    for name in ("train/loss", "train/tokens_per_sample", "val/ema/loss"):
        assert column(spread, name) == pytest.approx(column(tuned, name), rel=1e-4)
    assert min(column(tuned, "train/tokens_per_sample").values()) > 0.8 * 96


def test_a_model_that_cannot_be_packed_is_said_and_scored_right(home, tmp_path):
    model = tiny_chat_model(tmp_path / "model", "lfm2")
    keys = f"task.model={model}", f"task.val_files={home}/val.parquet", "train.max_steps=1", "optim.lr=1e-12"
    run = tune(home, tmp_path / "run", *keys)
    assert "each is padded to a row of its own" in run.notes
    expected = loss_of(AutoModelForCausalLM.from_pretrained(model), VAL).item()
    assert column(run, "val/base/loss")[1] == pytest.approx(expected, rel=1e-5)


def test_predict_answers_as_it_was_taught_and_stops(cli, home, tmp_path):
    rows = [{"prompt": "cat", "completion": "red bird"}, {"messages": turns("dog", "blue", "cat", "green")}]
    files = write_jsonl(tmp_path / "two.jsonl", rows * 12)
    keys = f"task.files={files}", "task.val_fraction=0", "train.max_steps=40", "checkpoint.every=null"
    run = tune(home, tmp_path / "run", *keys, "train.batch_size=1")
    (tmp_path / "lines.txt").write_text("cat\n\ndog\n")

    def answers(source):
        status, _, err = cli("predict", run.path, source, "-o", tmp_path / "out.jsonl", "task.temperature=0")
        return [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())] if status == 0 else err

    first = {"prompt": "cat", "text": "red bird"}
    assert answers(tmp_path / "lines.txt") == [first, {"prompt": "dog", "text": "blue"}]
    second = {"prompt": turns("dog", "blue", "cat"), "text": "green"}
    assert answers(write_jsonl(tmp_path / "asked.jsonl", rows)) == [first, second]
    assert "line 1: the prompt has" in answers(write_jsonl(tmp_path / "long.jsonl", [{"prompt": "x" * 600}]))
    assert "would be read as one question" in answers(write_jsonl(tmp_path / "asked.csv", rows))
    status, _, err = cli("export", run.path, "-o", tmp_path / "merged", "--merge")
    assert (status, "no adapter layers" in err) == (2, True)


def test_a_run_keeps_to_its_chats(cli, home, tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", CHATS)
    keys = LORA, f"task.files={path}"
    whole = tune(home, tmp_path / "whole", *keys)
    tune(home, tmp_path / "run", *keys, stop_at=2)
    write_jsonl(path, CHATS[::-1])
    with pytest.raises(InputError, match=r"train chats have changed .*chats\.jsonl"):
        tune(home, tmp_path / "run", *keys)

    def score(*keys):
        return json.loads(cli("eval", whole.path, "--json", "--checkpoint", "last", *keys)[1])["val/ema/loss"]

    held_out = pytest.approx(column(whole, "val/ema/loss")[6], rel=1e-5)
    assert score() == held_out  # the order of the file moves no chat between the splits
    assert score(f"task.val_files={home}/val.parquet") != held_out
    write_jsonl(path, [row | {"id": 1} for row in CHATS])
    shutil.rmtree(tmp_path / "run/prepared/train-chats")
    assert_same_weights(tune(home, tmp_path / "run", *keys), whole)
    path.unlink()
    assert score() == held_out


def test_long_chats_are_cut_with_a_warning(cli, home, tmp_path):
    rows = [*CHATS, {"messages": turns("x" * 200, "red")}, {"messages": turns("red", "x" * 100)}]
    keys = f"task.model={home}/model", f"task.files={write_jsonl(tmp_path / 'long.jsonl', rows)}"
    short = "task.context=96", "train.max_steps=1", "workers.count=0", f"run.dir={tmp_path}/run"
    status, _, err = cli("train", REPOSITORY / "configs/smollm2-lora.yaml", *keys, *short)
    said = " ".join(err.split())
    assert status == 0, err
    assert "2 of the train chats are cut to task.context, 96 tokens, and 1 of those are left out" in said
    assert "long.jsonl, line 61, needs task.context=2" in said


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("task.lora={alpha: 2}", "Did you mean task.lora.lora_alpha"),
        ("task.lora={r: many}", "task.lora.r: expected a valid integer"),
        ("task.lora={r: 0}", "task.lora: `r` should be a positive"),
        ("task.lora={target_modules: [q_proj, query]}", "has no query.*o_proj, q_proj"),
        ("task.lora={target_modules: query}", "not found.*o_proj, q_proj"),
        ("task.lora={megatron_core: os}", "megatron_core: the recipe cannot"),
        ("task.lora={init_lora_weights: eva}", "choose true, false"),
        ("task.model=transformer", "holds chats, which need a Hugging Face model"),
        ("task.context=2", "No train chat has an answer"),
        ("task.val_files=" + __file__, "holds no chats"),
    ],
)
def test_bad_keys_are_refused_before_training(home, tmp_path, monkeypatch, key, message):
    monkeypatch.setattr("harness.Here.fit", None)
    with pytest.raises(InputError, match=message):
        tune(home, tmp_path / "run", key)


def test_lora_names_its_extra(home, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"raywake\[lora\]"):
        tune(home, tmp_path / "run", LORA)


def test_lora_learns_text_with_the_keys_of_a_saved_adapter(home, tmp_path):
    peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM").save_pretrained(tmp_path)
    saved = (tmp_path / "adapter_config.json").read_text()
    run = tune(home, tmp_path / "run", f"task.lora={' '.join(saved.split())}", f"task.files={__file__}")
    trained = [key for key, item in weights(run).items() if "lora_B" in key and item.any()]
    assert len(trained) == 2
    assert max(column(run, "train/tokens_per_sample").values()) == 96
