"""The `language_model` recipe."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, model_validator
from torch import Tensor, nn

from raywake import InputError, InputPath, Loss, Task
from raywake.recipes.language_model.model import ByteTransformer
from raywake.recipes.language_model.text import (
    IGNORED,
    Windows,
    find_files,
    hold_out,
    read_text,
    standard_library,
)

Files = Annotated[
    list[InputPath], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class LanguageModel(Task):
    class Config(BaseModel):
        files: Files | None = None
        val_files: Files | None = None
        test_files: Files | None = None
        val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
        width: PositiveInt = 64
        layers: PositiveInt = 2
        heads: PositiveInt = 4
        context: PositiveInt = 64
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
        new_bytes: PositiveInt = 200
        temperature: Annotated[float, Field(ge=0)] = 0.8

        @model_validator(mode="after")
        def _heads_fit(self) -> Self:
            if self.width % (2 * self.heads):
                raise ValueError(f"task.width must be a multiple of twice task.heads ({2 * self.heads})")
            return self

    config: Config

    def build_model(self) -> nn.Module:
        config = self.config
        return ByteTransformer(config.width, config.layers, config.heads, config.context, config.dropout)

    def dataset(self, split: str) -> Windows | None:
        config = self.config
        fraction = 0 if config.val_files else config.val_fraction
        if own := {"val": config.val_files, "test": config.test_files}.get(split):
            text = b"".join(map(read_text, find_files(own)))
        elif split == "train" or (split == "val" and fraction):
            text = hold_out(
                standard_library() if config.files is None else find_files(config.files), fraction, split
            )
        else:
            return None
        if len(text) < 2:
            raise InputError(f"task.files: the {split} split has {len(text)} bytes of text. Give it more.")
        return Windows(text, config.context)

    def loss(self, model: ByteTransformer, batch: Tensor) -> Loss:
        logits, targets = model(batch[:, :-1].clamp(min=0)), batch[:, 1:].flatten()
        total = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")
        return Loss(total, (targets != IGNORED).sum())

    def blocks(self, model: ByteTransformer) -> Iterable[nn.Module]:
        return model.blocks

    def predict(self, model: ByteTransformer, source: Path, output: Path) -> None:
        """Continue each line of `source`, and write JSON lines of `prompt` and `text`."""
        with output.open("w", encoding="utf-8") as file:
            for prompt in filter(bytes.strip, read_text(source).split(b"\n")):
                row = {"prompt": prompt, "text": self._continue(model, prompt)}
                print(
                    json.dumps({key: text.decode(errors="replace") for key, text in row.items()}), file=file
                )

    def _continue(self, model: ByteTransformer, prompt: bytes) -> bytes:
        text, config = bytearray(prompt), self.config
        for _ in range(config.new_bytes):
            recent = torch.tensor([list(text[-config.context :])], device=self.context.device)
            logits = model(recent)[0, -1].float()
            if config.temperature:
                text.append(int((logits / config.temperature).softmax(-1).multinomial(1)))
            else:
                text.append(int(logits.argmax()))
        return bytes(text[len(prompt) :])
