"""The `language_model` recipe."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from raywake import InputError, InputPath, Loss, ModelName, Task
from raywake.recipes.common import holdout, hub, released_holdout
from raywake.recipes.common.assets import read_asset
from raywake.recipes.common.changes import START_ANEW
from raywake.recipes.language_model import lora
from raywake.recipes.language_model.chat import batches
from raywake.recipes.language_model.chat.batches import ChatBatch
from raywake.recipes.language_model.chat.reading import chat_files
from raywake.recipes.language_model.chat.replies import Replies
from raywake.recipes.language_model.chat.splits import ChatSplits, Rows
from raywake.recipes.language_model.corpus import Corpus
from raywake.recipes.language_model.documents import TABLES, suffix_of
from raywake.recipes.language_model.model import BYTES, Transformer
from raywake.recipes.language_model.prepared import Prepared, in_memory
from raywake.recipes.language_model.shards import TokenShards
from raywake.recipes.language_model.text import IGNORED, Tokens, Windows, released_chunks, text_bytes
from raywake.recipes.language_model.tokens import LOSS_MASKS, SampleReader, find_column, fold_samples
from raywake.streaming import StreamingDataset

ASSET, ASSET_VERSION = "language_model.json", 2
BUILT_IN: Final = "transformer"
FIRST_SAMPLES = 256  # of shards, which give the context
MOST_HELD_OUT = 1024  # samples of shards, or chats
Files = Annotated[
    list[InputPath], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class Labelled(NamedTuple):
    """A batch of samples that have labels."""

    tokens: Tensor
    labels: Tensor  # the tokens, with `IGNORED` for each that is no target


class LanguageModel(Task):
    class Config(BaseModel):
        files: Files | None = None
        val_files: Files | None = None
        test_files: Files | None = None
        val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
        weights: list[NonNegativeFloat] | None = None
        column: str | None = None
        label_column: str | None = "labels"
        token_dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
        model: Literal["transformer"] | ModelName = BUILT_IN
        pretrained: bool = True
        dtype: Literal["float32", "bfloat16"] = "float32"
        tokenizer: ModelName | None = None
        lora: dict[str, Any] | None = None
        packing: bool = True
        vocabulary: PositiveInt | None = None
        width: PositiveInt = 64
        layers: PositiveInt = 2
        heads: PositiveInt = 4
        context: PositiveInt = 64
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
        new_bytes: PositiveInt = 200
        temperature: Annotated[float, Field(ge=0)] = 0.8

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if self.width % (2 * self.heads):
                raise ValueError(f"task.width must be a multiple of twice task.heads ({2 * self.heads})")
            if self.vocabulary and self.model != BUILT_IN:
                raise ValueError(f"{self.model} has a vocabulary of its own; leave task.vocabulary out")
            if self.lora is not None and self.model == BUILT_IN:
                raise ValueError("task.lora adapts a Hugging Face model; set task.model to one")
            return self

    config: Config
    # prepare() sets these attributes. With the defaults, the model is the built-in one, over bytes.
    hub_config: Any = None
    tokenizer: Any = None
    generation_config: Any = None  # the model's own, in a run with chats or an adapter
    chats: ChatSplits | None = None
    vocabulary = BYTES
    sample_context: int | None = None
    prepared: Mapping[str, Prepared] = {}  # by split
    asset_version = ASSET_VERSION  # with 1, all files are plain text, tokenized in one call
    by_identity = True
    _no_tokenizer = ""  # why the model's own did not load
    _shares_rows = False  # whether the model keeps the chats of a row apart, which build_model() finds out

    @property
    def window(self) -> int:
        given = "context" in self.config.model_fields_set
        return self.config.context if given else self.sample_context or self.config.context

    def prepare(self) -> None:
        config = self.config
        if config.model != BUILT_IN:
            self.hub_config = hub.causal_config(config.model)
        if config.lora is not None:
            lora.check(config.lora, config.model, self.hub_config)
            self.generation_config = hub.generation_config(config.model)
        if config.tokenizer:
            self.tokenizer = hub.tokenizer(config.tokenizer)
        elif self.hub_config:
            try:
                self.tokenizer = hub.tokenizer(config.model, key="task.model")
            except InputError as error:  # shards of tokens need none, so this is told only where text does
                self._no_tokenizer = f" {error}"
        text = self.hub_config.get_text_config() if self.hub_config else None
        known = 0 if self.tokenizer is None else len(self.tokenizer)
        self.vocabulary = text.vocab_size if text else config.vocabulary or known or BYTES
        if known > self.vocabulary:
            raise InputError(f"task.tokenizer has {known} tokens, but the model has {self.vocabulary}.")
        longest = self._longest
        if (shards := self._shards.open(config.files, config.weights)) is not None:
            first = [shards[at] for at in range(min(FIRST_SAMPLES, len(shards)))]
            lengths = [len(self._reader.tokens(sample)) for sample in first]
            self.sample_context = min(max([2, *lengths]) - 1, longest)
            if first:
                self._check_samples(first)
        elif config.weights:
            raise InputError("task.weights mixes shards of tokens, and task.files names none.")
        elif "context" not in config.model_fields_set:
            self.sample_context = min(config.context, longest)
        if self.window > longest:
            raise InputError(
                f"task.context is {self.window}, but {config.model} takes at most {longest} tokens."
            )
        corpora = {split: found for split in ("train", "val", "test") if (found := self._source(split))}
        if shards is None and config.files and chat_files(config.files, config.column):
            self._prepare_chats(corpora)
            return
        self.prepared = {
            split: Prepared.of(split, corpus, self._text_tokenizer, self.vocabulary, self.context)
            for split, corpus in corpora.items()
            if not self._shards.are_in(corpus.patterns)
        }

    def _prepare_chats(self, corpora: Mapping[str, Corpus]) -> None:
        config = self.config
        if config.model == BUILT_IN:
            raise InputError(
                "task.files holds chats, which need a Hugging Face model. Set task.model to one, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if self.tokenizer is None:
            raise InputError(f"Chats need a run with task.tokenizer.{self._no_tokenizer}")
        self.generation_config = hub.generation_config(config.model)
        self.chats = ChatSplits(self.tokenizer, config.packing, self._most_held_out)
        self.chats.prepare(corpora, self.context)
        if "context" not in config.model_fields_set:
            self.sample_context = self.chats.default_context(corpora["train"], self._longest)
        for text, is_warning in self.chats.notes(corpora["train"], self.window):
            self.context.note(text, is_warning)

    def _check_samples(self, samples: list[dict[str, Any]]) -> None:
        """A token that is out of range shows now, and so do labels that do not fit."""
        _, labels = fold_samples([*map(self._reader.read, samples)], self.window, self.vocabulary)
        if labels is not None and (labels[:, 1:] == IGNORED).all():
            stored = {name for sample in samples for name in sample}
            columns = " and ".join(name for name in self._target_columns if find_column(stored, [name]))
            raise InputError(
                f"The first {len(samples)} samples' {columns} leave no token to learn. "
                "If they were cut before their answers, make them longer; or set task.label_column=null."
            )

    def save_assets(self, directory: Path) -> None:
        fields = {
            "vocabulary": self.vocabulary,
            "context": self.sample_context,
            "tokenizer": self.tokenizer is not None,
            "splits": [asdict(item) for item in self.prepared.values()],
            **holdout.RULE,
            **({"chats": True} if self.chats else {}),
        }
        (directory / ASSET).write_text(json.dumps({"version": ASSET_VERSION, **fields}))
        for part in (self.hub_config, self.tokenizer):
            if part is not None:
                part.save_pretrained(directory)
        if self.generation_config is not None:  # its save_pretrained refuses some published ones
            self.generation_config.to_json_file(directory / "generation_config.json")
        if self.chats:
            self.chats.save(directory)

    def load_assets(self, directory: Path) -> None:
        if not (directory / ASSET).exists():
            self.asset_version, self.by_identity = 1, False
            return
        fields = read_asset(directory / ASSET, ASSET_VERSION)
        self.asset_version, self.by_identity = fields["version"], holdout.follows_rule(fields)
        self.prepared = {item["split"]: Prepared(**item) for item in fields.get("splits", ())}
        self.vocabulary = fields["vocabulary"]
        self.sample_context = fields["context"]
        if self.config.model != BUILT_IN:
            self.hub_config = hub.causal_config(str(directory))
        if fields["tokenizer"]:
            self.tokenizer = hub.tokenizer(str(directory))
        if (directory / "generation_config.json").exists():
            self.generation_config = hub.generation_config(str(directory))
        if fields.get("chats"):
            self.chats = ChatSplits(self.tokenizer, self.config.packing, self._most_held_out)
            self.chats.load(directory)

    def build_model(self) -> nn.Module:
        config = self.config
        if config.model == BUILT_IN:
            sizes = config.width, config.layers, config.heads, self.window
            return Transformer(*sizes, config.dropout, self.vocabulary, getattr(torch, config.dtype))
        pretrained = config.pretrained and not self.context.restoring
        auto = hub.transformers().AutoModelForCausalLM
        model = hub.load_model(auto, config.model, self.hub_config, pretrained, dtype=config.dtype)
        if self.generation_config is not None:
            model.generation_config = self.generation_config
        if self.chats and config.packing:
            self._shares_rows = batches.keeps_sequences_apart(model)
            if not (self._shares_rows or self.context.restoring):
                problem = f"{config.model} would let the chats of a packed row see each other"
                effect = "So a batch has the same chats, but each is padded to a row of its own"
                self.context.note(f"{problem}. {effect}. task.packing=false needs less memory.", warning=True)
        return model if config.lora is None else lora.adapted(model, config.lora, config.model)

    def dataset(self, split: str) -> Windows | StreamingDataset | Rows | None:
        config = self.config
        if (corpus := self._source(split)) is None:
            return None
        if self.chats:
            return self.chats.dataset(split, corpus, self.window, self.context)
        weights = config.weights if split == "train" or corpus.held_out else None
        is_text = split in self.prepared and self.prepared[split].is_of(corpus)
        if not is_text and (shards := self._shards.open(corpus.patterns, weights)) is not None:
            return self._side(shards, corpus) if corpus.fraction else shards
        tokens = self._tokens(split, corpus)
        if len(tokens) < 2:
            unit = "bytes" if self.tokenizer is None else "tokens"
            raise InputError(f"task.files: the {split} split has {len(tokens)} {unit} of text. Give it more.")
        return Windows(tokens, self.window)

    def collate(self, samples: list[Any]) -> Tensor | Labelled | ChatBatch:
        if self.chats:
            return batches.collate(samples, self._shares_rows)
        if not isinstance(samples[0], dict):
            return super().collate(samples)
        rows, labels = fold_samples([*map(self._reader.read, samples)], self.window, self.vocabulary)
        tokens = torch.from_numpy(rows)
        return tokens if labels is None else Labelled(tokens, torch.from_numpy(labels))

    def loss(self, model: nn.Module, batch: Tensor | Labelled | ChatBatch) -> Loss:
        if isinstance(batch, ChatBatch):
            if self.context.split is None:
                self.context.log("tokens_per_sample", batch.tokens_per_sample)
            logits = batches.answer_logits(model, batch).float()
            return Loss(F.cross_entropy(logits, batch.targets, reduction="sum"), len(batch.targets))
        tokens, labels = batch if isinstance(batch, Labelled) else (batch, batch)
        if self.context.split is None:
            self.context.log("tokens_per_sample", (tokens[:, 1:] != IGNORED).sum() / len(tokens))
        # Padding comes last, where a causal model's earlier positions do not see it.
        logits = self._logits(model, tokens[:, :-1].clamp(min=0))
        targets = labels[:, 1:].flatten()
        total = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")
        return Loss(total, (targets != IGNORED).sum())

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        return model.blocks if self.config.model == BUILT_IN else super().blocks(model)

    def predict(self, model: nn.Module, source: Path, output: Path) -> None:
        """Continue each line of `source`, or answer each chat. Write JSON lines of `prompt` and `text`."""
        if self.chats:
            replies = Replies(self.tokenizer, self.config.new_bytes, self.config.temperature, self._longest)
            replies.write(model, source, self.config.column, output)
            return
        with output.open("w", encoding="utf-8") as file:
            for prompt in filter(bytes.strip, text_bytes(source).split(b"\n")):
                new = self._continue(model, self._encode(prompt).tolist())
                text = (
                    bytes(new).decode(errors="replace")
                    if self.tokenizer is None
                    else self.tokenizer.decode(new)
                )
                print(json.dumps({"prompt": prompt.decode(errors="replace"), "text": text}), file=file)

    def _source(self, split: str) -> Corpus | None:
        """The split's files, whether of text or shards, and its part of them."""
        config = self.config
        if own := {"val": config.val_files, "test": config.test_files}.get(split):
            return Corpus(own, config.column)
        fraction = 0 if config.val_files else config.val_fraction
        if split == "train" or (split == "val" and fraction):
            return Corpus(config.files, config.column, fraction, held_out=split == "val")
        return None

    def _side(self, shards: StreamingDataset, corpus: Corpus) -> StreamingDataset:
        most = self._most_held_out
        if self.by_identity:
            sides = holdout.split_shards(shards, corpus.fraction, "task.files", "task.val_files", most)
        else:
            sides = released_holdout.split_shards(shards, corpus.fraction, "task.val_files", most)
        return sides[corpus.held_out]

    @property
    def _most_held_out(self) -> int | None:
        return None if "val_fraction" in self.config.model_fields_set else MOST_HELD_OUT

    @property
    def _longest(self) -> int:
        """The most tokens that the model takes."""
        text = self.hub_config.get_text_config() if self.hub_config else None
        return getattr(text, "max_position_embeddings", None) or 2**31

    @cached_property
    def _shards(self) -> TokenShards:
        return TokenShards(self.config.column, self._target_columns)

    @property
    def _target_columns(self) -> list[str]:
        """The columns that say which tokens to learn."""
        return [self.config.label_column, *self._reader.loss_masks] if self.config.label_column else []

    @property
    def _reader(self) -> SampleReader:
        config, is_new = self.config, self.asset_version > 1
        masks = LOSS_MASKS if is_new and config.label_column else ()
        return SampleReader(config.column, config.label_column, config.token_dtype, is_new, masks)

    def _tokens(self, split: str, corpus: Corpus) -> Tokens:
        if split in self.prepared:
            return self.prepared[split].tokens(corpus, self._text_tokenizer, self.context)
        if self.asset_version > 1:
            return in_memory(corpus.stream(partial(self.context.note, warning=True)), self._text_tokenizer)
        files = corpus.released_files
        if table := next((file for file in files if suffix_of(file) in TABLES), None):
            problem = f"This run reads {table} as plain text, JSON and all, as when it was started"
            self.context.note(f"{problem}. To learn its documents, {START_ANEW}.", warning=True)
        return self._encode(b"".join(released_chunks(files, corpus.fraction, corpus.held_out)))

    @property
    def _text_tokenizer(self) -> Any:
        """None stands for bytes."""
        if self.tokenizer is None and self.vocabulary != BYTES:
            problem = "The model's tokens are not bytes, so text needs a run with task.tokenizer."
            raise InputError(problem + self._no_tokenizer)
        return self.tokenizer

    def _encode(self, text: bytes) -> np.ndarray:
        if (tokenizer := self._text_tokenizer) is None:
            return np.frombuffer(text, np.uint8)
        tokens = tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False, verbose=False)
        return np.array(tokens, np.int32)

    def _logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        if self.config.model == BUILT_IN:
            return model(tokens)
        with hub.one_sequence_a_row():
            return model(input_ids=tokens, use_cache=False).logits

    def _continue(self, model: nn.Module, prompt: list[int]) -> list[int]:
        config = self.config
        tokens = list(prompt)
        for _ in range(config.new_bytes):
            recent = torch.tensor([tokens[-self.window :]], device=self.context.device)
            logits = self._logits(model, recent)[0, -1].float()
            if config.temperature:
                tokens.append(int((logits / config.temperature).softmax(-1).multinomial(1)))
            else:
                tokens.append(int(logits.argmax()))
        return tokens[len(prompt) :]
