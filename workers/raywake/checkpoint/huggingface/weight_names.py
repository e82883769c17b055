"""Models from transformers and diffusers: their stored keys, and what `from_pretrained` needs."""

import copy
import json
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from raywake.checkpoint.huggingface import adapters
from raywake.checkpoint.sharded import assembled
from raywake.modules import saved_buffers, walk
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import EXPORT, MODEL_CONFIG

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS_KEY = "transformers_weights"  # in a config: the file that `from_pretrained` reads
NOTE, NOTE_FORMAT, NOTE_VERSION = "model.json", "raywake.model", 1
_PEFT_PREFIXES = "base_model.", "prompt_encoder.", "word_embeddings."  # of a PeftModel's keys
_WRAPPED_KEY = re.compile(
    r"(^|\.)(base_layer|original_module|parametrizations|prompt_encoder)\.|(weight|bias)_(orig|mask|g|u|v)$"
)
_CHAT_TEMPLATES = "additional_chat_templates"  # a folder
_PROCESSOR_FILES = (
    *("tokenizer", "vocab.", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template."),
    *("spiece.model", "sentencepiece.", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", _CHAT_TEMPLATES, "bpe.codes", "source.spm", "target.spm"),
)


def unwrapped(model: nn.Module) -> Any:
    """The model inside any DDP or `torch.compile` wrappers."""
    return [module for module, _, prefix in walk(model) if not prefix][-1]


def is_transformers(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # whoever made such a model has imported it
    return library is not None and isinstance(model, library.PreTrainedModel)


def is_diffusers(model: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(model, library.ModelMixin)


def under_own_keys(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """`state` under the model's own keys, for the many models whose keys `save_pretrained` renames."""
    bare = unwrapped(model)
    if (adapter := adapters.under_own_keys(bare, state)) is not None:
        return adapter
    if not is_transformers(bare):
        return state
    options = {"dtype": bare.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        loaded, report = type(bare).from_pretrained(
            None, config=copy.deepcopy(bare.config), state_dict=assembled(dict(state)), **options
        )
    except (TypeError, ValueError, RuntimeError):  # a class that takes more than its config, for one
        return state
    found = {key: item for key, item in loaded.state_dict().items() if key not in report["missing_keys"]}
    misshapen = {key: torch.empty(shape, device="meta") for key, shape, _ in report["mismatched_keys"]}
    return found | misshapen | dict.fromkeys(sorted(report["unexpected_keys"]))


def is_wrapped_key(key: str) -> bool:
    """Whether an adapter, a parametrization or pruning has given a weight this key."""
    return _WRAPPED_KEY.search(key) is not None


def skeleton(model: Any) -> Any:
    """What `from_pretrained` would build from the model's config, without weights. None if it could not."""
    try:
        with torch.device("meta"):
            if is_diffusers(model):  # its live config takes positional arguments for defaults
                return _own_class(model).from_config(json.loads(model.to_json_string()))
            return _own_class(model)(_config_of(model))
    except Exception:  # a class that takes more than its config, for one
        return None


def write_generation_config(model: Any, directory: Path) -> None:
    if model.can_generate():
        model.generation_config.to_json_file(directory / GENERATION_CONFIG)


def store_config(run: StoragePath, model: nn.Module) -> None:
    """Store the model's config, so that exporting a plain model needs neither the task nor transformers."""
    bare = unwrapped(model)
    if not hasattr(bare, "save_pretrained"):
        return
    (run / MODEL_CONFIG).write_record(NOTE, NOTE_FORMAT, NOTE_VERSION, {"plain": _is_plain(bare)})
    if is_transformers(bare):
        # A config that JSON cannot hold is no reason not to train.
        with TemporaryDirectory(prefix="raywake-") as staging, suppress(TypeError):
            _config_of(bare).to_json_file(Path(staging, CONFIG))
            write_generation_config(bare, Path(staging))
            (run / MODEL_CONFIG).upload_tree(Path(staging))


def needs_model(home: StoragePath, keys: Iterable[str]) -> bool:
    """Whether the stored config and these keys may not be all that `from_pretrained` needs."""
    if (home / MODEL_CONFIG).has(NOTE):
        return not (home / MODEL_CONFIG).read_record(NOTE, NOTE_FORMAT, NOTE_VERSION).get("plain")
    if home.has(EXPORT) and any(map(home.has, (CONFIG, ADAPTER_CONFIG))):
        return True
    return (home / MODEL_CONFIG).has(CONFIG) or all(key.startswith(_PEFT_PREFIXES) for key in keys)


def companions(home: StoragePath, assets: Path, is_described: bool = False) -> dict[str, StoragePath]:
    """The files that go beside exported weights, by name: the model's config, and any tokenizer's files.

    Without a config there are none, unless `is_described` says that the export has one already.
    """
    configs = home if home.has(EXPORT) else home / MODEL_CONFIG
    found = {
        name: folder / name
        for folder in (StoragePath.at(assets), configs)
        for name, info in folder.entries(recursive=True).items()
        if info.is_file and name.startswith((CONFIG, GENERATION_CONFIG, *_PROCESSOR_FILES))
        if name.rpartition("/")[0] in ("", _CHAT_TEMPLATES)
    }
    return found if is_described or CONFIG in found else {}


def _own_class(model: nn.Module) -> Any:
    """The model's class, under the subclass that FSDP gives it."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def _config_of(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [_own_class(model).__name__], model.dtype
    vars(config).pop(WEIGHTS_KEY, None)  # of the folder that the model was loaded from
    return config


def _is_plain(model: Any) -> bool:
    """Whether the model's class is transformers' own, and it has just the keys that its config gives it."""

    def keys(root: nn.Module) -> set[str]:
        return {  # not from state_dict(), for which the other ranks may have to join in
            prefix + name
            for module, _, prefix in walk(root)
            for name in (*module._parameters, *saved_buffers(module))
        }

    if not (is_transformers(model) and _own_class(model).__module__.startswith("transformers.")):
        return False
    built = skeleton(model)
    return built is not None and keys(built) == keys(model)
