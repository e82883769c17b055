"""What the recipes share in loading from Hugging Face."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raywake import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def transformers(key: str = "task.model") -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(f"{key}: a Hugging Face model needs `pip install transformers`.") from None
    return transformers


@contextmanager
def loading(problem: str) -> Iterator[None]:
    """Turn the library's errors into an `InputError` that starts with `problem`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        if reason.startswith("Repo id"):  # the library takes any path that is no folder for a name
            reason = "There is no such folder, and no model can have that name."
        raise InputError(f"{problem}. {reason}") from None


def load_model(
    auto: Any, name: str, config: Any, pretrained: bool, key: str = "task.model", dtype: str = "float32"
) -> Any:
    """Load a model from safetensors only, and without running code from its repository."""
    with loading(f"{key}: the weights of {name} do not load"):
        if not pretrained:
            return auto.from_config(copy.deepcopy(config), dtype=dtype)  # peft may change the model's own
        options = {"ignore_mismatched_sizes": True, "use_safetensors": True, "trust_remote_code": False}
        # On a GPU the library would fetch kernels from the Hub, which a resumed run's model would not have.
        return auto.from_pretrained(name, config=config, dtype=dtype, use_kernels=False, **options)


def one_sequence_a_row() -> AbstractContextManager[None]:
    """Keep a causal model from searching its own position ids for packed sequences.

    The search makes the host wait for a GPU. Compiled, it assumes some, and attention then gets a mask in
    place of its causal kernel.
    """
    return _finding_sequences(_none_packed)


def packed_rows() -> AbstractContextManager[None]:
    """Have a causal model start a sequence at each position id of 0, without that search's wait."""
    return _finding_sequences(_numbered)


@contextmanager
def _finding_sequences(find: Callable[[Any], Any]) -> Iterator[None]:
    masks = transformers().masking_utils
    search = masks.find_packed_sequence_indices
    masks.find_packed_sequence_indices = find
    try:
        yield
    finally:
        masks.find_packed_sequence_indices = search


def _none_packed(position_ids: Any) -> None:
    return None


def _numbered(position_ids: Any) -> Any:
    return (position_ids == 0).cumsum(-1) - 1


def generation_config(name: str) -> Any:
    """None if the model has no such file."""
    try:
        return transformers().GenerationConfig.from_pretrained(name)
    except OSError:
        return None


def causal_config(name: str) -> Any:
    with loading(f"task.model: {name} is neither `transformer` nor a Hugging Face model that loads"):
        config = transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_decoder = getattr(config, "is_decoder", False)
    masked = type(config) in transformers().MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if masked or type(config) not in transformers().MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"task.model: {name} is a {config.model_type} model, and not a causal language model."
        )
    return config


def tokenizer(name: str, key: str = "task.tokenizer") -> Any:
    with loading(f"{key}: {name} has no tokenizer that loads"):
        found = transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) <= len(found.all_special_tokens):  # what the library makes of no files
            raise ValueError("Its vocabulary is empty.")
    return found


@dataclass(frozen=True)
class ImageInputs:
    """What a Hugging Face model expects of its images."""

    size: int
    channels: int
    mean: Sequence[float]
    std: Sequence[float]


def image_inputs(name: str, config: Any) -> ImageInputs:
    """What the model expects, read from its processor's file: the processor classes need torchvision."""
    try:
        path = transformers().utils.cached_file(name, "preprocessor_config.json")
        processor = json.loads(Path(path).read_bytes())
    except OSError:
        processor = {}
    size = processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", 224)
    if not isinstance(size, int):
        size = min(size.values() if isinstance(size, dict) else size)
    channels = getattr(config, "num_channels", 3)
    return ImageInputs(
        size,
        channels,
        processor.get("image_mean", IMAGENET_MEAN)[:channels],
        processor.get("image_std", IMAGENET_STD)[:channels],
    )
