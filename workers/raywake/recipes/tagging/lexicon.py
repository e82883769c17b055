"""The words of a lexicon that occur in a corpus, with their vectors; made once, and cached by content."""

import json
import os
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash

from raywake import InputError
from raywake.files import open_bytes
from raywake.recipes.tagging.trie import Trie
from raywake.recipes.tagging.vectors import read_vectors, read_words

VERSION = 1
READERS = 2  # in a cache entry's key: it rises when files are read or checked differently


class Lexicon(NamedTuple):
    words: list[str]  # sorted
    vectors: np.ndarray  # [words, width]; zeros for a word that has none

    def write(self, file: IO[bytes]) -> None:
        words = np.frombuffer(json.dumps(self.words).encode(), np.uint8)
        np.savez(file, version=VERSION, words=words, vectors=self.vectors)

    @classmethod
    def read(cls, file: IO[bytes], name: str) -> "Lexicon":
        try:
            with np.load(file, allow_pickle=False) as arrays:  # a zip file, whose checksums are checked
                if (version := int(arrays["version"])) <= VERSION:
                    return cls(json.loads(arrays["words"].tobytes()), arrays["vectors"])
        except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
            raise InputError(f"{name} is damaged ({error}). Restore it, or start another run.") from None
        raise InputError(f"{name} has format version {version}. Upgrade Raywake to read it.")


@dataclass(frozen=True)
class LexiconFiles:
    """The files that a lexicon is made of. Its words are those in `words` or else in `vectors`."""

    words: str | None
    vectors: str | None
    most: int | None  # lines of each file
    lowercase: bool
    joiner: str

    def cached(self, corpus: Sequence[Sequence[str]], directory: Path) -> Lexicon:
        """Build the lexicon, or take it from a cache. A damaged or read-only cache only costs time."""
        entry = directory / f"lexicons-v{VERSION}" / f"{self._key(corpus)}.npz"
        with suppress(OSError, InputError), entry.open("rb") as file:
            return Lexicon.read(file, str(entry))
        lexicon = self.build(corpus)
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=entry.parent) as staging:
                partial = Path(staging, entry.name)
                with partial.open("wb") as target:
                    lexicon.write(target)
                os.replace(partial, entry)
        return lexicon

    def build(self, corpus: Sequence[Sequence[str]]) -> Lexicon:
        """Read the files in two passes, so that only the vectors of matched words are ever held."""
        location = self.words or self.vectors
        assert location is not None
        alphabet = set(self.joiner).union(*{token for tokens in corpus for token in tokens})
        given = read_words(location, self.most, has_vectors=not self.words)
        listed = (word.lower() if self.lowercase else word for word in given)
        trie = Trie(filter(alphabet.issuperset, listed), self.joiner)
        matched = {match.word for tokens in corpus for match in trie.matches(tokens)}
        if not (words := [trie.words[number] for number in sorted(matched)]):
            fix = "Give a lexicon of its language, raise task.scan_words, or set task.model=bert"
            raise InputError(f"No word of {location} occurs in the corpus. {fix}.")
        if self.vectors is None:
            return Lexicon(words, np.zeros((len(words), 0), np.float32))
        rows = {word: row for row, word in enumerate(words)}
        return Lexicon(words, read_vectors(self.vectors, self.most, rows, self.lowercase))

    def _key(self, corpus: Sequence[Sequence[str]]) -> str:
        files = [location and _digest(location) for location in (self.words, self.vectors)]
        key = xxhash.xxh3_128(json.dumps([READERS, files, self.most, self.lowercase, self.joiner]).encode())
        for tokens in corpus:
            key.update(json.dumps(tokens).encode())
        return key.hexdigest()


def _digest(location: str) -> str:
    digest = xxhash.xxh3_128()
    with open_bytes(location) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
