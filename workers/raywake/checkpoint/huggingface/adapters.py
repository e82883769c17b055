"""peft's adapters in a model: finding them, looking through them, and merging or saving them."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raywake.errors import InputError


def _is(module: Any, home: str, *kinds: str) -> bool:
    """`isinstance` for the named classes of `peft.<home>`, without importing peft."""
    library = sys.modules.get(f"peft.{home}")  # whoever made such a module has imported it
    return library is not None and isinstance(module, tuple(getattr(library, kind) for kind in kinds))


def _is_layer(module: Any) -> bool:
    return _is(module, "tuners.tuners_utils", "BaseTunerLayer")


def layers_of(model: nn.Module) -> list[Any]:
    return list(filter(_is_layer, model.modules()))


def host_of(model: Any) -> Any:
    """The model that a `PeftModel` wraps, with the adapters' layers in it. Any other model is its own."""
    if _is(model, "mixed_model", "PeftMixedModel"):
        return model.base_model.model
    return model.get_base_model() if _is(model, "peft_model", "PeftModel") else model


def learns_prompts(model: Any) -> bool:
    """Whether the adapter is a learned prompt, which is outside the layers and which only peft can load."""
    return _is(model, "peft_model", "PeftModel") and model.active_peft_config.is_prompt_learning


def is_wrapper(module: Any) -> bool:
    return _is_layer(module) or _is(module, "utils.other", "AuxiliaryTrainingWrapper")


def look_through(module: Any, merged: bool) -> Any:
    """The module that peft has wrapped. With `merged`, the trained copy of one in `modules_to_save`."""
    if _is(module, "utils.other", "TrainableTokensWrapper"):
        module = module.token_adapter
    if _is(module, "utils.other", "ModulesToSaveWrapper"):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        uses_copy = merged and active and not module.disable_adapters
        module = module.modules_to_save[active[0]] if uses_copy else module.original_module
    return module.get_base_layer() if _is_layer(module) else module


def sole_adapter(model: Any) -> str | None:
    """The name of the active adapter, if there is just one and the model can save it as it now works."""
    layers = layers_of(model)
    names = {name for layer in layers for name in layer.active_adapters}
    can_save = _is(model, "peft_model", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False)
    if len(names) != 1 or not can_save or any(layer.merged or layer.disable_adapters for layer in layers):
        return None
    return names.pop()


def save(model: Any, name: str, directory: Path) -> None:
    """Write one adapter's files at the top of `directory`, whatever its name."""
    if not _is(model, "peft_model", "PeftModel"):
        model.save_pretrained(directory)
        return
    model.save_pretrained(str(directory), selected_adapters=[name])
    if name != "default":
        for path in list((directory / name).iterdir()):
            path.replace(directory / path.name)
        (directory / name).rmdir()


def under_own_keys(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any] | None:
    """An adapter as peft saves it, under the keys of a `PeftModel`. None for other models and weights."""
    name = sole_adapter(model)
    if name is None or not _is(model, "peft_model", "PeftModel"):
        return None
    marks = (f".modules_to_save.{name}.", f".{name}.")
    own = {}
    for key in model.state_dict():
        if mark := next((mark for mark in marks if mark in f"{key}."), None):
            own[f"{key}.".replace(mark, ".")[:-1].replace("magnitude_vector.weight", "magnitude_vector")] = (
                key
            )
    if own.keys().isdisjoint(state):
        return None
    return {own.get(key, key): item for key, item in state.items()}


def is_loaded(host: nn.Module, name: str, loaded: nn.Module) -> bool:
    """Whether `loaded` has all of the host's weights, with the adapter `name` as its default one."""
    others = set(getattr(host, "peft_config", ())) - {name}
    expected = {
        ".".join("default" if part == name else part for part in key.split(".")): item
        for key, item in host.state_dict().items()
        if others.isdisjoint(key.split("."))
    }
    found = loaded.state_dict()
    if found.keys() != expected.keys() or _scales(loaded, "default") != _scales(host, name):
        return False
    # Over a 16-bit base, peft trains an adapter in fp32, and transformers loads it in the base's type.
    return all(torch.equal(item, expected[key].to(item.dtype)) for key, item in found.items())


def _scales(model: nn.Module, name: str) -> list[Any]:
    """Each layer's scale for an adapter. Scales are not weights, and may differ from the config's."""
    scalings = (getattr(layer, "scaling", None) for layer in layers_of(model))
    return [scaling.get(name) for scaling in scalings if isinstance(scaling, dict)]


def merge(model: nn.Module) -> None:
    """Add the active adapters to the weights under them. The model's outputs stay as they are."""
    for layer in layers_of(model):
        if layer.disable_adapters or layer.merged:
            continue
        base = layer.get_base_layer()
        if isinstance(base._parameters.get("weight"), nn.Parameter):
            base.weight = copy.deepcopy(base.weight)  # it may be tied to a layer that has no such adapter
        try:
            layer.merge()
        except (NotImplementedError, RuntimeError) as error:
            raise InputError(f"Its adapter neither loads again nor merges ({error}).") from None
