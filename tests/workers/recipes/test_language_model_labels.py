"""`labels` and `attention_mask` in token shards, against transformers' own loss."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers

from harness import assert_same_weights, column, train, weights
from raywake import InputError
from raywake.recipes.language_model.task import LanguageModel
from raywake.streaming import ShardWriter

LENGTH = 12
ROWS = [np.random.default_rng(size).integers(1, 40, size) for size in (12, 5, 9, 7)]
PROMPT = 3


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=LENGTH, initializer_range=0.5
    )
    return transformers.GPT2LMHeadModel(config).eval()


def padded(row, left=False, prompt=PROMPT):
    sides = (LENGTH - len(row), 0) if left else (0, LENGTH - len(row))
    labels = np.pad(np.where(np.arange(len(row)) < prompt, -100, row), sides, constant_values=-100)
    return {"input_ids": np.pad(row, sides), "attention_mask": np.pad(row * 0 + 1, sides), "labels": labels}


def loss_of(model, samples, **keys):
    task = LanguageModel(LanguageModel.Config(model="gpt2", **{"context": LENGTH} | keys))
    task.vocabulary = 40
    total, count = task.loss(model, task.collate(samples))
    return (total / count).item()


def reference(model, samples):
    batch = {name: torch.tensor(np.stack([sample[name] for sample in samples])) for name in samples[0]}
    return model(**batch, position_ids=(batch["attention_mask"].cumsum(1) - 1).clamp(min=0)).loss.item()


@pytest.mark.parametrize("left", [False, True])
def test_prompts_and_padding_are_not_scored(gpt2, left):
    samples = [padded(row, left) for row in ROWS]
    assert loss_of(gpt2, samples) == pytest.approx(reference(gpt2, samples), rel=1e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda sample: {name: sample[name].tolist() for name in sample},
        lambda sample: sample | {"labels": np.append(sample["labels"][1:], -100)},
        lambda sample: sample | {"labels": np.where(sample["attention_mask"], sample["labels"], 0)},
        lambda sample: sample | {"input_ids": np.where(sample["attention_mask"], sample["input_ids"], -1)},
        lambda sample: sample | {"attention_mask": sample["attention_mask"] > 0},
        lambda sample: sample | {"attention_mask": None},
        lambda sample: {
            name: sample[name].astype(kind).tobytes() for name, kind in zip(sample, "HBi", strict=True)
        },
    ],
    ids=["lists", "shifted", "labelled padding", "no pad token", "booleans", "no mask", "bytes"],
)
def test_other_forms_score_alike(gpt2, form):
    samples = [padded(row) for row in ROWS]
    found = loss_of(gpt2, [*map(form, samples)], token_dtype="uint16")
    assert found == pytest.approx(reference(gpt2, samples), rel=1e-5)


@pytest.mark.parametrize("labels", [None, 1, "positive"])
def test_a_mask_alone_leaves_out_the_padding(gpt2, labels):
    samples = [padded(row, left=True) | {"labels": labels} for row in ROWS]
    wanted = reference(gpt2, [padded(row, prompt=0) for row in ROWS])
    assert loss_of(gpt2, samples) == pytest.approx(wanted, rel=1e-5)


def test_sequences_that_the_mask_numbers_do_not_see_each_other(gpt2):
    packed = {"input_ids": np.concatenate([ROWS[1], ROWS[3]]), "attention_mask": [1] * 5 + [2] * 7}
    wanted = reference(gpt2, [padded(row, prompt=0) for row in (ROWS[1], ROWS[3])])
    assert loss_of(gpt2, [packed]) == pytest.approx(wanted, rel=1e-5)


def test_labels_follow_a_sample_through_its_windows(gpt2):
    row = torch.tensor(ROWS[2])  # nine tokens in windows of three targets; the last four are learned
    losses = [
        F.cross_entropy(gpt2(row[None, start:at]).logits[0, -1], row[at])
        for start, at in [(3, 5), (3, 6), (6, 7), (6, 8)]
    ]
    found = loss_of(gpt2, [padded(ROWS[2], left=True, prompt=5)], context=3)
    assert found == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1, 2]}, r"2 labels and 12 tokens\. .*task\.label_column=null"),
        ({"labels": [0, 1] * 6}, "column labels must hold each token"),
        ({"attention_mask": [1, 1]}, "attention_mask must have a 0 or a 1 for each of a sample's 12"),
    ],
)
def test_columns_that_do_not_fit_the_tokens_are_refused(gpt2, change, message):
    with pytest.raises(InputError, match=message):
        loss_of(gpt2, [padded(ROWS[0]) | change])


def write(path, samples):
    if path.suffix == ".parquet":
        rows = [{"text": "a", "tokens": ["a"]} | sample for sample in samples]
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
    elif path.suffix == ".tar":
        with tarfile.open(path, "w") as tar:
            for number, sample in enumerate(samples):
                for name, value in sample.items():
                    np.save(data := io.BytesIO(), value)
                    member = tarfile.TarInfo(f"{number}.{name}.npy")
                    member.size = data.tell()
                    tar.addfile(member, io.BytesIO(data.getvalue()))
    else:
        with ShardWriter(path, dict.fromkeys(samples[0], "ndarray:int64")) as writer:
            for sample in samples:
                writer.write(sample)
    return str(path)


@pytest.mark.parametrize("suffix", ["", ".parquet", ".tar"])
def test_a_run_scores_shards_with_and_without_labels(tmp_path, gpt2, suffix):
    gpt2.save_pretrained(tmp_path / "gpt2")
    labelled = [padded(row, left=True) for row in ROWS]
    bare = [{"input_ids": row, "other": row[:1]} for row in ROWS]
    files = [write(tmp_path / f"labelled{suffix}", labelled), write(tmp_path / f"bare{suffix}", bare)]
    keys = f"task.files={files}", f"task.val_files={files}", f"task.test_files={files[0]}", "optim.lr=1e-12"
    run = train(
        tmp_path / "run", "language_model", *keys, f"task.model={tmp_path / 'gpt2'}", "train.max_steps=1"
    )
    wanted = reference(gpt2, labelled + [padded(row, prompt=0) for row in ROWS])
    assert column(run, "val/base/loss")[1] == pytest.approx(wanted, rel=1e-5)
    assert column(run, "test/base/loss")[1] == pytest.approx(reference(gpt2, labelled), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
def test_a_run_on_files_in_place_resumes_exactly(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [padded(row, prompt=prompt) for row in ROWS for prompt in range(5)])
    keys = f"task.files={path}", "task.width=8"
    train(tmp_path / "run", "language_model", *keys, stop_at=2)
    assert_same_weights(*(train(tmp_path / name, "language_model", *keys) for name in ("run", "whole")))


def test_samples_with_nothing_to_learn_do_no_harm_unless_all_are_so(tmp_path):
    samples = [padded(ROWS[0]), padded(ROWS[1], prompt=LENGTH)]
    keys = "task.val_fraction=0", "train.batch_size=1", "task.width=8", "train.max_steps=2"
    run = train(tmp_path / "run", "language_model", f"task.files={write(tmp_path / 'a', samples)}", *keys)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    with pytest.raises(InputError, match="labels leave no token to learn"):
        train(tmp_path / "none", "language_model", f"task.files={write(tmp_path / 'b', samples[1:])}", *keys)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("suffix", ["", ".parquet", ".tar"])
def test_trls_masks_say_what_to_learn(tmp_path, gpt2, name, suffix):
    labelled = [padded(row, left=True) for row in ROWS]
    masked = [dict(sample) for sample in labelled]
    for sample in masked:
        sample[name] = (sample.pop("labels") >= 0).astype(np.int64)
    task = LanguageModel(LanguageModel.Config(files=write(tmp_path / f"a{suffix}", masked), val_fraction=0))
    samples = list(task.dataset("train"))
    assert loss_of(gpt2, samples) == pytest.approx(reference(gpt2, labelled), rel=1e-5)
    whole = reference(gpt2, [padded(row, prompt=0) for row in ROWS])
    assert loss_of(gpt2, samples, label_column=None) == pytest.approx(whole, rel=1e-5)
    task.load_assets(tmp_path)  # without any, it is a released run
    assert isinstance(task.collate(samples), torch.Tensor)


def test_a_token_is_learned_only_if_labels_and_masks_all_allow_it(gpt2):
    places = np.arange(LENGTH)
    masks = {"completion_mask": places != 5, "assistant_masks": places != 7}
    sample = padded(ROWS[0])
    wanted = reference(gpt2, [sample | {"labels": np.where(np.isin(places, [5, 7]), -100, sample["labels"])}])
    assert loss_of(gpt2, [sample | masks]) == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(InputError, match="completion_mask must have a 0 or a 1 for each of a sample's 12"):
        loss_of(gpt2, [sample | {"completion_mask": [1]}])
