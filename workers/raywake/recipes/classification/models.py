"""The built-in convnet, and Hugging Face image classifiers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from raywake import InputError
from raywake.recipes.common.hub import load_model, loading, transformers

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def convnet(channels: int, size: int, classes: int, width: int, dropout: float) -> nn.Module:
    """Convolutions with BatchNorm, which halve the image until it is under 8 pixels wide."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers, now = [*stage(channels, width), *stage(width, width)], width
    while size >= 8:
        wider = min(2 * now, 8 * width)
        layers += [nn.MaxPool2d(2), *stage(now, wider)]
        size, now = size // 2, wider
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(now * size * size, classes))


@dataclass(frozen=True)
class HubInputs:
    """What a Hugging Face model expects of its images."""

    size: int
    channels: int
    mean: Sequence[float]
    std: Sequence[float]


def hub_config(name: str, classes: Sequence[str]) -> Any:
    library = transformers()
    with loading(f"task.model: {name} is neither `convnet` nor a Hugging Face model that loads"):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"task.model: {name} is a {config.model_type} model, which does not classify images."
        )
    config.id2label = dict(enumerate(classes))
    config.label2id = {label: number for number, label in enumerate(classes)}
    return config


def hub_inputs(name: str, config: Any) -> HubInputs:
    """Read from the processor's file, since the processor classes themselves need torchvision."""
    try:
        path = transformers().utils.cached_file(name, "preprocessor_config.json")
        processor = json.loads(Path(path).read_text())
    except OSError:
        processor = {}
    size = processor.get("crop_size") or processor.get("size") or getattr(config, "image_size", 224)
    channels = getattr(config, "num_channels", 3)
    return HubInputs(
        size if isinstance(size, int) else min(size.values() if isinstance(size, dict) else size),
        channels,
        processor.get("image_mean", IMAGENET_MEAN)[:channels],
        processor.get("image_std", IMAGENET_STD)[:channels],
    )


def hub_model(name: str, config: Any, pretrained: bool) -> nn.Module:
    return load_model(transformers().AutoModelForImageClassification, name, config, pretrained)
