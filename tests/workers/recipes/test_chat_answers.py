"""From a file of chats to the tokens that are learned."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chat_files import CHATML, MARKED, random_chats, tiny_tokenizer, turns, write_jsonl
from raywake import InputError
from raywake.recipes.language_model.chat.answers import marked
from raywake.recipes.language_model.chat.reading import chat_files, read_chats

CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}
WITH_CALLS = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
)


def shown(path, template=CHATML):
    """Each sequence as text, with what is learned in brackets."""
    tokenizer, texts = tiny_tokenizer(template), []
    for chat in read_chats(path, None):
        for tokens, learned in marked(chat, tokenizer):
            pairs = zip(tokens.tolist(), learned, strict=True)
            parts = [f"[{tokenizer.decode(it)}]" if flag else tokenizer.decode(it) for it, flag in pairs]
            texts.append("".join(parts).replace("][", ""))
    return texts


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "chats.jsonl", rows)


def test_the_mask_is_the_one_that_generation_markers_give(file):
    hard = [
        turns("red", "red", "red", "red"),
        turns("<|start|>assistant\ncat", "<|end|> dog"),
        turns("a", ""),
    ]
    rows = [*random_chats(30), *({"messages": messages} for messages in hard)]
    tokenizer = tiny_tokenizer()
    for row, chat in zip(rows, read_chats(file(*rows), None), strict=True):
        expected = tokenizer.apply_chat_template(
            row["messages"], chat_template=MARKED, return_assistant_tokens_mask=True
        )
        ((tokens, learned),) = marked(chat, tokenizer)
        assert (tokens.tolist(), learned.tolist()) == (expected["input_ids"], expected["assistant_masks"])


def test_pairs_and_weights_learn_only_what_they_name(file):
    first, second, *rest = turns("a", "b", "c", "d", "e")
    rows = [
        {"prompt": [first, second, rest[0]], "completion": [rest[1]]},
        {"messages": [first, second | {"weight": 0}, *rest]},
    ]
    asked = "<|start|>user\na<|end|>\n<|start|>assistant\n"
    whole = f"{asked}b<|end|>\n<|start|>user\nc<|end|>\n<|start|>assistant\n[d<|end|>\n]"
    assert shown(file(*rows, {"prompt": "a", "completion": "b"})) == [whole, whole, f"{asked}[b<|end|>\n]"]


def test_a_system_column_and_a_train_flag_are_followed(tmp_path):
    system, messages = {"role": "system", "content": "blue"}, turns("cat", "red", "dog", "green")
    messages[1]["train"] = False
    rows = [
        {"system": "blue", "prompt": "cat", "completion": "red"},
        {"system": "blue", "messages": messages},
    ]
    pair, chat = read_chats(write_jsonl(tmp_path / "chats.jsonl", rows), None)
    assert (pair.messages, pair.answers) == ([system, *turns("cat", "red")], [2])
    assert (chat.messages, chat.answers) == ([system, *turns("cat", "red", "dog", "green")], [4])


def test_without_a_template_a_pair_is_joined_and_a_chat_is_refused(file):
    pairs = {"prompt": "cat:", "completion": " dog"}, {"prompt": "cat ", "completion": "dog"}
    assert shown(file(*pairs), None) == ["cat:[ dog<eos>]", "cat[ dog<eos>]"]
    with pytest.raises(InputError, match="line 1, message 2: one token holds both"):
        shown(file({"prompt": "cat gre", "completion": "en"}), None)
    with pytest.raises(InputError, match="line 1 is a chat, but the tokenizer has no chat template"):
        shown(file({"messages": turns("a", "b")}), None)


def test_an_answer_that_later_turns_rewrite_gets_a_sequence_of_its_own(file):
    forgets = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('!')[-1] }};"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    assert shown(file({"messages": turns("1", "hm!2", "3", "oh!4")}), forgets) == [
        "u:1;a:[hm!2;]",
        "u:1;a:2;u:3;a:[oh!4;]",
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("assistant\n", "assistant\n<think>"), "prompt for it has '<think>'"),
        (CHATML.replace("if add_generation_prompt", "if true"), "generation prompt after every chat"),
        (CHATML.partition("{% if")[0], "has no generation prompt"),
        (CHATML.replace("m.content", "m.content[:2]"), "leaves out or changes 'green'"),
        ("{{ raise_exception('Roles must alternate') }}", r"template fails \(Roles must alternate\)"),
    ],
)
def test_a_template_that_hides_the_answer_is_refused(file, template, message):
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 1\b.*{message}"):
        shown(file({"messages": turns("red", "green")}), template)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("a")}, "no completion or assistant's message"),
        ({"prompt": "a", "completion": None}, "no completion or assistant's message"),
        ({"prompt": "a", "completion": 4}, "completion must be text"),
        ({"messages": turns("a", "b")[1:]}, "needs a message before it"),
        ({"messages": turns("a", None)}, "message 2 of messages: content must be text"),
        ({"messages": turns("a", [{"type": "image"}])}, "content must be text"),
        ({"messages": turns("a", "\ud83d")}, "half of a surrogate pair"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "the role is 'Assistant'"),
        ({"messages": [{"from": "human", "value": "a"}]}, "expected a message such as"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "must be 0 or 1"),
        (
            {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]},
            "leaves out or changes 'look'",
        ),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"chat_template": ""}}, "is no variable"),
        ({"messages": "hello"}, "must be a list of messages"),
        ({"text": "a"}, "This has text"),
    ],
)
def test_a_bad_row_is_named(file, row, message):
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 2\b.*{message}"):
        shown(file({"messages": turns("a", "b")}, row))


def test_chats_read_the_same_however_they_were_saved(tmp_path, file):
    other = {"type": "function", "function": {"name": "say", "arguments": {"word": "dog"}}}
    calls = ([*turns("a"), {"role": "assistant", "tool_calls": [call]}] for call in (CALL, other))
    rows = [*random_chats(3), *({"messages": messages} for messages in calls)]
    text = file(*rows).read_text()
    expected = shown(file(*rows), WITH_CALLS)
    assert expected[3].endswith('[{"name": "look", "arguments": {"at": "cat"}}<|end|>\n]')
    (folder := tmp_path / "saved").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "structs.parquet")
    pq.write_table(
        pa.table({"messages": [json.dumps(row["messages"]) for row in rows]}), folder / "text.parquet"
    )
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    (folder / "windows.jsonl").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    as_openai = text.replace('{"at": "cat"}', json.dumps('{"at": "cat"}'))
    (folder / "openai.jsonl").write_text(as_openai.replace('"a"', '[{"type": "text", "text": "a"}]'))
    (folder / "empty.jsonl").touch()
    identities = [chat.identity() for chat in read_chats(file(*rows), None)]
    files = chat_files([str(folder)], None)
    assert len(files) == 6
    for path in files:
        assert shown(path, WITH_CALLS) == expected, path
        assert [chat.identity() for chat in read_chats(path, None)] == identities, path


def test_chats_are_told_from_other_files(tmp_path, file):
    path = file({"messages": turns("a", "b"), "chosen": turns("a", "c"), "text": "d"})
    assert [len(chat_files([str(path)], column)) for column in (None, "chosen", "text")] == [1, 1, 0]
    (tmp_path / "locale.json").write_text('{"messages": ["Saved"]}')
    with pytest.raises(InputError, match=r"chats\.jsonl holds chats, and .*locale\.json does not"):
        chat_files([str(tmp_path)], None)
