"""Tiny causal models with a chat template, as folders, and chats for them."""

import json
import random

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# The same text, with the markers from which transformers makes a mask of its own.
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>\n{% endgeneration %}{% else %}{{ m.content }}<|end|>\n{% endif %}{% endfor %}"
)
WORDS = ("red", "green", "blue", "cat", "dog", "bird", "é", "猫")
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
OWN_SIZES = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"final_logit_softcapping": 2.0},
    "mistral": GROUPED | {"sliding_window": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}


def tiny_tokenizer(template=CHATML):
    """Byte-level BPE. Its end of a turn is not its EOS token."""
    core = tokenizers.ByteLevelBPETokenizer()
    text = [" ".join(WORDS), *WORDS, " red", "user", "assistant", "\n\n"] * 2
    core.train_from_iterator(text, 320, special_tokens=["<eos>", "<|start|>", "<|end|>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=template
    )


def tiny_model(kind="llama", attention=None):
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    sizes = SIZES | OWN_SIZES.get(kind, {}) | special
    config = transformers.AutoConfig.for_model(kind, vocab_size=320, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def tiny_chat_model(folder, kind="llama", template=CHATML):
    model = tiny_model(kind)
    model.generation_config.eos_token_id = [0, 319]
    model.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def turns(*texts):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def random_chats(count, seed=0):
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))

    return [{"messages": turns(*(text() for _ in range(draw.choice([2, 2, 4]))))} for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
