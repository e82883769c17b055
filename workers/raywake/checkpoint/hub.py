"""Models from Hugging Face's transformers: their stored keys, and what `from_pretrained` needs."""

import copy
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from raywake.checkpoint.slices import assembled
from raywake.layout import ASSETS, HUB
from raywake.modules import walk
from raywake.storage import Folder

CONFIG = "config.json"
_PROCESSOR_FILES = (
    *("tokenizer", "vocab.", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template."),
    *("spiece.model", "sentencepiece.", "preprocessor_config.json", "processor_config.json"),
)


def _bare(model: nn.Module) -> Any:
    """The model without wrappers, if it is one of transformers'; else None."""
    library = sys.modules.get("transformers.modeling_utils")  # whoever made such a model has imported it
    bare = [module for module, _, prefix in walk(model) if not prefix][-1]
    return bare if library is not None and isinstance(bare, library.PreTrainedModel) else None


def under_own_keys(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """`save_pretrained` stores many models under other keys than theirs. The library knows the way back."""
    if (bare := _bare(model)) is None:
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


def store_config(run: Folder, model: nn.Module) -> None:
    """In the run, so that an export needs neither the task's code nor transformers."""
    if (bare := _bare(model)) is None:
        return
    config = copy.deepcopy(bare.config)
    config.architectures, config.dtype = [type(bare).__name__], bare.dtype
    # A config that JSON cannot hold is no reason not to train.
    with TemporaryDirectory(prefix="raywake-") as staging, suppress(TypeError):
        config.to_json_file(Path(staging, CONFIG))
        if bare.can_generate():
            bare.generation_config.to_json_file(Path(staging, "generation_config.json"))
        (run / HUB).upload_tree(Path(staging))


def companions(run: Folder) -> dict[str, Folder]:
    """By name: the model's config, and any tokenizer among the task's assets. Empty for other models."""
    found = {
        name: folder / name
        for folder in (run / ASSETS, run / HUB)
        for name, info in folder.entries().items()
        if info.is_file and name.startswith((CONFIG, "generation_config.json", *_PROCESSOR_FILES))
    }
    return found if CONFIG in found else {}
