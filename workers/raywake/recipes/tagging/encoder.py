"""What the tagger has to know of a Hugging Face encoder, whose own code it runs unchanged."""

from typing import Any

import torch
from torch import Tensor, nn

from raywake import InputError
from raywake.recipes.common.encoders import PLAIN_BERTS, first_position
from raywake.recipes.tagging.batches import SentenceBatch


def layers_of(encoder: Any) -> nn.ModuleList:
    count = encoder.config.num_hidden_layers
    found = [part for part in encoder.modules() if isinstance(part, nn.ModuleList) and len(part) == count]
    if not found or hasattr(encoder.config, "num_hidden_groups"):
        problem = (
            f"the layers of {encoder.config.model_type} are shared or nested, so no adapter fits between them"
        )
        raise InputError(f"task.encoder: {problem}. Choose another, or set task.model=bert_word_lstm.")
    return found[0]


def encode(encoder: Any, batch: SentenceBatch) -> Tensor:
    """The encoder's last hidden states: [rows, width, hidden]."""
    inputs = {"attention_mask": (batch.windows > 0).long()}
    if encoder.config.model_type in PLAIN_BERTS:  # sentences may share a row
        apart = batch.windows[:, None, :, None] != batch.windows[:, None, None, :]
        inputs["attention_mask"] = torch.where(apart, -torch.inf, 0)
        inputs["position_ids"] = batch.positions + first_position(encoder.config)
    return encoder(input_ids=batch.pieces, **inputs)[0]
