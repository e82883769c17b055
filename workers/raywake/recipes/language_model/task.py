"""The `language_model` recipe."""

import json
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from raywake import InputError, InputPath, Loss, ModelName, Task
from raywake.recipes.common import hub
from raywake.recipes.common.assets import read_asset
from raywake.recipes.common.holdout import hold_out_shards
from raywake.recipes.language_model.model import BYTES, Transformer
from raywake.recipes.language_model.text import (
    IGNORED,
    Windows,
    hold_out,
    standard_library,
    text_bytes,
    text_files,
)
from raywake.recipes.language_model.tokens import COLUMNS, fold, tokens_of
from raywake.streaming import StreamingDataset, has_index

ASSET, ASSET_VERSION = "language_model.json", 1
BUILT_IN: Final = "transformer"
FIRST_SAMPLES = 256  # of shards, which give the context
MOST_HELD_OUT = 1024  # samples of shards
Files = Annotated[
    list[InputPath], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class LanguageModel(Task):
    class Config(BaseModel):
        files: Files | None = None
        val_files: Files | None = None
        test_files: Files | None = None
        val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
        weights: list[NonNegativeFloat] | None = None
        column: str | None = None
        token_dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
        model: Literal["transformer"] | ModelName = BUILT_IN
        pretrained: bool = True
        tokenizer: ModelName | None = None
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
            return self

    config: Config
    # prepare() sets these attributes. With the defaults, the model is the built-in one, over bytes.
    hub_config: Any = None
    tokenizer: Any = None
    vocabulary = BYTES
    sample_context: int | None = None

    @property
    def window(self) -> int:
        given = "context" in self.config.model_fields_set
        return self.config.context if given else self.sample_context or self.config.context

    def prepare(self) -> None:
        config = self.config
        if config.model != BUILT_IN:
            self.hub_config = hub.causal_config(config.model)
        if config.tokenizer or self.hub_config:
            self.tokenizer = hub.tokenizer(config.tokenizer or config.model, required=bool(config.tokenizer))
        text = self.hub_config.get_text_config() if self.hub_config else None
        known = 0 if self.tokenizer is None else len(self.tokenizer)
        self.vocabulary = text.vocab_size if text else config.vocabulary or known or BYTES
        if known > self.vocabulary:
            raise InputError(f"task.tokenizer has {known} tokens, but the model has {self.vocabulary}.")
        longest = getattr(text, "max_position_embeddings", None) or 2**31
        if (shards := self._shards(config.files, config.weights)) is not None:
            first = [
                tokens_of(shards[at], config.token_dtype) for at in range(min(FIRST_SAMPLES, len(shards)))
            ]
            self.sample_context = min(max([2, *map(len, first)]) - 1, longest)
            if first:
                fold(first, self.window, self.vocabulary)  # a token that is out of range shows now
        elif config.weights:
            raise InputError("task.weights mixes folders of shards, and task.files names none.")
        elif "context" not in config.model_fields_set:
            self.sample_context = min(config.context, longest)
        if self.window > longest:
            raise InputError(
                f"task.context is {self.window}, but {config.model} takes at most {longest} tokens."
            )

    def save_assets(self, directory: Path) -> None:
        fields = {
            "vocabulary": self.vocabulary,
            "context": self.sample_context,
            "tokenizer": self.tokenizer is not None,
        }
        (directory / ASSET).write_text(json.dumps({"version": ASSET_VERSION, **fields}))
        for part in (self.hub_config, self.tokenizer):
            if part is not None:
                part.save_pretrained(directory)

    def load_assets(self, directory: Path) -> None:
        if not (directory / ASSET).exists():
            return
        fields = read_asset(directory / ASSET, ASSET_VERSION)
        self.vocabulary = fields["vocabulary"]
        self.sample_context = fields["context"]
        if self.config.model != BUILT_IN:
            self.hub_config = hub.causal_config(str(directory))
        if fields["tokenizer"]:
            self.tokenizer = hub.tokenizer(str(directory), required=True)

    def build_model(self) -> nn.Module:
        config = self.config
        if config.model == BUILT_IN:
            return Transformer(
                config.width, config.layers, config.heads, self.window, config.dropout, self.vocabulary
            )
        pretrained = config.pretrained and not self.context.restoring
        return hub.load_model(
            hub.transformers().AutoModelForCausalLM, config.model, self.hub_config, pretrained
        )

    def dataset(self, split: str) -> Windows | StreamingDataset | None:
        config = self.config
        own = {"val": config.val_files, "test": config.test_files}.get(split)
        fraction = 0 if own or config.val_files else config.val_fraction
        if not (own or split == "train" or (split == "val" and fraction)):
            return None
        shards = self._shards(own, None) if own else self._shards(config.files, config.weights)
        if shards is not None:
            if "val_fraction" not in config.model_fields_set and fraction * len(shards) > MOST_HELD_OUT:
                fraction = max(MOST_HELD_OUT / len(shards), 1e-6)
            return hold_out_shards(shards, fraction, split == "val", "task.val_files")
        patterns = own or config.files
        files = standard_library() if patterns is None else text_files(patterns)
        text = b"".join(map(text_bytes, files)) if own else hold_out(files, fraction, split)
        tokens = self._encode(text)
        if len(tokens) < 2:
            raise InputError(f"task.files: the {split} split has {len(text)} bytes of text. Give it more.")
        return Windows(tokens, self.window)

    def collate(self, samples: list[Any]) -> Tensor:
        if not isinstance(samples[0], dict):
            return super().collate(samples)
        tokens = [tokens_of(sample, self.config.token_dtype) for sample in samples]
        return torch.from_numpy(fold(tokens, self.window, self.vocabulary))

    def loss(self, model: nn.Module, batch: Tensor) -> Loss:
        # Padding comes last, where a causal model's earlier positions do not see it.
        logits = self._logits(model, batch[:, :-1].clamp(min=0))
        targets = batch[:, 1:].flatten()
        total = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")
        return Loss(total, (targets != IGNORED).sum())

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        return model.blocks if self.config.model == BUILT_IN else super().blocks(model)

    def predict(self, model: nn.Module, source: Path, output: Path) -> None:
        """Continue each line of `source`, and write JSON lines of `prompt` and `text`."""
        with output.open("w", encoding="utf-8") as file:
            for prompt in filter(bytes.strip, text_bytes(source).split(b"\n")):
                new = self._continue(model, list(self._encode(prompt)))
                text = (
                    bytes(new).decode(errors="replace")
                    if self.tokenizer is None
                    else self.tokenizer.decode(new)
                )
                print(json.dumps({"prompt": prompt.decode(errors="replace"), "text": text}), file=file)

    def _shards(
        self, files: Sequence[str] | None, weights: Sequence[float] | None
    ) -> StreamingDataset | None:
        if not (files and any(map(has_index, files))):
            return None
        column = self.config.column
        if column is None:
            stored = StreamingDataset(files, columns=[]).columns
            if not stored:
                return StreamingDataset(files)
            column = next((name for name in COLUMNS if name in stored), None)
            if column is None:
                raise InputError(
                    f"task.column: name the column of token ids. The shards have: {', '.join(stored)}."
                )
        return StreamingDataset(files, weights=weights, columns=[column])

    def _encode(self, text: bytes) -> bytes | array:
        if self.tokenizer is not None:
            return array(
                "i",
                self.tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False, verbose=False),
            )
        if self.vocabulary != BYTES:
            raise InputError("The model's tokens are not bytes, so text needs a run with task.tokenizer.")
        return text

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
