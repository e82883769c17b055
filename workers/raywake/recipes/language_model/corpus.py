"""The text of one split, streamed from plain files and from tables of documents."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
import xxhash

from raywake.files import open_bytes
from raywake.recipes.common import holdout
from raywake.recipes.common.changes import listed
from raywake.recipes.language_model.documents import (
    COLUMNS,
    MAYBE_TABLES,
    documents,
    holds_documents,
    suffix_of,
)
from raywake.recipes.language_model.passages import passages
from raywake.recipes.language_model.text import File, standard_library, start_or_end, text_chunks, text_files

Stream = Iterable[bytes | None]  # pieces of UTF-8, and None after each document
DOCUMENT_GAP = "\n\n"  # ends a document where there is no token for that
ENOUGH = 10  # different passages and documents, to hold out whole ones


@dataclass
class Corpus:
    """The files that `patterns` name: the `fraction` of them that is held out, or else the rest."""

    patterns: Sequence[str] | None
    column: str | None = None
    fraction: float = 0
    held_out: bool = False

    @cached_property
    def files(self) -> Sequence[File]:
        return standard_library() if self.patterns is None else text_files(self.patterns)

    @property
    def released_files(self) -> Sequence[File]:
        """Those of a run that Raywake 0.1 started."""
        return self.files if self.patterns is None else text_files(self.patterns, with_job_files=True)

    def stamps(self) -> dict[str, str]:
        """For each file, a hash of its bytes, which is much quicker to make than one of its text."""
        return {str(file): _stamp(file) for file in self.files}

    def stream(self, note: Callable[[str], None] = lambda text: None) -> Stream:
        """The plain files as one text, and then the documents. `note` is told what the tables held."""
        is_table = [holds_documents(file, self.column) for file in self.files]
        tables = [file for file, found in zip(self.files, is_table, strict=True) if found]
        plain = [file for file, found in zip(self.files, is_table, strict=True) if not found]
        raw = [str(file) for file in plain if suffix_of(file) in MAYBE_TABLES]
        if raw and not self.held_out:
            note(
                f"These have no rows with the column {self.column or COLUMNS[0]}, so they are read as plain "
                f"text, syntax and all: {listed(raw)}. For documents, set task.column to the column of text."
            )
        limit = self._limit(plain, tables) if self.fraction else 0
        for file in plain:
            if limit is None:
                yield from start_or_end(file, self.fraction, self.held_out)
            elif self.fraction:
                yield from (text for text in passages(text_chunks(file)) if self._takes(text, limit))
            else:
                yield from text_chunks(file)
        if not tables:
            return
        if plain:
            note(f"Beside the documents, these are read as plain text: {listed([*map(str, plain)])}.")
            yield None
        for text in self._documents(tables, limit, note):
            yield text.encode(errors="replace")  # JSON can hold half of a surrogate pair
            yield None

    def _documents(
        self, tables: Sequence[File], limit: int | None, note: Callable[[str], None]
    ) -> Iterator[str]:
        empty, first_empty = 0, ""
        for where, text in self._rows(tables):
            if not text:
                empty, first_empty = empty + 1, first_empty or where
            elif limit is None:
                cut = len(text) - math.ceil(len(text) * self.fraction)
                yield text[cut:] if self.held_out else text[:cut]
            elif self._takes(text, limit):
                yield text
        if empty and not self.held_out:
            note(f"Rows without text are left out: {empty:,}, of which the first is {first_empty}.")

    def _rows(self, tables: Sequence[File]) -> Iterator[tuple[str, str]]:
        return (row for file in tables for row in documents(file, self.column))

    def _limit(self, plain: Sequence[File], tables: Sequence[File]) -> int | None:
        """The hash below which a passage or a document is held out. It reads only as much as settles that.

        None if they are too few. The end of each file and document is then held out.
        """
        usual = int(holdout.usual_limit(self.fraction))
        pieces = (text for file in plain for text in passages(text_chunks(file)))
        texts: Iterable[str | bytes] = chain(pieces, (text for _, text in self._rows(tables) if text))
        hashes, sides = set[int](), set[bool]()
        for found in map(holdout.hash_of, texts):
            hashes.add(found)
            sides.add(found < usual)
            if len(sides) == 2 and len(hashes) >= ENOUGH:
                return usual
        if len(hashes) < ENOUGH:
            return None
        return int(
            holdout.limit_for(np.fromiter(hashes, np.uint64), self.fraction, "task.files", "task.val_files")
        )

    def _takes(self, text: str | bytes, limit: int) -> bool:
        return (holdout.hash_of(text) < limit) == self.held_out


def _stamp(file: File) -> str:
    digest = xxhash.xxh3_128()
    with open_bytes(file) as opened:
        for chunk in iter(partial(opened.read, 2**20), b""):
            digest.update(chunk)
    return digest.hexdigest()
