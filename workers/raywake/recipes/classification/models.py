"""The built-in convnet, and Hugging Face image classifiers."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from raywake import InputError
from raywake.recipes.common.hub import load_model, loading, transformers


def convnet(channels: int, size: int, classes: int, width: int, dropout: float) -> nn.Module:
    """Convolutions with BatchNorm, which halve the image until it is under 8 pixels wide."""

    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*stage(channels, width), *stage(width, width)]
    now = width
    while size >= 8:
        wider = min(2 * now, 8 * width)
        layers += [nn.MaxPool2d(2), *stage(now, wider)]
        size //= 2
        now = wider
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(now * size * size, classes))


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


def hub_model(name: str, config: Any, pretrained: bool) -> nn.Module:
    return load_model(transformers().AutoModelForImageClassification, name, config, pretrained)
