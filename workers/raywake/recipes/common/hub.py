"""What the recipes share in loading from Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raywake import InputError


def transformers(key: str = "task.model") -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(f"{key}: a Hugging Face model needs `pip install transformers`.") from None
    return transformers


@contextmanager
def loading(problem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        if reason.startswith("Repo id"):  # the library takes any path that is no folder for a name
            reason = "There is no such folder, and no model can have that name."
        raise InputError(f"{problem}. {reason}") from None


def load_model(auto: Any, name: str, config: Any, pretrained: bool, key: str = "task.model") -> Any:
    """In float32, from safetensors only, and without running code from the model's repository."""
    with loading(f"{key}: the weights of {name} do not load"):
        if not pretrained:
            return auto.from_config(config, dtype="float32")
        options = {"ignore_mismatched_sizes": True, "use_safetensors": True, "trust_remote_code": False}
        return auto.from_pretrained(name, config=config, dtype="float32", **options)


def causal_config(name: str) -> Any:
    with loading(f"task.model: {name} is neither `transformer` nor a Hugging Face model that loads"):
        config = transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    masked = type(config) in transformers().MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", 0
    )
    if masked or type(config) not in transformers().MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"task.model: {name} is a {config.model_type} model, and not a causal language model."
        )
    return config


def tokenizer(name: str, required: bool, key: str = "task.tokenizer") -> Any:
    """None for a model that has none, unless one is `required`."""
    try:
        with loading(f"{key}: {name} has no tokenizer that loads"):
            found = transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if len(found) <= len(found.all_special_tokens):  # what the library makes of no files
                raise ValueError("Its vocabulary is empty.")
    except InputError:
        if required:
            raise
        return None
    return found
