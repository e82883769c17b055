"""The tagging recipe from files to predictions, on tiny encoders."""

import json
import shutil

import pytest
import torch
from seqeval.metrics import f1_score

from encoders import HAN, tiny_encoder
from harness import assert_same_weights, column, train, weights
from raywake import Context, InputError
from raywake.recipes.tagging.task import Tagging
from raywake.task import recorded
from raywake.training.optimization.groups import parameter_groups, task_groups
from raywake_service.config.compose import load_config
from tagging_files import OTHERS, make_files, write_conll

FIT = "train.max_steps=60", "eval.every=60", "checkpoint.every=null", "task.dropout=0", "optim.lr=0.005"


def read_conll(path):
    return [
        [line.split() for line in item.splitlines()] for item in path.read_text("utf-8").split("\n\n")[:-1]
    ]


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path)


def keys(files):
    return [f"task.{key}={value}" for key, value in files.items()]


def by_hand(tmp_path, **settings):
    task = Tagging(Tagging.Config(**settings), Context(work_dir=str(tmp_path)))
    task.prepare()
    task.save_assets(tmp_path)
    task.load_assets(tmp_path)
    return task, task.build_model().eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A fitted run whose files and encoder have gone."""
    folder, data = tmp_path_factory.mktemp("tagging"), tmp_path_factory.mktemp("data")
    run = train(folder / "run", "tagging", *keys(make_files(data)), *FIT, "eval.predictions=conll")
    shutil.copy(data / "val.conll", folder)
    shutil.rmtree(data)
    return run, folder


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lebert", "bert_word_lstm", "bert"])
def test_each_model_fits_20_sentences_and_trains_all_its_parts(tmp_path, files, model):
    settings = *keys(files), f"task.model={model}", "task.lstm_width=16", f"task.test={files['train']}"
    run = train(tmp_path / "run", "tagging", *settings, *FIT, "optim.weight_decay=0")
    assert min(run.metrics[-1][f"test/{name}/f1"] for name in ("base", "ema")) > 0.98
    start, end = weights(train(tmp_path / "start", "tagging", *settings, "train.max_steps=0")), weights(run)
    assert [name for name in start if torch.equal(start[name], end[name])] == []
    parts = {"lebert": {"words", "adapters"}, "bert_word_lstm": {"words", "attention", "lstm"}, "bert": set()}
    assert {name.split(".")[1] for name in end if name.startswith("head.")} == {"emit", "crf"} | parts[model]


def test_validation_counts_entities_beyond_the_maximum_length_as_seqeval_does(exported):
    run, folder = exported
    rows = read_conll(folder / "run/predictions/step-00000060-val-ema.conll")
    gold, found = ([[cells[at] for cells in item] for item in rows] for at in (1, 2))
    assert len(rows[-1]) > 4 * 24
    assert [cells[:2] for item in rows for cells in item] == [
        line.split() for line in (folder / "val.conll").read_text("utf-8").splitlines() if line
    ]
    assert column(run, "val/ema/f1")[60] == pytest.approx(f1_score(gold, found))
    assert f1_score([gold[-1][-40:]], [found[-1][-40:]]) > 0.7


def test_an_empty_line_or_record_keeps_its_place_in_the_output(exported, cli, tmp_path):
    texts = [HAN[:2], "", HAN[2:5]]
    for name, lines in {"in.txt": texts, "in.jsonl": [json.dumps({"text": text}) for text in texts]}.items():
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
        assert cli("predict", exported[0].path, tmp_path / name, "-o", output := tmp_path / "o.jsonl")[0] == 0
        assert [len(json.loads(line)["label"]) for line in output.read_text("utf-8").splitlines()] == [
            2,
            0,
            3,
        ]


@pytest.mark.parametrize("model", ["lebert", "bert_word_lstm", "bert"])
@pytest.mark.parametrize("config", ["lebert-small", "lebert-weibo"])
def test_the_ready_configs_rates_fit_each_model(tmp_path, files, config, model):
    task, built = by_hand(tmp_path, **files, model=model)
    groups = parameter_groups(load_config(config).optim, task_groups(task, built), built)[""]
    assert sum(len(group["params"]) for group in groups) == len(list(built.parameters()))


def test_an_export_tags_new_text_and_a_sentence_does_not_depend_on_the_others(exported, cli, tmp_path):
    run, folder = exported
    assert cli("export", run.path, "-o", tmp_path / "model")[0] == 0
    lines = [f"{OTHERS[:2]} {HAN[2:5]}{OTHERS[3]}", HAN[40:42] + "[SEP]\ufffd" + HAN[0:2], OTHERS * 5]

    def predict(some, output="out.jsonl"):
        (tmp_path / "in.txt").write_text("\n".join(some), "utf-8")
        status, _, error = cli("predict", tmp_path / "model", tmp_path / "in.txt", "-o", tmp_path / output)
        assert status == 0, error
        return [json.loads(line) for line in (tmp_path / output).read_text("utf-8").splitlines()]

    together = predict(lines)
    assert together == [predict([line])[0] for line in lines]
    assert [len(record["label"]) for record in together] == [6, 10, 100]
    span = {"start": 2, "end": 5, "type": "LOC", "text": HAN[2:5], "raw_start": 3, "raw_end": 6}
    assert together[0]["spans"] == [span]
    given, stored = folder / "val.conll", folder / "run/predictions/step-00000060-val-ema.conll"
    assert cli("predict", tmp_path / "model", given, "-o", tmp_path / "a.conll")[0] == 0
    assert cli("eval", tmp_path / "model", f"task.val={given}", "-o", tmp_path / "b.conll")[0] == 0
    assert read_conll(tmp_path / "a.conll") == read_conll(tmp_path / "b.conll") == read_conll(stored)
    status, _, error = cli("predict", tmp_path / "model", given, "-o", tmp_path / "a.xlsx")
    assert (status, ".conll or .jsonl" in error) == (2, True)


def test_a_model_that_finds_no_entity_scores_0_and_says_so(tmp_path, files):
    write_conll(tmp_path / "train.conll", [[(token, "O") for token in HAN[:30]]] * 8)
    tags = {line.split()[-1] for line in (tmp_path / "val.conll").read_text("utf-8").splitlines() if line}
    (tmp_path / "labels").write_text("\n".join(sorted(tags)))
    run = train(tmp_path / "run", "tagging", *keys(files), f"task.labels={tmp_path / 'labels'}")
    assert [run.metrics[-1][f"val/base/{name}"] for name in ("f1", "precision", "recall")] == [0, 0, 0]
    assert "At step 6 the base weights find no entity in val" in run.notes


def test_it_says_how_many_sentences_it_holds_out(tmp_path, files):
    task, _ = by_hand(tmp_path, **files | {"val": None, "val_fraction": 0.25})
    assert [len(task.dataset(split)) for split in ("train", "val")] == [14, 6]
    assert "6 of the 20 sentences are held out" in str(recorded(task.context).take_messages())


@pytest.mark.slow
def test_a_resume_is_exact_and_scores_are_the_same_at_any_worker_count(tmp_path, files):
    whole = train(tmp_path / "whole", "tagging", *keys(files), "eval.batch_size=2")
    train(tmp_path / "cut", "tagging", *keys(files), stop_at=2)
    assert_same_weights(whole, train(tmp_path / "cut", "tagging", *keys(files)))
    again = (
        f"init.weights={whole.path}",
        "init.use=base",
        "init.step=6",
        "train.max_steps=0",
        "eval.batch_size=2",
    )
    three = train(tmp_path / "three", "tagging", *keys(files), *again, workers=3).metrics[-1]
    names = [name for name in three if name.startswith("val/base/")]
    assert "val/base/f1/LOC" in names
    assert [three[name] for name in names] == pytest.approx([whole.metrics[-1][name] for name in names])


@pytest.mark.slow
def test_it_trains_sharded_with_activation_checkpointing(tmp_path, files):
    plain = train(tmp_path / "plain", "tagging", *keys(files), "optim.name=sgd", workers=2)
    sharded = "workers.strategy=fsdp", "workers.activation_checkpointing=true", "optim.name=sgd"
    run = train(tmp_path / "sharded", "tagging", *keys(files), *sharded, workers=2)
    assert_same_weights(plain, run, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "distilbert", "mpnet"])
def test_in_a_batch_each_token_gets_what_the_encoder_gives_its_first_piece(tmp_path, files, kind):
    files |= {"encoder": str(tiny_encoder(tmp_path / kind, kind, ["the"])), "model": "bert"}
    task, model = by_hand(tmp_path, **files)
    sentences = [["the", "walrus", "\u200b", "sat", "the"], ["an"], ["the", "ox"]]  # the third has no piece
    emissions = model(task.collate([task.batcher.sample(tokens) for tokens in sentences]))
    for tokens, found in zip(sentences, emissions, strict=True):
        inputs = task.tokenizer([t.replace("\u200b", "[UNK]") for t in tokens], is_split_into_words=True)
        hidden = model.encoder(torch.tensor([inputs["input_ids"]]))[0][0]
        firsts = [inputs.word_ids().index(at) for at in range(len(tokens))]
        torch.testing.assert_close(found[: len(tokens)], model.head.emit(hidden[firsts]))
    task, model = by_hand(tmp_path, **files | {"model": "lebert", "adapter_layers": [1, 2]})
    with torch.autocast("cpu", torch.bfloat16):
        task.loss(model, task.collate([task.dataset("val")[6]])).backward()
    assert all(part.grad.any() for part in model.head.parameters())


@pytest.mark.parametrize("lowercase", [False, True])
def test_only_with_lower_casing_does_a_word_get_its_vector_in_another_case(tmp_path, files, lowercase):
    write_conll(tmp_path / "train.conll", [[("Ox", "S-PER"), ("sat", "O")]])
    write_conll(tmp_path / "val.conll", [[("Ox", "S-PER")], [("ox", "S-PER")]])
    (tmp_path / "vectors.txt").write_text("Ox 1 -1 1\n")  # of mean square 1, so scaling keeps it
    task, model = by_hand(tmp_path, **files, lowercase=lowercase)
    vectors, val = model.head.words.weight.tolist(), task.dataset("val")
    upper, lower = (vectors[val[number].words[0, 0]] == [1, -1, 1] for number in (0, 1))
    assert (upper, lower) == (True, lowercase)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("task.vectors=null", "lebert needs task.vectors=FILE"),
        ("task.adapter_layers=[3]", "the encoder's last layer is 2"),
        ("task.encoder=/no/such/folder", "task.encoder: /no/such/folder is not"),
        ("task.tag_column=0", "line 1: lines have 2 columns"),
    ],
)
def test_bad_settings_are_named(tmp_path, files, setting, problem):
    with pytest.raises(InputError, match=problem):
        train(tmp_path / "run", "tagging", *keys(files), setting)
