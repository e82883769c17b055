"""The text of one split, streamed from plain files and from tables of documents."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import xxhash

from raywake.files import StoragePath
from raywake.recipes.language_model.documents import documents, holds_documents
from raywake.recipes.language_model.text import File, split_chunks, standard_library, text_files

Stream = Iterable[bytes | None]  # pieces of UTF-8, and None after each document
DOCUMENT_GAP = "\n\n"  # ends a document where there is no token for that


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

    def stamps(self) -> dict[str, str]:
        """For each file, a text that changes when the file does, made without reading it."""
        return {str(file): _stamp(file) for file in self.files}

    def stream(self, note: Callable[[str], None] = lambda text: None) -> Stream:
        """The plain files as one text, and then the documents. `note` is told what the tables held."""
        is_table = [holds_documents(file, self.column) for file in self.files]
        tables = [file for file, found in zip(self.files, is_table, strict=True) if found]
        plain = [file for file, found in zip(self.files, is_table, strict=True) if not found]
        yield from split_chunks(plain, self.fraction, self.held_out)
        if not tables:
            return
        if plain:
            note(f"Beside the documents, these are read as plain text: {listed([*map(str, plain)])}.")
            yield None
        for text in self._documents(tables, note):
            yield text.encode(errors="replace")  # JSON can hold half of a surrogate pair
            yield None

    def _documents(self, tables: Sequence[File], note: Callable[[str], None]) -> Iterator[str]:
        """Documents are held out by a hash of their text, so copies stay together, wherever they lie.

        If that leaves a side empty, the end of each document is held out.
        """
        is_whole = not self.fraction or self._fills_both_sides(tables)
        empty, first_empty = 0, ""
        for where, text in self._rows(tables):
            if not text:
                empty, first_empty = empty + 1, first_empty or where
            elif not is_whole:
                cut = len(text) - math.ceil(len(text) * self.fraction)
                yield text[cut:] if self.held_out else text[:cut]
            elif self._is_held_out(text) == self.held_out:
                yield text
        if empty and not self.held_out:
            note(f"Rows without text are left out: {empty:,}, of which the first is {first_empty}.")

    def _rows(self, tables: Sequence[File]) -> Iterator[tuple[str, str]]:
        return (row for file in tables for row in documents(file, self.column))

    def _fills_both_sides(self, tables: Sequence[File]) -> bool:
        sides = (self._is_held_out(text) for _, text in self._rows(tables) if text)
        first = next(sides, None)
        return any(side != first for side in sides)

    def _is_held_out(self, text: str) -> bool:
        return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) < self.fraction * 2**64


def _stamp(file: File) -> str:
    if isinstance(file, StoragePath):
        info = file.info()
        return f"{info.size} {info.mtime_ns}"
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
