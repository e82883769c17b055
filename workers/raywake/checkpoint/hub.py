"""What `from_pretrained` needs beside the weights, for a model from Hugging Face's transformers."""

import copy
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from raywake.layout import ASSETS, HUB
from raywake.modules import walk
from raywake.storage import Folder

CONFIG = "config.json"
_PROCESSOR_FILES = (
    *("tokenizer", "vocab.", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template."),
    *("spiece.model", "sentencepiece.", "preprocessor_config.json", "processor_config.json"),
)


def store_config(run: Folder, model: nn.Module) -> None:
    """In the run, so that an export needs neither the task's code nor transformers."""
    library = sys.modules.get("transformers.modeling_utils")  # whoever made such a model has imported it
    bare: Any = [module for module, _, prefix in walk(model) if not prefix][-1]
    if library is None or not isinstance(bare, library.PreTrainedModel):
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
