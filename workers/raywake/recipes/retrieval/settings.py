"""The recipe's keys, and the files that they name."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from raywake import InputError, InputPath, ModelName
from raywake.files import StoragePath

SPLITS = {"train": ("train",), "val": ("val", "dev"), "test": ("test",)}  # with their names in a folder
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    data: InputPath | None = None
    train: InputPath | None = None
    val: InputPath | None = None
    test: InputPath | None = None
    features: InputPath | None = None
    val_fraction: Fraction = 0.1
    max_regions: PositiveInt = 100
    max_length: Annotated[int, Field(ge=3)] = 128
    encoder: ModelName = "FacebookAI/roberta-base"
    pretrained: bool = True
    layers: PositiveInt | None = None
    joint_layers: PositiveInt | None = None
    pooling: Literal["first", "mean"] = "first"
    dropout: Fraction = 0.1
    feature_dropout: Fraction = 0.0
    sigmoid: bool = True
    negatives: Literal["sampled", "batch"] = "sampled"
    negative_images: PositiveInt = 10
    negative_captions: PositiveInt = 10
    margin: Annotated[float, Field(ge=0, le=1)] = 0.2
    scale: PositiveFloat = 20.0
    gallery: InputPath | None = None
    top: PositiveInt = 10

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.data or (self.train and self.features)):
            raise ValueError("set task.data=DIR, or both task.train=CAPTIONS and task.features=FEATURES")
        return self

    def captions_of(self, split: str) -> str | None:
        """The split's file of captions, or None if it has none."""
        if split not in SPLITS:
            return None
        stems = [f"{name}.captions" for name in SPLITS[split]]
        if split == "train":
            stems.append("captions")
        names = [f"{stem}.{suffix}" for stem in stems for suffix in ("tsv", "jsonl")]
        names += [f"{name}.ids" for name in SPLITS[split]]
        names += [f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "txt")]
        found = getattr(self, split) or self._find(names)
        if found is None and split == "train":
            raise InputError(f"task.data: {self.data} has no train.captions.tsv. Add it, or set task.train.")
        return found

    def features_of(self, split: str) -> str:
        names = [f"{name}.features.tsv" for name in SPLITS[split]]
        if found := self.features or self._find([*names, "features.tsv"]):
            return found
        raise InputError(f"task.data: {self.data} has no {names[0]}. Add it, or set task.features.")

    def _find(self, names: list[str]) -> str | None:
        """The first of these files that `data` holds, plain or gzipped."""
        if self.data is None:
            return None
        folder = StoragePath.at(self.data)
        for name in names:
            for stored in (name, f"{name}.gz"):
                if (folder / stored).info().is_file:
                    return f"{self.data.rstrip('/')}/{stored}"
        return None
