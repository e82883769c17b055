"""Answers chats, for `raywake predict`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raywake import InputError
from raywake.files import read_lines
from raywake.recipes.common.parsing import is_json_object
from raywake.recipes.language_model.chat.answers import end_of_turn, prompt_tokens
from raywake.recipes.language_model.chat.reading import Chat, is_table, read_chats
from raywake.recipes.language_model.documents import suffix_of


@dataclass(frozen=True)
class Replies:
    tokenizer: Any
    most_tokens: int
    temperature: float
    limit: int  # the model's positions

    def write(self, model: Any, source: Path, column: str | None, output: Path) -> None:
        """Write JSON lines of the `prompt`, as text or as messages, and the answer's `text`."""
        prompts = [(chat, self._prompt(chat)) for chat in _questions(source, column)]  # errors come first
        own = model.generation_config.eos_token_id
        known = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        ends = sorted({*known, *end_of_turn(self.tokenizer)} - {None})
        with output.open("w", encoding="utf-8") as file:
            for chat, tokens in prompts:
                prompt = chat.messages[0]["content"] if chat.is_plain_pair else chat.messages
                print(json.dumps({"prompt": prompt, "text": self._reply(model, tokens, ends)}), file=file)

    def _prompt(self, chat: Chat) -> list[int]:
        tokens = prompt_tokens(chat, self.tokenizer) if chat.messages else []
        if not tokens:
            raise InputError(f"{chat.where}: there is nothing to answer. Add a user's message.")
        if len(tokens) >= self.limit:
            problem = (
                f"the prompt has {len(tokens):,} tokens, and the model takes {self.limit:,} with the answer"
            )
            raise InputError(f"{chat.where}: {problem}. Shorten it.")
        return tokens

    def _reply(self, model: Any, prompt: list[int], ends: list[int]) -> str:
        inputs = torch.tensor([prompt], device=model.device)
        sampling = {"temperature": self.temperature} if self.temperature else {}
        tokens = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(self.most_tokens, self.limit - len(prompt)),
            do_sample=bool(sampling),
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else None,
            **sampling,
        )[0, len(prompt) :].tolist()
        return self.tokenizer.decode(tokens[:-1] if tokens[-1] in ends else tokens)


def _questions(source: Path, column: str | None) -> Iterator[Chat]:
    """A table's chats, without any answer at their end; or each line of other files, as a user's message."""
    if is_table(source):
        for chat in read_chats(source, column):
            is_answered = chat.messages[-1]["role"] == "assistant"
            yield chat._replace(messages=chat.messages[:-1]) if is_answered else chat
        return
    if suffix_of(source) in (".csv", ".tsv"):
        raise InputError(f"Each line of {source} would be read as one question. Save it as .jsonl or .txt.")
    for number, line in read_lines(source):
        where = f"{source}, line {number}"
        if number == 1 and is_json_object(line):
            raise InputError(
                f"{where} looks like JSON, but would be read as a question. Name the file .jsonl."
            )
        if line.strip():
            yield Chat(where, [{"role": "user", "content": line}], [], {}, is_plain_pair=True)
