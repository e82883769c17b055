"""Reads the rows of JSONL, JSON and Parquet files as chats."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raywake import InputError
from raywake.files import read_rows
from raywake.recipes.common.parsing import is_text
from raywake.recipes.language_model.documents import TABLES, suffix_of
from raywake.recipes.language_model.text import File, text_files

ROLES = ("system", "developer", "user", "assistant", "tool")
EXAMPLE = '{"role": "user", "content": "Hello"}'
Message = dict[str, Any]


class Chat(NamedTuple):
    where: str  # the file, and the line or row
    messages: list[Message]
    answers: list[int]  # the messages to learn
    options: dict[str, Any]  # for the template
    is_plain_pair: bool = False  # the prompt and the completion were text, and not messages

    def identity(self) -> str:
        """The same in any file format. Stored runs hold chats out by its hash, so it must stay as it is."""
        return json.dumps([self.messages, self.answers, self.options], sort_keys=True)


def is_table(file: File) -> bool:
    return suffix_of(file) in (*TABLES, ".json")


def chat_files(patterns: Sequence[str], column: str | None) -> list[File]:
    """The files, if they hold chats, and else none."""
    kinds = {str(file): (file, _holds_chats(file, column)) for file in text_files(patterns)}
    chats, others = ([file for file, kind in kinds.values() if kind is wanted] for wanted in (True, False))
    if chats and others:
        raise InputError(
            f"{chats[0]} holds chats, and {others[0]} does not. Give only the chats, with a glob such as "
            f"'*{suffix_of(chats[0])}'."
        )
    return chats


def _holds_chats(file: File, column: str | None) -> bool | None:
    """By its first row. None if it has no rows."""
    if not is_table(file):
        return False
    try:
        _, row = next(read_rows(file), ("", None))
    except InputError:
        if suffix_of(file) == ".json":  # any JSON file can be learned as text
            return False
        raise
    if row is None:
        return None
    if column and column != "messages":
        return isinstance(value := row.get(column), list) and any(isinstance(item, dict) for item in value)
    if suffix_of(file) == ".json" and "messages" in row:  # other JSON files have a key of this name too
        return isinstance(value := row["messages"], list) and any(map(_has_role, value))
    return "messages" in row or {"prompt", "completion"} <= row.keys()


def _has_role(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def read_chats(file: File, column: str | None) -> Iterator[Chat]:
    """A chat may have no answers, as one for `predict` has."""
    # Parquet gives each object the keys of all the others in its column, with nulls.
    is_columnar = suffix_of(file) in (".parquet", ".pq")
    for where, row in read_rows(file):
        chat = _chat(where, _without_nulls(row) if is_columnar else row, column or "messages")
        try:
            text = json.dumps([chat.messages, chat.options], ensure_ascii=False)
        except TypeError as error:
            raise InputError(f"{where}: a chat must hold only what JSON can ({error}).") from None
        if not is_text(text):
            raise InputError(
                f"{where}: the text has half of a surrogate pair, as a cut emoji has. Remove it."
            )
        yield chat


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _chat(where: str, row: dict[str, Any], column: str) -> Chat:
    prompt, completion = row.get("prompt"), row.get("completion")
    if row.get(column) is not None:
        given, new = [], _messages(where, column, _parsed(row[column]))
    elif prompt is not None:
        given = _side(where, "prompt", prompt, "user")
        new = [] if completion is None else _side(where, "completion", completion, "assistant")
    else:
        has = ", ".join(name for name, value in row.items() if value is not None) or "nothing"
        raise InputError(f"{where}: a chat needs {column}, or prompt and completion. This has {has:.200}.")
    if row.get("system") and not any(message["role"] == "system" for message in (*given, *new)):
        given = [*_side(where, "system", row["system"], "system"), *given]
    messages = [*given, *new]
    weights = [message.pop("weight", message.pop("train", 1)) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise InputError(f"{where}: a message's weight must be 0 or 1.")
    answers = [
        at for at in range(len(given), len(messages)) if messages[at]["role"] == "assistant" and weights[at]
    ]
    has_messages = any(isinstance(side, list) for side in (prompt, completion)) or bool(row.get("system"))
    is_plain_pair = row.get(column) is None and not has_messages
    return Chat(where, messages, answers, _options(where, row), is_plain_pair)


def _side(where: str, name: str, value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{where}: {name} must be text or a list of messages; got {value!r:.60}.")
    return _messages(where, name, value)


def _messages(where: str, name: str, value: Any) -> list[Message]:
    if not (isinstance(value, list) and value):
        raise InputError(f"{where}: {name} must be a list of messages such as {EXAMPLE}; got {value!r:.60}.")
    return [_message(f"{where}, message {number} of {name}", item) for number, item in enumerate(value, 1)]


def _message(where: str, value: Any) -> Message:
    if not _has_role(value):
        raise InputError(f"{where}: expected a message such as {EXAMPLE}; got {value!r:.60}.")
    if value["role"] not in ROLES:
        raise InputError(f"{where}: the role is {value['role']!r:.60}. Choose from: {', '.join(ROLES)}.")
    message = {key: item for key, item in value.items() if item is not None}
    if calls := _parsed(message.pop("tool_calls", None)):
        message = {"content": "", **message, "tool_calls": _tool_calls(where, calls)}
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise InputError(f"{where}: content must be text; got {content!r:.60}.")
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _tool_calls(where: str, calls: Any) -> list[dict[str, Any]]:
    """Templates take a call's arguments as an object, which OpenAI's files hold as JSON text."""
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"function": {"name": str()} as function}:
                arguments = _parsed(function.get("arguments", {}))
                found.append(call | {"function": function | {"arguments": arguments}})
            case _:
                form = '{"type": "function", "function": {"name": ..., "arguments": ...}}'
                raise InputError(f"{where}: expected a tool call such as {form}; got {call!r:.60}.")
    return found


def _options(where: str, row: dict[str, Any]) -> dict[str, Any]:
    options, tools = _parsed(row.get("chat_template_kwargs")) or {}, _parsed(row.get("tools"))
    if not isinstance(options, dict):
        raise InputError(f"{where}: chat_template_kwargs must be an object; got {options!r:.60}.")
    return options | {"tools": tools} if tools else options


def _parsed(value: Any) -> Any:
    """A nested value may be saved as JSON text. Other text is left for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
