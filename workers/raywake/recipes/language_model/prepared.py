"""What a run remembers of a split's text, so that it goes on with the tokens that it began with."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import xxhash

from raywake import Context, InputError
from raywake.recipes.common.changes import START_ANEW, listed
from raywake.recipes.language_model.corpus import Corpus, Stream
from raywake.recipes.language_model.store import open_tokens, store_tokens
from raywake.recipes.language_model.text import Tokens
from raywake.recipes.language_model.tokenizing import tokenize


@dataclass(frozen=True)
class Prepared:
    """A tokenizer's tokens are stored in the run. Bytes are not: each process reads them from the files."""

    split: str
    settings: dict[str, Any]  # the corpus's
    stamps: dict[str, str]
    text_digest: str
    token_digest: str | None  # if tokens are stored

    @classmethod
    def of(cls, split: str, corpus: Corpus, tokenizer: Any, vocabulary: int, context: Context) -> Self:
        stamps, stream = corpus.stamps(), corpus.stream(partial(context.note, warning=True))
        if tokenizer is None:
            return cls(split, asdict(corpus), stamps, _digest(stream), None)
        digest = xxhash.xxh3_128()
        stored = store_tokens(
            _folder(context, split), tokenize(_hashed(stream, digest), tokenizer), vocabulary
        )
        return cls(split, asdict(corpus), stamps, digest.hexdigest(), stored)

    def is_of(self, corpus: Corpus) -> bool:
        """Whether the corpus has the keys that it had. `raywake eval` may be given others."""
        return asdict(corpus) == self.settings

    def tokens(self, corpus: Corpus, tokenizer: Any, context: Context) -> Tokens:
        """In training, the tokens that the run began with. Outside it, those of the text as it is now."""
        stored = open_tokens(_folder(context, self.split), self.token_digest) if self.token_digest else None
        if stored is None:
            return self._made_again(corpus, tokenizer, context)
        if context.rank:
            return stored
        try:
            if self._is_same(corpus):
                return stored
        except InputError as error:
            if context.restoring and (_is_there(corpus) or not self.is_of(corpus)):
                raise
            problem = f"The {self.split} text can no longer be read: {error}"
            context.note(f"{problem} The run keeps to its stored tokens.", warning=True)
            return stored
        if context.restoring:
            return in_memory(corpus.stream(partial(context.note, warning=True)), tokenizer)
        raise self._changed(corpus)

    def _made_again(self, corpus: Corpus, tokenizer: Any, context: Context) -> np.ndarray:
        digest = xxhash.xxh3_128()
        stream = corpus.stream() if self.is_of(corpus) else corpus.stream(partial(context.note, warning=True))
        tokens = in_memory(_hashed(stream, digest), tokenizer)
        if context.restoring:
            return tokens
        if digest.hexdigest() != self.text_digest:
            raise self._changed(corpus)
        if self.token_digest and xxhash.xxh3_128_hexdigest(tokens.data) != self.token_digest:
            problem = f"{_folder(context, self.split)} has gone, and the tokenizer now gives other tokens"
            raise InputError(f"{problem}. Restore that folder, {START_ANEW}.")
        return tokens

    def _is_same(self, corpus: Corpus) -> bool:
        """Files are parsed only if their bytes or their names have changed."""
        if self.is_of(corpus) and corpus.stamps() == self.stamps:
            return True
        return _digest(corpus.stream()) == self.text_digest

    def _changed(self, corpus: Corpus) -> InputError:
        now = corpus.stamps()
        files = [name for name in self.stamps | now if self.stamps.get(name) != now.get(name)]
        where = f" (see {listed(files)})" if files else ""
        problem = f"The {self.split} text has changed since the run was started{where}"
        return InputError(f"{problem}. Put the text back, {START_ANEW}.")


def in_memory(stream: Stream, tokenizer: Any) -> np.ndarray:
    data = bytearray()
    for tokens in tokenize(stream, tokenizer):
        data += tokens.data
    return np.frombuffer(data, np.uint8 if tokenizer is None else np.uint32)


def _folder(context: Context, split: str) -> str:
    return f"{context.work_dir}/{split}-tokens"


def _is_there(corpus: Corpus) -> bool:
    try:
        return bool(corpus.files)
    except InputError:
        return False


def _hashed(stream: Stream, digest: xxhash.xxh3_128) -> Iterator[bytes | None]:
    for chunk in stream:
        digest.update(b"\0" if chunk is None else chunk)
        yield chunk


def _digest(stream: Stream) -> str:
    digest = xxhash.xxh3_128()
    for _ in _hashed(stream, digest):
        pass
    return digest.hexdigest()
