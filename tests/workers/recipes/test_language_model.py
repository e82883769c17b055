import gzip
import json

import pytest
import torch
import transformers

from harness import column, train
from raywake import InputError
from raywake.recipes.common import hub
from raywake.recipes.language_model.model import Transformer
from raywake.recipes.language_model.task import LanguageModel
from raywake.recipes.language_model.text import IGNORED, Windows, released_chunks, text_bytes, text_files

TEXT = "the quick brown fox jumps over the lazy dog. \n"


def test_a_position_sees_only_the_past_and_knows_its_order():
    model, tokens = (
        Transformer(16, 1, 2, 8, 0.0),
        torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9], [2, 1, 3, 4]]),
    )
    logits = model(tokens)
    torch.testing.assert_close(logits[0, :3], logits[1, :3])
    assert (logits[0, 3] - logits[2, 3]).abs().max() > 1e-3


@pytest.mark.parametrize("length", [2, 9, 10, 17, 200])
def test_each_byte_but_the_first_is_a_target_once(length):
    targets = [
        int(byte) for window in Windows(bytes(range(length)), 8) for byte in window[1:] if byte != IGNORED
    ]
    assert sorted(targets) == list(range(1, length))


def hold_out(files, fraction, split):
    return b"".join(released_chunks(files, fraction, split == "val"))


def test_a_released_run_holds_files_out_whole_if_there_are_enough(tmp_path):
    for index in range(20):
        (tmp_path / f"{index:02}.txt").write_bytes(bytes([65 + index]) * 10)
    (tmp_path / ".hidden").write_bytes(b"\0")
    files = text_files([str(tmp_path)])
    assert hold_out(files, 0.1, "val") == b"J" * 10 + b"T" * 10
    assert len(train_text := hold_out(files, 0.1, "train")) == 180
    assert not set(train_text) & set(b"JT")
    assert [hold_out(files[:2], 0.1, split) for split in ("train", "val")] == [b"A" * 9 + b"B" * 9, b"AB"]


@pytest.mark.parametrize(
    "data", ["é\r\nb".encode("utf-8-sig"), "é\nb".encode("utf-16"), gzip.compress("é\rb".encode(), mtime=0)]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert text_bytes(tmp_path / "text") == "é\nb".encode()


def test_bytes_that_are_not_utf_8_are_learned_as_they_are(tmp_path):
    (tmp_path / "text").write_bytes(b"caf\xe9\r\n\xed\xa0\x80\xc3")
    assert text_bytes(tmp_path / "text") == b"caf\xe9\n\xed\xa0\x80\xc3"


def test_files_are_sorted_folder_by_folder(tmp_path):
    names = ["_first", "a/z", "a-b/c", "a.txt"]
    for name in [*names, "__pycache__/x.pyc"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert text_files([str(tmp_path), f"{tmp_path}/a*"]) == [tmp_path / name for name in names]


@pytest.mark.parametrize(
    ("data", "message"), [(b"\x89PNG\0", "text.txt is not text"), (b"", "0 bytes of text")]
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    (tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        LanguageModel(LanguageModel.Config(files=str(tmp_path / "text.txt"))).dataset("train")


def test_learns_a_users_text_and_continues_it(cli, tmp_path):
    (tmp_path / "a [1].txt").write_text(TEXT * 100)
    settings = (
        "task.files=a [1].txt",
        "task.context=16",
        "task.width=32",
        "train.max_steps=120",
        "eval.every=120",
    )
    run = train(tmp_path / "run", "language_model", *settings, "checkpoint.every=null", directory=tmp_path)
    assert column(run, "val/ema/loss")[120] < 0.5
    (tmp_path / "a [1].txt").unlink()
    (tmp_path / "prompts").write_text("the quick\n\njumps o\n")
    options = "-o", tmp_path / "out.jsonl", "task.temperature=0", "task.new_bytes=6"
    assert cli("predict", run.path, tmp_path / "prompts", *options)[0] == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == [{"prompt": "the quick", "text": " brown"}, {"prompt": "jumps o", "text": "ver th"}]


def test_text_beside_an_index_of_another_kind_is_still_text(tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"pages": [TEXT] * 9}))
    assert isinstance(LanguageModel(LanguageModel.Config(files=str(tmp_path))).dataset("train"), Windows)


@pytest.mark.slow
def test_a_compiled_hugging_face_model_gives_attention_no_mask():
    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    def logits(tokens):
        with hub.one_sequence_a_row():
            return model(input_ids=tokens, use_cache=False).logits

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    model, tokens, graphs = transformers.GPT2LMHeadModel(config).eval(), torch.randint(8, (2, 8)), []
    search = transformers.masking_utils.find_packed_sequence_indices
    torch.testing.assert_close(
        torch.compile(logits, backend=keep, fullgraph=True)(tokens), model(tokens).logits
    )
    (attention,) = (node for node in graphs[0].graph.nodes if "scaled_dot_product" in str(node.target))
    assert (attention.kwargs["attn_mask"], attention.kwargs["is_causal"]) == (None, True)
    assert transformers.masking_utils.find_packed_sequence_indices is search


def test_text_is_refused_with_the_reason_why_the_models_tokenizer_did_not_load(tmp_path, monkeypatch):
    def lacks_a_package(*arguments, **options):
        raise ImportError("It needs sentencepiece.")

    transformers.GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=2).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT * 200)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lacks_a_package)
    task = {"name": "language_model", "model": str(tmp_path / "model"), "files": str(tmp_path / "text.txt")}
    with pytest.raises(
        InputError, match=r"task\.tokenizer\..* no tokenizer that loads\. It needs sentencepiece"
    ):
        train(tmp_path / "run", {"task": task, "train": {"max_steps": 1}})
