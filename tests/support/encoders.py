"""Tiny Hugging Face encoders with random weights, as folders."""

import string

import torch
import transformers

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
OWN_SIZES = {"distilbert": {"hidden_dim": 64}, "electra": {"intermediate_size": 64, "embedding_size": 16}}
HAN = "".join(map(chr, range(0x4E00, 0x4E40)))


def tiny_encoder(folder, kind="bert", words=(), dropout=0.1):
    """Its tokenizer knows `words` and the characters in HAN, and spells other lower-case words."""
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *HAN, *letters, *words])
    transformers.BertTokenizer({piece: at for at, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = SIZES | OWN_SIZES.get(kind, {"intermediate_size": 64}) | {"vocab_size": len(pieces)}
    sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(
        folder
    )
    return folder


def tiny_backbone(folder, kind):
    # With 8 channels, torch's backward of a strided 1x1 convolution crashes on a channels-last batch.
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 16], "depths": [1, 1]}
    if kind == "vit":
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, image_size=64, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder
