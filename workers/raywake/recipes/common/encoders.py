"""Opens a BERT-style Hugging Face encoder for `task.encoder`."""

from typing import Any

from torch import nn

from raywake import InputError
from raywake.recipes.common import hub

# The model types that count positions from after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
# The model types that have BERT's own layers, and take any attention mask and any position ids.
PLAIN_BERTS = ("bert", "electra", "roberta", "xlm-roberta", "camembert")


def open_encoder(name: str, layers: int | None) -> tuple[Any, Any]:
    """The encoder's config, cut to the first `layers`, and its tokenizer."""
    library = hub.transformers("task.encoder")
    with hub.loading(f"task.encoder: {name} is not a Hugging Face model that loads"):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    tokenizer = hub.tokenizer(name, key="task.encoder")
    marks = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id
    if config.is_encoder_decoder or None in marks or not hasattr(config, "num_hidden_layers"):
        raise InputError(
            f"task.encoder: {name} is a {config.model_type} model, and not a BERT-style encoder."
        )
    config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return config, tokenizer


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in _OFFSET_POSITIONS else 0


def longest_input(config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    return int(min(positions - first_position(config), tokenizer.model_max_length))


def load_encoder(name: str, config: Any, pretrained: bool) -> nn.Module:
    """Load the encoder without its pooler, which would get no gradient."""
    encoder = hub.load_model(hub.transformers().AutoModel, name, config, pretrained, "task.encoder")
    # SqueezeBERT calls its pooler without looking whether it has one.
    if getattr(encoder, "pooler", None) is not None and config.model_type != "squeezebert":
        encoder.pooler = None
    return encoder
