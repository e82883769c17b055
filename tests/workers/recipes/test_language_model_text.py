"""Documents, and text through a tokenizer: in pieces, once for a run, and the same after a resume."""

import csv
import gzip
import io
import json
import os
import shutil
import tarfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from harness import REPOSITORY, assert_same_weights, column, make_job, train
from raywake import InputError
from raywake.checkpoint.assets import store_assets
from raywake.files import StoragePath
from raywake.recipes.language_model import prepared, store, tokenizing
from raywake.recipes.language_model.corpus import Corpus
from raywake.recipes.language_model.prepared import in_memory
from raywake.recipes.language_model.task import LanguageModel
from raywake.recipes.language_model.text import Windows

LICENSE = (REPOSITORY / "LICENSE").read_text()
TEXT = (
    LICENSE + "".join(f"第{n * n}行没有空格的中文句子。" for n in range(150)) + "x = 1  # 😀<eos>\n\n\t" * 80
)
DOCUMENTS = ['The "first" one.\nIt has two lines.', "Café, the second."]
SHORT = "task.width=8", "task.layers=1", "task.context=16", "eval.limit_batches=2"


def make_tokenizer(kind="bytes", eos="<eos>"):
    """One of each family: GPT-2's, Llama's, which sees no words, T5's and BERT's."""
    options = {"vocab_size": 700, "special_tokens": ["<unk>", "<eos>"], "show_progress": False}
    model, trainer, splitter = {
        "bytes": (models.BPE(), trainers.BpeTrainer(**options), pre_tokenizers.ByteLevel(False)),
        "prefixed": (models.BPE(), trainers.BpeTrainer(**options, max_token_length=12), None),
        "unigram": (
            models.Unigram(),
            trainers.UnigramTrainer(**options, unk_token="<unk>"),
            pre_tokenizers.Metaspace(),
        ),
        "words": (
            models.WordPiece(unk_token="<unk>"),
            trainers.WordPieceTrainer(**options),
            pre_tokenizers.Whitespace(),
        ),
    }[kind]
    tokenizer = tokenizers.Tokenizer(model)
    if splitter is None:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(TEXT.splitlines(keepends=True), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def keys(tmp_path, tokenizer):
    """A short run on `text.txt` with a tokenizer."""
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "text.txt").write_text(LICENSE)
    return f"task.files={tmp_path / 'text.txt'}", f"task.tokenizer={tmp_path / 'tokenizer'}", *SHORT


@pytest.mark.parametrize("kind", ["bytes", "prefixed", "unigram", "words"])
def test_pieces_give_the_tokens_of_one_call(monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "PIECE", 300)
    monkeypatch.setattr(tokenizing, "BATCH_BYTES", 2000)
    tokenizer, data = make_tokenizer(kind), TEXT.encode()
    chunks = [
        data[start : start + 1001] for start in range(0, len(data), 1001)
    ]  # some end inside a character
    arrays = list(tokenizing.tokenize(chunks, tokenizer))
    assert [token for array in arrays for token in array] == tokenizer.encode(TEXT)
    assert max(map(len, arrays)) < 2600


def test_an_endless_word_loses_nothing(monkeypatch, tokenizer):
    monkeypatch.setattr(tokenizing, "PIECE", 300)
    monkeypatch.setattr(tokenizing, "_PLACES", [])
    found = tokenizer.convert_ids_to_tokens(in_memory([b"License" * 300], tokenizer).tolist())
    assert "".join(found) == "License" * 300


def save_table(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".tar":
        with tarfile.open(path, "w") as tar:
            for number, row in enumerate(rows):
                for ending, text in {"url": row["url"], "txt": row["text"]}.items():
                    if text is not None:
                        member = tarfile.TarInfo(f"{number}.{ending}")
                        member.size = len(text.encode())
                        tar.addfile(member, io.BytesIO(text.encode()))
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        text = json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return str(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.json", "a.parquet", "a.csv", "a.tar"])
def test_documents_are_their_text_and_an_end(tmp_path, tokenizer, name):
    rows = [{"url": "a", "text": text} for text in [DOCUMENTS[0], None, DOCUMENTS[1]]]
    corpus, notes = Corpus([save_table(tmp_path / name, rows)]), []
    assert in_memory(corpus.stream(notes.append), None).tobytes().decode() == "\n\n".join([*DOCUMENTS, ""])
    assert notes[0].startswith(
        f"Rows without text are left out: 1, of which the first is {tmp_path / name}, "
    )
    assert in_memory(corpus.stream(), tokenizer).tolist() == tokenizer.encode("<eos>".join([*DOCUMENTS, ""]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_the_recipe_takes_such_files_for_documents(tmp_path, name):
    path = save_table(tmp_path / name, [{"url": "a", "text": text, "tokens": ["a"]} for text in DOCUMENTS])
    task = LanguageModel(LanguageModel.Config(files=path, val_fraction=0, context=200))
    task.prepare()
    (window,) = task.dataset("train")
    assert bytes(window[window >= 0].tolist()).decode() == "\n\n".join([*DOCUMENTS, ""])


def test_without_an_end_token_a_blank_line_ends_a_document():
    tokenizer = make_tokenizer(eos=None)
    wanted = tokenizer.encode("the\n\n") + tokenizer.encode("work\n\n")
    assert in_memory([b"the", None, b"work", None], tokenizer).tolist() == wanted


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1, "body": "a"}], r"line 1 has no column text, only: id, body\. Set task\.column"),
        ([{"text": "a"}, {"text": ["b"]}], r"line 2: text must be text; got \['b'\]"),
        ([{"input_ids": [1]}], "line 1 .* `raywake shard write`"),
    ],
)
def test_a_table_without_text_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"a\.jsonl, {message}"):
        list(Corpus([save_table(tmp_path / "a.jsonl", rows)]).stream())


def test_documents_are_held_out_by_their_text_or_else_their_ends(tmp_path):
    def split(texts, held_out):
        path = save_table(tmp_path / "a.jsonl", [{"body": text} for text in texts])
        return [chunk.decode() for chunk in Corpus([path], "body", 0.1, held_out).stream() if chunk]

    texts = [f"document {number}" for number in range(1000)]
    held = split(texts, True)
    assert 70 < len(held) < 130
    assert sorted(held + split(texts, False)) == sorted(texts)
    assert split(["new", *texts[::-1], *texts], True)[-2 * len(held) :] == held[::-1] + held
    assert (split(["0123456789"], False), split(["0123456789"], True)) == (["012345678"], ["9"])


def test_a_run_has_the_windows_of_one_call_and_a_resume_tokenizes_nothing(
    tmp_path, monkeypatch, tokenizer, keys
):
    monkeypatch.setattr(store, "BLOCK", 7)
    whole = train(tmp_path / "whole", "language_model", *keys)
    train(tmp_path / "run", "language_model", *keys, stop_at=3)
    monkeypatch.delattr(prepared, "tokenize")
    os.utime(tmp_path / "text.txt", (1, 1))  # as after a copy
    run = train(tmp_path / "run", "language_model", *keys)
    assert_same_weights(run, whole)
    assert "changed" not in run.notes
    task = make_job(run.path, "language_model", *keys).open_task(tmp_path / "assets")
    cut = len(LICENSE) * 9 // 10
    for split, text in {"train": LICENSE[:cut], "val": LICENSE[cut:]}.items():
        wanted = Windows(pa.array(tokenizer.encode(text)).to_numpy(), 16)
        assert [*map(list, task.dataset(split))] == [*map(list, wanted)]


@pytest.mark.slow
def test_changed_text_is_refused_by_a_resume_and_scored_by_eval(cli, tmp_path, keys):
    def score():
        status, out, err = cli("eval", tmp_path / "run", "--json")
        assert status == 0, err
        return out

    whole = train(tmp_path / "whole", "language_model", *keys)
    train(tmp_path / "run", "language_model", *keys, stop_at=3)
    status = (tmp_path / "text.txt").stat()
    (tmp_path / "text.txt").write_text(LICENSE.swapcase())
    os.utime(tmp_path / "text.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"The train text has changed .*text\.txt\)\. Put the text back"):
        train(tmp_path / "run", "language_model", *keys)
    (tmp_path / "text.txt").write_text(LICENSE, newline="\r\n")
    assert_same_weights(train(tmp_path / "run", "language_model", *keys), whole)
    (tmp_path / "text.txt").write_text(LICENSE.swapcase())
    changed = score()
    (tmp_path / "text.txt").unlink()
    gone = score()
    (tmp_path / "text.txt").write_text(LICENSE)
    shutil.rmtree(tmp_path / "run/prepared")
    assert gone == score() != changed


@pytest.mark.parametrize("as_bytes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_without_stored_tokens_a_resume_needs_the_same_text(tmp_path, keys, as_bytes):
    keys = [key for key in keys if not (as_bytes and "task.tokenizer" in key)]
    whole = train(tmp_path / "whole", "language_model", *keys)
    train(tmp_path / "run", "language_model", *keys, stop_at=3)
    shutil.rmtree(tmp_path / "run/prepared")
    (tmp_path / "text.txt").write_text(LICENSE.replace("Apache", "Apachy"))
    with pytest.raises(InputError, match=r"The train text has changed .*text\.txt\)\. Put the text back"):
        train(tmp_path / "run", "language_model", *keys)
    (tmp_path / "text.txt").write_text(LICENSE, newline="\r\n")
    assert_same_weights(train(tmp_path / "run", "language_model", *keys), whole)


def test_a_run_of_the_first_format_goes_on_reading_json_as_text(tmp_path):
    path = save_table(tmp_path / "a.jsonl", [{"text": text} for text in DOCUMENTS])
    (tmp_path / "old").mkdir()
    fields = {"version": 1, "vocabulary": 256, "context": 200, "tokenizer": False}
    (tmp_path / "old/language_model.json").write_text(json.dumps(fields))
    store_assets(StoragePath.at(tmp_path / "run"), tmp_path / "old")
    job = make_job(tmp_path / "run", "language_model", f"task.files={path}", "task.val_fraction=0")
    (window,) = job.open_task(tmp_path / "assets").dataset("train")
    assert bytes(window[window >= 0].tolist()) == (tmp_path / "a.jsonl").read_bytes()


def test_workers_read_a_runs_tokens_from_s3(tmp_path, s3, keys):
    path = save_table(tmp_path / "a.parquet", [{"text": text} for text in LICENSE.split("\n\n")])
    StoragePath.at(f"{s3.uri}/documents").upload(tmp_path / "a.parquet", "a.parquet")
    local = train(tmp_path / "run", "language_model", *keys, f"task.files={path}")
    remote = *keys, f"task.files={s3.uri}/documents"
    train(f"{s3.uri}/run", "language_model", *remote, stop_at=3)
    StoragePath.at(s3.uri).delete("documents")
    run = train(f"{s3.uri}/run", "language_model", *remote, workers=2)
    assert "The train text can no longer be read" in run.notes
    for name in ("train/loss", "val/ema/loss"):
        assert column(run, name) == pytest.approx(column(local, name), rel=1e-4)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_whole_table_in_one_object_is_refused(tmp_path, orient, indent):
    pd.DataFrame({"text": DOCUMENTS}).to_json(tmp_path / "a.json", orient=orient, indent=indent)
    with pytest.raises(InputError, match=r"a\.json holds a whole table in one object.*records"):
        list(Corpus([str(tmp_path)]).stream())


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "id,Text\n1,a\n"), ("a.tsv", "body\n"), ("a.json", '[{"Text": "a"}]'), ("a.json", "{\n}")],
)
def test_a_table_that_is_read_as_plain_text_is_warned_of(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    notes = []
    assert b"".join(Corpus([str(tmp_path)]).stream(notes.append)).decode() == text
    (note,) = notes
    assert name in note
    assert "task.column" in note


def test_sparks_files_are_skipped_and_source_code_is_not(tmp_path):
    kept, left = ["__init__.py", "_posts/a.md", "_version.py"], ["_SUCCESS", "_committed_1", "_temporary/0/a"]
    for name in kept + left:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    for pattern in (tmp_path, tmp_path / "*"):
        assert Corpus([str(pattern)]).files == [tmp_path / name for name in kept]
    assert len(Corpus([str(tmp_path / "_SUCCESS"), str(tmp_path / "_temporary")]).files) == 2
