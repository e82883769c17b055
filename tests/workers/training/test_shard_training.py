"""Runs that read shards, and the two recipes on them."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import assert_same_weights, column, make_job, train, weights
from raywake import InputError
from raywake.recipes.common import holdout
from raywake.recipes.language_model.model import Transformer
from raywake.recipes.language_model.text import IGNORED
from raywake.recipes.language_model.tokens import fold
from raywake.streaming import ShardWriter
from raywake.training import preflight
from shards import picture
from tasks import points


def write_points(folder, count=21):
    for split, size in {"train": count, "val": 11}.items():
        columns = {"id": "int", "x": "ndarray:float32:4", "y": "float32"}
        with ShardWriter(f"{folder}/{split}", columns, "zstd", size_limit=400, overwrite=True) as writer:
            for row in points(split, size):
                writer.write(row)
    return f"task.file={folder}"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_a_resumed_run_is_bit_identical_with_another_cache_and_loader_workers(tmp_path, workers):
    settings = write_points(tmp_path / "data"), "train.max_steps=8", "data.lanes=2", "data.window=4"
    straight = train(tmp_path / "straight", "FromShards", *settings, workers=workers)
    assert min(column(straight, "train/prefetch_depth").values()) >= 0
    assert 0 < max(column(straight, "train/data_wait").values()) < 1
    train(tmp_path / "run", "FromShards", *settings, workers=workers, stop_at=2)
    other = f"data.cache_dir={tmp_path / 'cache'}", "data.cache_limit=1MB", "data.loader_workers=2"
    assert_same_weights(train(tmp_path / "run", "FromShards", *settings, *other, workers=workers), straight)
    assert list(tmp_path.glob("cache/*/*.mds"))


def test_other_shards_or_lanes_do_not_resume_and_a_small_cache_fails_before_workers_start(tmp_path):
    data = write_points(tmp_path / "data", 64)
    train(tmp_path / "run", "FromShards", data, stop_at=2)
    with pytest.raises(InputError, match=r"data\.lanes was None"):
        train(tmp_path / "run", "FromShards", data, "data.lanes=2")
    job = make_job(tmp_path / "run", "FromShards", data, "data.cache_limit=1300")
    with pytest.raises(
        InputError, match=r"data\.cache_limit is 1\.3KB.* set data\.lanes=1 and data\.window="
    ):
        preflight.ray_datasets(job, tmp_path / "assets", 1, print)
    index = tmp_path / "data/train/index.json"
    index.write_text(json.dumps({"version": 2, "shards": json.loads(index.read_text())["shards"][::-1]}))
    with pytest.raises(InputError, match=r"training data has changed.*files have other contents"):
        train(tmp_path / "run", "FromShards", data)


def counting(count, length, start=0):
    """Tokens from 1000 to 1019, each of which follows from the one before."""
    return [1000 + (np.arange(length, dtype=np.uint16) + start + 7 * n) % 20 for n in range(count)]


def write_tokens(location, rows, encoding="ndarray:uint16", name="tokens"):
    with ShardWriter(location, {name: encoding, "id": "int"}, "zstd", size_limit="2kb") as writer:
        for number, row in enumerate(rows):
            writer.write({name: row.tobytes() if encoding == "bytes" else row, "id": number})
    return location


@pytest.mark.parametrize("length", [0, 1, 2, 5, 6, 13])
def test_each_token_of_a_sample_but_the_first_is_a_target_once(length):
    rows = fold([np.arange(length), np.arange(3)], 4, 13)
    assert [token for token in rows[:, 1:].flat if token != IGNORED] == [*range(1, length), 1, 2]
    assert rows.shape[1] <= 5


def test_the_built_in_model_trains_from_token_shards_on_s3(tmp_path, s3):
    val = [row[: 3 + n] for n, row in enumerate(counting(9, 17, 3))]
    settings = [
        f"task.files={write_tokens(f'{s3.uri}/train', counting(200, 17), 'ndarray:uint16:17')}",
        f"task.val_files={write_tokens(f'{s3.uri}/val', val, 'bytes')}",
        *(
            "task.token_dtype=uint16",
            "task.width=16",
            "train.max_steps=60",
            "eval.every=60",
            "checkpoint.every=null",
        ),
    ]
    with pytest.raises(InputError, match=r"token 1016, but the model has 256\. Set task\.vocabulary"):
        train(tmp_path / "run", "language_model", *settings)
    run = train(tmp_path / "run", "language_model", *settings, "task.vocabulary=1020", workers=2)
    (model := Transformer(16, 2, 4, 16, 0.0, 1020)).load_state_dict(weights(run))
    rows = [torch.tensor(row.astype(int)) for row in val]
    losses = [F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none") for row in rows]
    assert column(run, "val/base/loss")[60] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    assert column(run, "val/base/loss")[60] < math.log(20) / 2


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_hugging_face_model_trains_from_mixed_shards_and_predicts(cli, tmp_path, family):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 8,
    }
    config = getattr(transformers, f"{family}Config")(
        vocab_size=1020, bos_token_id=0, eos_token_id=0, **sizes
    )
    config.intermediate_size = 32
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    if family == "Llama":
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(1020)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    parts = [str(write_tokens(tmp_path / str(n), counting(50, 13, n), name="input_ids")) for n in (0, 1)]
    settings = (
        f"task.files={parts}",
        "task.weights=[3, 1]",
        f"task.model={tmp_path / 'model'}",
        "optim.lr=0.03",
    )
    length = "train.max_steps=60", "eval.every=60", "checkpoint.every=null"
    run = train(tmp_path / "run", "language_model", *settings, *length)
    assert column(run, "val/ema/loss")[60] < 0.5

    assert cli("export", run.path, "-o", tmp_path / "out")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported(torch.tensor([[1003, 1004]])).logits[0, -1].argmax() == 1005
    (tmp_path / "prompts").write_text("1018 1019\n")
    options = "-o", tmp_path / "out.jsonl", "task.temperature=0", "task.new_bytes=2"
    status, _, err = cli("predict", tmp_path / "out", tmp_path / "prompts", *options)
    if family == "Llama":
        assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "1000 1001"
    else:
        assert (status, "task.tokenizer" in err) == (2, True)


@pytest.mark.parametrize("named", [True, False])
def test_classification_trains_from_image_shards_that_are_sorted_by_class(cli, tmp_path, named):
    names = ["blue", "green", "red"]
    options = {"size_limit": "1kb", "metadata": {"classes": names} if named else None}
    with ShardWriter(tmp_path / "s", {"image": "png", "label": "int32"}, **options) as writer:
        for label, name in enumerate(names):
            for number in range(30):
                writer.write({"image": picture(name, (8 + number % 3, 8)), "label": label})
    settings = f"task.train={tmp_path / 's'}", "task.width=4", "train.max_steps=30", "eval.every=30"
    run = train(tmp_path / "run", "classification", *settings, "checkpoint.every=null")
    assert column(run, "val/base/accuracy")[30] == 1
    assert column(run, "train/epoch")[10] == 1  # of the images that are not held out
    (tmp_path / "new.png").write_bytes(picture("red"))
    assert cli("predict", run.path, tmp_path / "new.png", "-o", tmp_path / "out.jsonl")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["label"] == ("red" if named else 2)
    with pytest.raises(InputError, match=r"has the class (red|2), which"):
        train(tmp_path / "other", "classification", *settings, "task.classes=2")


def test_nothing_is_held_out_of_shards_that_validation_could_not_afford_to_fetch(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_BYTES", 1000)
    settings = f"task.files={write_tokens(tmp_path / 's', counting(40, 9))}", "task.vocabulary=1020"
    with pytest.raises(InputError, match=r"Give task\.val_files shards of its own"):
        train(tmp_path / "run", "language_model", *settings)
    assert train(tmp_path / "run", "language_model", *settings, "task.val_fraction=0").status == "finished"
