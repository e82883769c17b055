"""Writes a model so that its library's `from_pretrained` gives the same outputs."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from raywake.checkpoint.huggingface import adapters, weight_names
from raywake.errors import InputError

Warn = Callable[[str], None]
MERGED_ADAPTER = "adapter"  # a subfolder, where `from_pretrained` does not add it a second time
KEYS_SHOWN = 5


@torch.no_grad()
def save_pretrained(model: nn.Module, directory: Path, warn: Warn) -> None:
    """Save the model without a model card: a blank one would replace the user's in an earlier export."""
    card = directory / "README.md"
    had_card = card.exists()
    _save(model, directory, warn)
    if not had_card:
        card.unlink(missing_ok=True)


@torch.no_grad()
def save_merged(model: nn.Module, directory: Path, warn: Warn) -> None:
    """Save a transformers model with its adapters added to its weights, so that it loads without peft."""
    host = adapters.host_of(weight_names.unwrapped(model))
    if not adapters.layers_of(host):
        raise InputError("--merge: the model has no adapter layers to merge. Export it without --merge.")
    if not weight_names.is_transformers(host) or getattr(host, "hf_quantizer", None):
        raise InputError(
            "--merge takes a transformers model that is not quantized. Merge another in the task's "
            "save_model(), and export it without --merge."
        )
    adapters.merge(host)
    _save_as_built(host, directory, warn, merged=True)


def _save(model: nn.Module, directory: Path, warn: Warn) -> None:
    """Write a transformers model whole, with any adapter beside it or, failing that, merged into it."""
    bare = weight_names.unwrapped(model)
    host = adapters.host_of(bare)
    if weight_names.is_diffusers(host) and not getattr(host, "hf_quantizer", None):
        _save_diffusers(bare, directory, warn)
        return
    if (
        not weight_names.is_transformers(host)
        or adapters.learns_prompts(bare)
        or getattr(host, "hf_quantizer", None)
    ):
        if hasattr(bare, "save_pretrained"):
            bare.save_pretrained(str(directory))
        return
    if (name := adapters.sole_adapter(bare)) is not None:
        if _save_with_adapter(bare, name, directory, warn):
            return
        adapters.save(bare, name, directory / MERGED_ADAPTER)
    adapters.merge(host)
    _save_as_built(host, directory, warn, merged=True)


def _save_diffusers(model: Any, directory: Path, warn: Warn) -> None:
    """Adapters are merged, since `from_pretrained` reads none. A single one is also written by itself."""
    host = adapters.host_of(model)
    if model is not host:
        model.save_pretrained(str(directory))
    elif (name := adapters.sole_adapter(host)) is not None:
        host.save_lora_adapter(directory, adapter_name=name)
    adapters.merge(host)
    if (plain := _skeleton(host)) is None:
        host.save_pretrained(directory)
        return
    state = _state_as_built(host, plain, warn, merged=True)
    if len(state) < len(plain.state_dict()):
        raise InputError(f"The config of {type(host).__name__} does not describe the model's weights.")
    plain.load_state_dict(_unshared(state), assign=True)
    plain.save_pretrained(directory)


def _save_with_adapter(model: Any, name: str, directory: Path, warn: Warn) -> bool:
    """Write the base with the adapter beside it. Returns False, and writes nothing, if that loads otherwise.

    PiSSA, for example, changes the base again when it is loaded.
    """
    host = adapters.host_of(model)
    with TemporaryDirectory(prefix="raywake-") as staging:
        adapters.save(model, name, Path(staging))
        _save_as_built(host, Path(staging), warn, merged=False)
        try:
            loaded = type(host).from_pretrained(staging)
        except Exception:
            return False
        if not adapters.is_loaded(host, name, loaded):
            return False
        del loaded
        for path in Path(staging).iterdir():
            shutil.move(path, directory / path.name)
    return True


def _save_as_built(host: Any, directory: Path, warn: Warn, merged: bool) -> None:
    """Save under the keys of a model that is built from the config alone, as `from_pretrained` builds it."""
    if (plain := _skeleton(host)) is None:
        host.save_pretrained(directory, save_original_format=False)
        return
    state = _state_as_built(host, plain, warn, merged)
    if any(_differ(state.get(a), state.get(b)) for a, b in plain.all_tied_weights_keys.items()):
        plain.config.tie_word_embeddings = False
    plain.load_state_dict(state, strict=False, assign=True)
    plain.save_pretrained(directory, state_dict=_unshared(state), save_original_format=False)
    weight_names.write_generation_config(host, directory)


def _skeleton(host: Any) -> Any:
    """None if the model cannot be built from its config, but can be saved as it is."""
    plain = weight_names.skeleton(host)
    if plain is None and any(map(weight_names.is_wrapped_key, host.state_dict())):
        raise InputError(f"{type(host).__name__} has wrapped layers, and takes more than its config.")
    return plain


def _state_as_built(host: nn.Module, plain: nn.Module, warn: Warn, merged: bool) -> dict[str, Any]:
    """The host's weights under the keys of `plain`."""
    state: dict[str, Any] = {}
    lacking = []
    for key, blank in plain.state_dict().items():
        weight = _effective(host, key, merged)
        if isinstance(weight, Tensor) and weight.shape == blank.shape:
            state[key] = weight.detach()
        else:
            lacking.append(key)
    extra = [key for key in host.state_dict() if key not in state and not _stands_for_another(host, key)]
    if lacking:
        warn(
            f"from_pretrained builds weights that the model lacks or has in another shape: {_some(lacking)}."
        )
    if extra:
        warn(f"from_pretrained will not load what the model's config does not describe: {_some(extra)}.")
    return state


def _effective(host: nn.Module, key: str, merged: bool) -> Any:
    """The tensor that the model computes with, under any adapter, parametrization or pruning."""
    *path, name = key.split(".")
    module: Any = host
    for part in path:
        module = adapters.look_through(getattr(module, part, None), merged)
        if module is None:
            return None
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook(module, ())  # these set the weight only before a forward pass
    return getattr(module, name, None)


def _stands_for_another(host: nn.Module, key: str) -> bool:
    """Whether the key is part of a wrapper, whose effect `_effective` has taken in."""
    module: Any = host
    for part in key.split(".")[:-1]:
        module = getattr(module, part, None)
        if adapters.is_wrapper(module):
            return True
    return weight_names.is_wrapped_key(key)


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and not torch.equal(a, b)


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` with tied weights cloned: transformers refuses ties that the class does not declare."""
    seen = set()
    result = {}
    for key, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        result[key] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return result


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - KEYS_SHOWN} more" if len(keys) > KEYS_SHOWN else ""
    return ", ".join(keys[:KEYS_SHOWN]) + more
