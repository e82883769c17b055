"""What a run remembers of the chats under one key, so that it goes on with the tokens that it began with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raywake import Context, InputError
from raywake.recipes.common.changes import START_ANEW, digest_of, listed
from raywake.recipes.language_model.chat.reading import Chat, chat_files, read_chats
from raywake.recipes.language_model.chat.store import Tokenized, in_memory, open_stored, store
from raywake.recipes.language_model.corpus import Corpus


@dataclass(frozen=True)
class Source:
    split: str
    patterns: list[str]
    column: str | None
    stamps: dict[str, str]
    chat_digest: str
    token_digest: str

    @classmethod
    def of(cls, split: str, files: Corpus, tokenizer: Any, context: Context) -> tuple[Self, Tokenized]:
        stamps, chat_digest = files.stamps(), _digest(files)
        stored = store(_folder(context, split), _chats(files), tokenizer)
        patterns = list(files.patterns or ())
        return cls(split, patterns, files.column, stamps, chat_digest, stored.digest), stored

    def open(self, files: Corpus, tokenizer: Any, context: Context) -> Tokenized:
        """In training, the tokens that the run began with. Outside it, those of the chats as they are now."""
        folder = _folder(context, self.split)
        stored = open_stored(folder, self.token_digest)
        if stored and context.rank:
            return stored
        if stored and self._has_keys_of(files) and not _are_there(files.patterns or ()):
            problem = f"The {self.split} chats have gone from {listed(self.patterns)}"
            context.note(f"{problem}. The run keeps to its stored tokens.", warning=True)
            return stored
        stamps = files.stamps()
        is_same = (self._has_keys_of(files) and stamps == self.stamps) or _digest(files) == self.chat_digest
        if not (is_same or context.restoring):
            names = [name for name in self.stamps | stamps if self.stamps.get(name) != stamps.get(name)]
            problem = f"The {self.split} chats have changed since the run was started (see {listed(names)})"
            raise InputError(f"{problem}. Put them back, {START_ANEW}.")
        if stored and is_same:
            return stored
        made = tokenized(files, tokenizer)
        if made.digest != self.token_digest and not context.restoring:
            problem = f"{folder} has gone, and the tokenizer now gives other tokens"
            raise InputError(f"{problem}. Restore that folder, {START_ANEW}.")
        return made

    def _has_keys_of(self, files: Corpus) -> bool:
        return (files.patterns, files.column) == (self.patterns, self.column)


def tokenized(files: Corpus, tokenizer: Any) -> Tokenized:
    return in_memory(_chats(files), tokenizer)


def _chats(files: Corpus) -> Iterator[Chat]:
    patterns = files.patterns or ()
    if not (found := chat_files(patterns, files.column)):
        raise InputError(
            f"{listed(patterns)} holds no chats, as the run's training files do. Give JSONL or Parquet with "
            "messages, or with prompt and completion."
        )
    return (chat for file in found for chat in read_chats(file, files.column))


def _digest(files: Corpus) -> str:
    return digest_of(chat.identity() for chat in _chats(files))


def _are_there(patterns: Sequence[str]) -> bool:
    try:
        return bool(Corpus(patterns).files)
    except InputError:
        return False


def _folder(context: Context, split: str) -> str:
    return f"{context.work_dir}/{split}-chats"
