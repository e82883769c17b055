"""What the tagger has to know of a Hugging Face encoder, whose own code it runs unchanged."""

from typing import Any

import torch
from torch import Tensor, nn

from raywake import InputError
from raywake.recipes import hub
from raywake.recipes.tagging.batches import Batch

# These take any attention mask and any position ids, so sentences can share a row. The value tells whether
# positions are counted from after the padding token's id.
PACKABLE = {"bert": False, "electra": False, "roberta": True, "xlm-roberta": True, "camembert": True}


def open_encoder(name: str, layers: int | None) -> tuple[Any, Any]:
    """Its config, cut to the first `layers`, and its tokenizer."""
    library = hub.transformers("task.encoder")
    with hub.loading(f"task.encoder: {name} is not a Hugging Face model that loads"):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    tokenizer = hub.tokenizer(name, required=True, key="task.encoder")
    marks = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id
    if config.is_encoder_decoder or None in marks or not hasattr(config, "num_hidden_layers"):
        raise InputError(
            f"task.encoder: {name} is a {config.model_type} model, and not a BERT-style encoder."
        )
    config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return config, tokenizer


def longest_input(config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    return int(min(positions - _first_position(config), tokenizer.model_max_length))


def _first_position(config: Any) -> int:
    return config.pad_token_id + 1 if PACKABLE.get(config.model_type) else 0


def load_encoder(name: str, config: Any, pretrained: bool) -> nn.Module:
    encoder = hub.load_model(hub.transformers().AutoModel, name, config, pretrained, "task.encoder")
    if getattr(encoder, "pooler", None) is not None and config.model_type != "squeezebert":  # it insists
        encoder.pooler = None
    return encoder


def layers_of(encoder: Any) -> nn.ModuleList:
    count = encoder.config.num_hidden_layers
    found = [part for part in encoder.modules() if isinstance(part, nn.ModuleList) and len(part) == count]
    if not found or hasattr(encoder.config, "num_hidden_groups"):
        problem = (
            f"the layers of {encoder.config.model_type} are shared or nested, so no adapter fits between them"
        )
        raise InputError(f"task.encoder: {problem}. Choose another, or set task.model=bert_word_lstm.")
    return found[0]


def encode(encoder: Any, batch: Batch) -> Tensor:
    """[rows, width, hidden]"""
    inputs = {"attention_mask": (batch.windows > 0).long()}
    if encoder.config.model_type in PACKABLE:
        apart = batch.windows[:, None, :, None] != batch.windows[:, None, None, :]
        inputs["attention_mask"] = torch.where(apart, -torch.inf, 0)
        inputs["position_ids"] = batch.positions + _first_position(encoder.config)
    return encoder(input_ids=batch.pieces, **inputs)[0]
