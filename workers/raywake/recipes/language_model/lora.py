"""Gives a Hugging Face model a LoRA adapter, through peft."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError

from raywake import InputError
from raywake.recipes.common import hub

# These, and the keys that end in `_config`, need a pass over data, a file, other code or another loss.
REFUSED = ("alora_invocation_tokens", "auto_mapping", "inference_mode", "megatron_core", "use_qalora")
# peft writes these into an adapter's config, from which a user may have copied the keys.
DESCRIPTIVE = ("base_model_name_or_path", "peft_type", "peft_version", "revision", "task_type")
INITS = ("gaussian", "olora", "orthogonal", "pissa")


def check(keys: Mapping[str, Any], name: str, model_config: Any) -> None:
    """Refuse keys that peft does not take, or that do not fit the model. It is built without weights."""
    if Path(name, "adapter_config.json").exists():
        raise InputError(
            f"task.model: {name} has an adapter already. To train that one further, give it as init.weights "
            "beside its base model. To put a new one on top, use a folder from `raywake export --merge`."
        )
    settings = _settings(keys) | {"init_lora_weights": True}
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = hub.load_model(hub.transformers().AutoModelForCausalLM, name, model_config, False)
        kinds = ("Linear", "Conv1D", "Embedding")
        layers = {path.rpartition(".")[2] for path, it in model.named_modules() if type(it).__name__ in kinds}
        advice = f"target_modules takes all-linear, or a list from: {', '.join(sorted(layers))}."
        paths = [path for path, _ in model.named_modules()]
        for key in ("target_modules", "modules_to_save"):  # peft passes over a name if another one matches
            for wanted in value if isinstance(value := settings.get(key), list) else ():
                if not any(f".{path}".endswith(f".{wanted}") for path in paths):
                    fix = advice if key == "target_modules" else "Give the end of a module's name."
                    raise InputError(f"task.lora.{key}: the model has no {wanted}. {fix}")
        try:
            _peft().get_peft_model(model, _peft().LoraConfig(**settings))
        except (ValueError, TypeError, IndexError, NotImplementedError, re.error) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            fix = f" {advice}" if "target" in reason.lower() else ""
            raise InputError(f"task.lora: {reason:.300}.{fix}") from None


def adapted(model: Any, keys: Mapping[str, Any], name: str) -> Any:
    """`name` is the base model's, for the adapter's config."""
    model.name_or_path = model.config.name_or_path = name  # a restored model has that of its assets' folder
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it to fit each layer
        return _peft().get_peft_model(model, _peft().LoraConfig(**_settings(keys))).train()


def _settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    kind = _peft().LoraConfig
    hints, known = get_type_hints(kind), [field.name for field in fields(kind)]
    settings: dict[str, Any] = {"task_type": "CAUSAL_LM"}
    for key, value in keys.items():
        if key not in known:
            near = [name for name in known if name == f"lora_{key}"] or get_close_matches(key, known, 1)
            hint = (
                f"Did you mean task.lora.{near[0]}?" if near else "The keys are those of peft's LoraConfig."
            )
            raise InputError(f"task.lora.{key}: unknown key. {'The rank is r.' if key == 'rank' else hint}")
        if key in REFUSED or key.endswith("_config"):
            if value and (key, value) != ("megatron_core", "megatron.core"):
                raise InputError(
                    f"task.lora.{key}: the recipe cannot train with this. Use a task of your own."
                )
        elif key == "init_lora_weights":
            if not (
                isinstance(value, bool) or value in INITS or re.fullmatch(r"pissa_niter_\d+", str(value))
            ):
                raise InputError(f"task.lora.{key}: choose true, false, {', '.join(INITS)} or pissa_niter_N.")
            settings[key] = value
        elif key not in DESCRIPTIVE:
            settings[key] = _typed(key, value, int | float if key == "lora_alpha" else hints[key])
    if not 0 <= settings.get("lora_dropout", 0) < 1:
        raise InputError("task.lora.lora_dropout: expected at least 0 and less than 1.")
    return settings


def _typed(key: str, value: Any, hint: Any) -> Any:
    try:
        return TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        expected = error.errors()[0]["msg"].removeprefix("Input should be ").partition(", unable")[0]
        raise InputError(f"task.lora.{key}: expected {expected}; got {value!r:.60}.") from None


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise InputError("task.lora needs peft: `pip install 'raywake[lora]'`.") from None
    return peft
