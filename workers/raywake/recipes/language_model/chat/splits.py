"""A run's chats as datasets: which are held out, and which share a row."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from raywake import Context, InputError
from raywake.recipes.common import holdout
from raywake.recipes.common.assets import read_asset
from raywake.recipes.language_model.chat import packing
from raywake.recipes.language_model.chat.answers import Marked
from raywake.recipes.language_model.chat.source import Source, tokenized
from raywake.recipes.language_model.chat.store import Tokenized
from raywake.recipes.language_model.corpus import Corpus

ASSET, ASSET_VERSION = "chats.json", 1


class Rows:
    """Each sample is the sequences of one row, cut to the context."""

    def __init__(self, chats: Tokenized, chosen: np.ndarray, context: int, is_packed: bool) -> None:
        self._chats, self._context = chats, context
        self._numbers = chosen[chats.starts[chosen] <= context]
        self.lengths = chats.lengths[self._numbers].clip(max=context)
        self._rows = packing.pack(self.lengths, context) if is_packed else None

    def __len__(self) -> int:
        return len(self._numbers if self._rows is None else self._rows)

    def numbers(self, index: int) -> list[int]:
        return self._numbers[[index] if self._rows is None else self._rows[index]].tolist()

    def __getitem__(self, index: int) -> list[Marked]:
        end, whole = self._context + 1, (self._chats[number] for number in self.numbers(index))
        return [Marked(tokens[:end], learned[:end]) for tokens, learned in whole]


class ChatSplits:
    """`most` limits the sequences that are held out. A `Corpus` names a split's files and its part."""

    def __init__(self, tokenizer: Any, is_packed: bool, most: int | None) -> None:
        self._tokenizer, self._is_packed, self._most = tokenizer, is_packed, most
        self._sources: dict[str, Source] = {}
        self._opened: dict[str, Tokenized] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A dataset carries its own chats to a loader worker."""
        return vars(self) | {"_opened": {}}

    def prepare(self, splits: Mapping[str, Corpus], context: Context) -> None:
        for split, corpus in splits.items():
            if not corpus.held_out:
                self._sources[split], self._opened[split] = Source.of(split, corpus, self._tokenizer, context)

    def default_context(self, train: Corpus, limit: int) -> int:
        chats = self._opened["train"]
        longest = max(int(other.lengths.max()) for other in self._opened.values())
        return packing.default_context(
            chats.lengths[self._chosen(chats, train)], longest, limit, self._is_packed
        )

    def notes(self, train: Corpus, window: int) -> Iterator[tuple[str, bool]]:
        """What became of the chats, and whether each text is a warning."""
        for split, chats in self._opened.items():
            if cut := int((chats.lengths > window).sum()):
                lost = int((chats.starts > window).sum())
                yield (
                    f"{cut:,} of the {split} chats are cut to task.context, {window:,} tokens, and "
                    f"{lost:,} of those are left out, since no answer remains. The longest, at "
                    f"{chats.longest}, needs task.context={chats.lengths.max()}.",
                    True,
                )
        chats = self._opened["train"]
        if len(chats.lengths) > chats.chats:
            becomes = f"{chats.chats:,} chats become {len(chats.lengths):,} sequences"
            yield f"The template rewrites earlier turns, so {becomes}, which hold each answer once.", False
        if self._is_packed:
            rows = self._rows("train", chats, train, window)
            fill = packing.fill(rows.lengths, window)
            packed = f"{len(rows.lengths):,} training chats are packed into {len(rows):,} rows"
            text = f"{packed} of {window:,} tokens, which are {fill:.1%} full."
            is_loose = fill < packing.FULL
            yield text + (" A longer task.context packs them better." if is_loose else ""), is_loose

    def dataset(self, split: str, corpus: Corpus, window: int, context: Context) -> Rows:
        name = "train" if corpus.held_out else split
        if name not in self._opened:
            source = self._sources.get(name)  # `raywake eval` may be given a split that the run had not
            self._opened[name] = (
                source.open(corpus, self._tokenizer, context)
                if source
                else tokenized(corpus, self._tokenizer)
            )
        return self._rows(split, self._opened[name], corpus, window)

    def _rows(self, split: str, chats: Tokenized, corpus: Corpus, window: int) -> Rows:
        rows = Rows(chats, self._chosen(chats, corpus), window, self._is_packed)
        if not len(rows):
            raise InputError(
                f"No {split} chat has an answer in its first {window} tokens. Raise task.context."
            )
        return rows

    def _chosen(self, chats: Tokenized, corpus: Corpus) -> np.ndarray:
        if not corpus.fraction:
            return np.arange(len(chats.hashes))
        limit = holdout.limit_for(
            chats.hashes, corpus.fraction, "task.files", "task.val_files", most=self._most
        )
        return np.flatnonzero((chats.hashes < limit) == corpus.held_out)

    def save(self, directory: Path) -> None:
        sources = [asdict(source) for source in self._sources.values()]
        (directory / ASSET).write_text(json.dumps({"version": ASSET_VERSION, "sources": sources}))

    def load(self, directory: Path) -> None:
        sources = read_asset(directory / ASSET, ASSET_VERSION)["sources"]
        self._sources = {fields["split"]: Source(**fields) for fields in sources}
