"""GPT-2 and ResNet-50, each as a recipe's config with its shards, and as a bare loop would tune it."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from raywake.streaming import ShardWriter

Loss = Callable[..., Tensor]
BATCHES = 8  # that the bare loop goes round


class Workload(Protocol):
    name: str
    keys: dict[str, Any]  # of the run's config
    compile: bool

    def model(self) -> nn.Module: ...

    def tuned(self, device: torch.device) -> tuple[nn.Module, Loss]:
        """The bare loop's model, and its loss of a batch's tensors."""

    def batches(self) -> list[list[Tensor]]: ...


class Gpt2:
    """With no dropout and a vocabulary padded to a multiple of 64, as is usual in pre-training."""

    def __init__(self, folder: Path, toy: bool) -> None:
        self.batch, self.length, self.compile = (2, 16, False) if toy else (16, 1024, True)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64} if toy else {"vocab_size": 50_304}
        self.config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes)
        self.config.save_pretrained(folder / "model")
        self.tokens = np.random.default_rng(0).integers(self.config.vocab_size, size=(8192, self.length + 1))
        with ShardWriter(str(folder / "shards"), {"tokens": f"ndarray:int32:{self.length + 1}"}) as writer:
            for row in self.tokens.astype(np.int32):
                writer.write({"tokens": row})
        self.name = f"GPT-2 124M, {self.batch} x {self.length:,} tokens"
        task = {"name": "language_model", "model": str(folder / "model"), "pretrained": False}
        self.keys = {
            "task": task | {"files": str(folder / "shards"), "val_fraction": 0},
            "train": {"batch_size": self.batch, "precision": "auto"},
        }

    def model(self) -> nn.Module:
        return transformers.AutoModelForCausalLM.from_config(self.config)

    def tuned(self, device: torch.device) -> tuple[nn.Module, Loss]:
        """One graph from the tokens to the loss. It calls the blocks itself, so attention gets no mask."""
        model = self.model().to(device).train()
        body = model.transformer

        def loss(tokens: Tensor) -> Tensor:
            hidden = body.wte(tokens[:, :-1]) + body.wpe.weight[: self.length]
            for block in body.h:
                hidden = block(hidden)
            logits = model.lm_head(body.ln_f(hidden))
            return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

        return model, torch.compile(loss) if self.compile else loss

    def batches(self) -> list[list[Tensor]]:
        rows = torch.from_numpy(self.tokens[: BATCHES * self.batch])
        return [[tokens.pin_memory()] for tokens in rows.split(self.batch)]


class ResNet50:
    """The run decodes JPEGs of the model's size in loader workers."""

    def __init__(self, folder: Path, toy: bool) -> None:
        self.batch, self.side, self.classes = (4, 32, 4) if toy else (256, 224, 1000)
        self.compile = not toy
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]} if toy else {}
        self.config = transformers.ResNetConfig(num_labels=self.classes, **sizes)
        self.config.save_pretrained(folder / "model")
        pictures = [self._jpeg(seed) for seed in range(64)]
        with ShardWriter(str(folder / "shards"), {"image": "bytes", "label": "int"}) as writer:
            for number in range(32 * self.batch):
                writer.write({"image": pictures[number % 64], "label": number % self.classes})
        self.name = f"ResNet-50, {self.batch} images"
        task = {"name": "classification", "model": str(folder / "model"), "pretrained": False}
        task |= {"classes": self.classes, "image_size": self.side, "val_fraction": 0}
        fast = {"precision": "auto", "channels_last": True, "cudnn_benchmark": True}
        self.keys = {
            "task": task | {"train": str(folder / "shards")},
            "train": {"batch_size": self.batch} | fast,
            "data": {"loader_workers": 0 if toy else min(8, os.cpu_count() or 1)},
        }

    def _jpeg(self, seed: int) -> bytes:
        """Smoothed noise, which takes about as many bytes as a photograph."""
        coarse = np.random.default_rng(seed).integers(256, size=(56, 56, 3), dtype=np.uint8)
        picture = Image.fromarray(coarse).resize((self.side, self.side), Image.Resampling.BICUBIC)
        picture.save(file := io.BytesIO(), "jpeg")
        return file.getvalue()

    def model(self) -> nn.Module:
        return transformers.AutoModelForImageClassification.from_config(self.config)

    def tuned(self, device: torch.device) -> tuple[nn.Module, Loss]:
        model = self.model().to(device, memory_format=torch.channels_last).train()
        mean, std = (torch.full((3, 1, 1), value, device=device) for value in (0.45, 0.225))

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(model((images / 255 - mean) / std).logits.float(), labels)

        return model, torch.compile(loss) if self.compile else loss

    def batches(self) -> list[list[Tensor]]:
        def batch() -> list[Tensor]:
            images = torch.randint(256, (self.batch, self.side, self.side, 3), dtype=torch.uint8)
            labels = torch.randint(self.classes, (self.batch,))
            return [images.pin_memory().permute(0, 3, 1, 2), labels.pin_memory()]

        return [batch() for _ in range(BATCHES)]
