"""The `tagging` recipe."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from raywake import Context, InputError, InputPath, ModelName, Task
from raywake.files import StoragePath, cache_directory, open_bytes
from raywake.recipes.common import holdout, released_holdout
from raywake.recipes.common.assets import read_asset
from raywake.recipes.common.changes import Parts, digest_of, require_same
from raywake.recipes.common.encoders import PLAIN_BERTS, load_encoder, longest_input, open_encoder
from raywake.recipes.tagging import results
from raywake.recipes.tagging.batches import Batcher, Sample, SentenceBatch
from raywake.recipes.tagging.corpus import CorpusReader, Format, Unit, unit_of
from raywake.recipes.tagging.lexicon import Lexicon, LexiconFiles
from raywake.recipes.tagging.model import Tagger
from raywake.recipes.tagging.sentences import Sentence
from raywake.recipes.tagging.tags import TagSet
from raywake.recipes.tagging.trie import Trie

ASSET, ASSET_VERSION = "tagging.json", 2
ENCODER = "encoder"  # the assets' folder for its config and tokenizer
LEXICON = "lexicon.npz"  # in the run's work_dir: an export has the trained vectors, and needs no others
PREDICT_TOKENS = 4096  # in a batch, with padding
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Tagging(Task):
    class Config(BaseModel):
        train: InputPath
        val: InputPath | None = None
        test: InputPath | None = None
        val_fraction: Fraction = 0.1
        labels: InputPath | None = None
        token_column: int = 0
        tag_column: int = -1
        vectors: InputPath | None = None
        words: InputPath | None = None
        scan_words: PositiveInt | None = None
        max_words: PositiveInt = 5
        word_width: PositiveInt = 200
        word_joiner: str = ""
        model: Literal["lebert", "bert_word_lstm", "bert"] = "lebert"
        encoder: ModelName = "google-bert/bert-base-chinese"
        pretrained: bool = True
        layers: PositiveInt | None = None
        lowercase: bool = False
        max_length: Annotated[int, Field(ge=4)] = 256
        adapter_layers: Annotated[list[PositiveInt], Field(min_length=1)] = [1]
        lstm_width: PositiveInt = 300
        dropout: Fraction = 0.5
        constrained: bool = True
        input_format: Format = "auto"
        unit: Unit | None = None

        @model_validator(mode="after")
        def _has_a_lexicon(self) -> Self:
            if self.model != "bert" and not (self.vectors or self.words):
                raise ValueError(
                    f"{self.model} needs task.vectors=FILE or task.words=FILE; task.model=bert needs neither"
                )
            return self

    config: Config
    metric_names = ("f1", "precision", "recall", "accuracy")

    def __init__(self, config: Config | None = None, context: Context | None = None) -> None:
        super().__init__(config, context)
        self._reader = CorpusReader(self.config.token_column, self.config.tag_column)
        self._files: dict[str, list[Sentence]] = {}
        self._by_identity = True
        self._digests: dict[str, Parts] | None = None

    def prepare(self) -> None:
        config = self.config
        files = {path: self._read(path) for path in self._locations.values()}
        self.tags = TagSet.of(config.train, files[config.train], config.labels)
        self.unit = unit_of(files[config.train])
        for location, sentences in files.items():
            self.tags.check(location, sentences)
        self._digests = {f"{split} sentences": _parts(files[path]) for split, path in self._locations.items()}
        if self._holds_out:
            total, held = len(files[config.train]), sum(self._are_held_out(files[config.train]))
            self.context.note(
                f"Without task.val, {held:,} of the {total:,} sentences are held out for validation."
            )
        self.hub, self.tokenizer = open_encoder(config.encoder, config.layers)
        if config.model == "lebert" and max(config.adapter_layers) > self.hub.num_hidden_layers:
            raise InputError(
                f"task.adapter_layers: the encoder's last layer is {self.hub.num_hidden_layers}."
            )
        self.words: list[str] = []
        self.word_width = config.word_width
        if config.model != "bert":
            self._prepare_words([self._tokens(item) for sentences in files.values() for item in sentences])

    def _prepare_words(self, corpus: Sequence[Sequence[str]]) -> None:
        config = self.config
        files = LexiconFiles(
            config.words, config.vectors, config.scan_words, config.lowercase, config.word_joiner
        )
        lexicon = files.cached(corpus, cache_directory())
        self.words = lexicon.words
        self.word_width = lexicon.vectors.shape[1] or config.word_width
        stored = io.BytesIO()
        lexicon.write(stored)
        StoragePath.at(self.context.work_dir).write(LEXICON, stored.getbuffer())
        known = int(lexicon.vectors.any(1).sum())
        self.context.note(
            f"The corpus has {len(self.words):,} words of the lexicon, {known:,} with a vector."
        )

    def save_assets(self, directory: Path) -> None:
        fields = {"version": ASSET_VERSION, "tags": self.tags.names, "starts_inside": self.tags.starts_inside}
        fields |= {"unit": self.unit, "word_width": self.word_width, "words": self.words}
        fields |= {"digests": self._digests, **holdout.RULE}
        (directory / ASSET).write_text(json.dumps(fields))
        self.hub.save_pretrained(directory / ENCODER)
        self.tokenizer.save_pretrained(directory / ENCODER)

    def load_assets(self, directory: Path) -> None:
        config = self.config
        fields = read_asset(directory / ASSET, ASSET_VERSION)
        self.tags = TagSet(fields["tags"], fields["starts_inside"])
        self.unit = config.unit or fields["unit"]
        self.words, self.word_width = fields["words"], fields["word_width"]
        self._by_identity, self._digests = holdout.follows_rule(fields), fields.get("digests")
        self.hub, self.tokenizer = open_encoder(str(directory / ENCODER), None)
        length = min(config.max_length, longest_input(self.hub, self.tokenizer))
        trie = Trie(self.words, config.word_joiner)
        packs = self.hub.model_type in PLAIN_BERTS
        self.batcher = Batcher(self.tokenizer, trie, config.max_words, length, packs)
        self._legal = self.tags.legal_moves().to(self.context.device) if config.constrained else None

    def build_model(self) -> Tagger:
        config = self.config
        encoder = load_encoder(config.encoder, self.hub, config.pretrained and not self.context.restoring)
        parts = encoder, len(self.tags.names), config.dropout
        if config.model == "lebert":
            return Tagger(*parts, self._first_vectors(), adapter_layers=sorted(set(config.adapter_layers)))
        if config.model == "bert_word_lstm":
            return Tagger(*parts, self._first_vectors(), lstm_width=config.lstm_width)
        return Tagger(*parts)

    def _first_vectors(self) -> Tensor:
        """The initial word vectors. Row 0 stands for no word.

        One factor gives the user's vectors a mean square of 1, so that a learning rate suits any of them.
        """
        table = torch.randn(1 + len(self.words), self.word_width)
        if not self.context.restoring:
            location = f"{self.context.work_dir}/{LEXICON}"
            with open_bytes(location) as file:
                given = torch.from_numpy(Lexicon.read(io.BytesIO(file.read()), location).vectors)
            known = given.any(1)
            if known.any():
                table[1:][known] = given[known] / given[known].double().square().mean().sqrt().item()
        return table

    def dataset(self, split: str) -> "_Samples | None":
        if not self.context.restoring and (location := self._locations.get(split)):
            require_same(self._digests, f"{split} sentences", location, _parts(self._read(location)))
        sentences = self._sentences(split)
        return None if sentences is None else _Samples(self, sentences)

    def collate(self, samples: list[Sample]) -> SentenceBatch:
        return self.batcher.collate(samples)

    def loss(self, model: Tagger, batch: SentenceBatch) -> Tensor:
        return model.head.crf(model(batch), batch.lengths, batch.tags).mean()

    def evaluate(self, model: Tagger, batch: SentenceBatch) -> dict[str, Any]:
        emissions, predicted = self._tag(model, batch)
        return {"loss": model.head.crf(emissions, batch.lengths, batch.tags), "predicted": predicted}

    def summarize(self, merged: Mapping[str, Any]) -> dict[str, float]:
        if not any(map(self.tags.spans, merged["predicted"])):
            where = f"At step {self.context.step} the {self.context.weights} weights"
            self.context.note(
                f"{where} find no entity in {self.context.split}, so they score 0.", warning=True
            )
        return results.scores(self.tags, self._scored(merged))

    def write_predictions(self, merged: Mapping[str, Any], output: Path) -> None:
        self._write(output, self._scored(merged))

    def predict(self, model: Tagger, source: Path, output: Path) -> None:
        sentences = self._reader.to_tag(str(source), self.config.input_format, self.unit, self.tags.numbers)

        def predicted() -> Iterator[list[str]]:
            for group in _groups([item for item in sentences if item.tokens]):
                batch = self.collate([self.batcher.sample(self._tokens(item)) for item in group])
                on_device = SentenceBatch(*(item.to(self.context.device) for item in batch))
                _, tags = self._tag(model, on_device)
                yield from tags

        found = predicted()
        self._write(output, ((item, next(found) if item.tokens else []) for item in sentences))

    def _tag(self, model: Tagger, batch: SentenceBatch) -> tuple[Tensor, list[list[str]]]:
        """The emissions, and each sentence's best tags.

        It runs in float32. In half precision, the rest of a batch could change a sentence's tags.
        """
        with torch.autocast(batch.pieces.device.type, enabled=False):
            emissions = model(batch)
        paths = zip(
            model.head.crf.decode(emissions, batch.lengths, self._legal).tolist(),
            batch.lengths.tolist(),
            strict=True,
        )
        return emissions, [[self.tags.names[number] for number in path[:length]] for path, length in paths]

    def _write(self, output: Path, tagged: results.Tagged) -> None:
        results.write(output, self.tags, tagged, " " if self.unit == "words" else "")

    def _scored(self, merged: Mapping[str, Any]) -> results.Tagged:
        sentences = self._sentences(self.context.split or "") or []
        return zip(sentences, merged["predicted"], strict=False)  # eval.limit_batches leaves the last out

    def _sentences(self, split: str) -> list[Sentence] | None:
        holds_out = split in ("train", "val") and self._holds_out
        location = self._locations.get("train" if holds_out else split)
        if location is None:
            return None
        sentences = self._read(location)
        self.tags.check(location, sentences)
        if not holds_out:
            return sentences
        pairs = zip(sentences, self._are_held_out(sentences), strict=True)
        return [item for item, is_held in pairs if is_held == (split == "val")]

    @property
    def _locations(self) -> dict[str, str]:
        given = {"train": self.config.train, "val": self.config.val, "test": self.config.test}
        return {split: location for split, location in given.items() if location}

    @property
    def _holds_out(self) -> bool:
        return self.config.val is None and bool(self.config.val_fraction)

    def _are_held_out(self, sentences: Sequence[Sentence]) -> list[bool]:
        """By the tokens alone, so that correcting a tag moves nothing."""
        config = self.config
        if not self._by_identity:
            return released_holdout.evenly(len(sentences), config.val_fraction)
        return holdout.are_held_out(
            (" ".join(item.tokens) for item in sentences), config.val_fraction, config.train
        )

    def _read(self, location: str) -> list[Sentence]:
        if location not in self._files:
            self._files[location] = self._reader.tagged(location)
        return self._files[location]

    def _tokens(self, sentence: Sentence) -> list[str]:
        return [token.lower() for token in sentence.tokens] if self.config.lowercase else sentence.tokens

    def sample(self, sentence: Sentence) -> Sample:
        return self.batcher.sample(
            self._tokens(sentence), [self.tags.numbers[name] for name in sentence.tags or ()]
        )


@dataclass
class _Samples:
    task: Tagging
    sentences: Sequence[Sentence]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Sample:
        return self.task.sample(self.sentences[index])


def _parts(sentences: Sequence[Sentence]) -> Parts:
    return {"": digest_of((item.tokens, item.tags) for item in sentences)}


def _groups(sentences: Sequence[Sentence]) -> Iterator[Sequence[Sentence]]:
    """Consecutive sentences that fill one batch of a prediction."""
    start = longest = 0
    for index, sentence in enumerate(sentences):
        longest = max(longest, len(sentence.tokens))
        if index > start and (index + 1 - start) * longest > PREDICT_TOKENS:
            yield sentences[start:index]
            start, longest = index, len(sentence.tokens)
    if sentences:
        yield sentences[start:]
