"""The `classification` recipe."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from raywake import InputError, InputPath, ModelName, Task
from raywake.files import IMAGE_SUFFIXES
from raywake.recipes.classification import models, naming
from raywake.recipes.classification.digits import write_digits
from raywake.recipes.classification.images import CONVNET_LARGEST, ImageFormat, guess_format
from raywake.recipes.classification.labels import Label, by_name, ordered
from raywake.recipes.classification.locations import Source, holds_tars, needs_ray_data, open_source
from raywake.recipes.classification.shards import ImageShards
from raywake.recipes.classification.sources import ImageFolder, ParquetFiles, SplitSpec, find_parquet
from raywake.recipes.common import holdout
from raywake.recipes.common.assets import read_asset
from raywake.recipes.common.changes import Parts, require_same
from raywake.recipes.common.hub import image_inputs
from raywake.recipes.common.images import image_files

ASSET, ASSET_VERSION = "classification.json", 2
PREDICT_BATCH = 64
REPLACING = (
    "A corrupt image can be replaced by a sound one of the same name, or skipped with data.max_bad_samples."
)
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Classification(Task):
    class Config(BaseModel):
        train: InputPath | None = None
        val: InputPath | None = None
        test: InputPath | None = None
        val_fraction: Fraction = 0.1
        image_column: str = "image"
        label_column: str = "label"
        classes: PositiveInt | list[int | str] | None = None
        model: Literal["convnet"] | ModelName = "convnet"
        pretrained: bool = True
        image_size: Annotated[int, Field(ge=2)] | None = None
        width: PositiveInt = 32
        dropout: Fraction = 0.1
        flip: bool = False
        shift: NonNegativeInt = 0

    config: Config
    metric_names = ("accuracy",)
    _by_identity = True
    _digests: Mapping[str, Parts] | None = None
    # Of the training data's `ClassLabel`. A run that Raywake 0.1 started has None, and reads no such names.
    _names: Sequence[Label] | None = None

    def prepare(self) -> None:
        config = self.config
        if config.train is None:
            write_digits(self.context.work_dir)
        self._in_place = config.train is not None  # the digits show the way through Ray Data
        train = self._open("train")
        assert train is not None
        if needs_ray_data(train, config.image_column, self._holds_out):
            self._in_place, train = False, open_source(train.name, *self._columns, in_place=False)
        given = range(config.classes) if isinstance(config.classes, int) else config.classes
        self._names = naming.class_label_names(train, self._warn)
        names = self._names or naming.index_names(train)
        if not isinstance(train, ImageFolder):
            train = train.with_names(names)
        self.classes = ordered(by_name(given, names) if given else names or train.labels(), self._names)
        if len(self.classes) < 2:
            raise InputError(f"{train.name} has {len(self.classes)} classes, and needs at least 2.")
        sources = {split: self._source(split, warns=split != "train") for split in ("train", "val", "test")}
        self._digests = {f"{split} images": source.digests() for split, source in sources.items() if source}
        for source in (train if given or self._names else None, sources["val"], sources["test"]):
            # MDS shards and tars may be terabytes, and `task.classes` is there to spare reading them.
            if isinstance(source, ImageShards) and (source.format == "parquet" or not given):
                self._check_labels(
                    source, source.listed_labels() if source.format == "mds" else source.labels()
                )
        self.image = guess_format(train.some_images(256), CONVNET_LARGEST)
        self.mean, self.std = [0.5], [0.25]
        self.hub = None
        if config.model != "convnet":
            self.hub = models.hub_config(config.model, [str(label) for label in self.classes])
            inputs = image_inputs(config.model, self.hub)
            self.image = replace(self.image, size=inputs.size, channels=inputs.channels)
            self.mean, self.std = list(inputs.mean), list(inputs.std)
        self.image = replace(self.image, size=config.image_size or self.image.size)

    def save_assets(self, directory: Path) -> None:
        fields = {"classes": self.classes, "image": asdict(self.image), "mean": self.mean, "std": self.std}
        asset = {
            "version": ASSET_VERSION,
            **fields,
            "in_place": self._in_place,
            "names": self._names,
            "digests": self._digests,
            **holdout.RULE,
        }
        (directory / ASSET).write_text(json.dumps(asset, indent=1))
        if self.hub is not None:
            self.hub.save_pretrained(directory)

    def load_assets(self, directory: Path) -> None:
        fields = read_asset(directory / ASSET, ASSET_VERSION)
        self.classes = fields["classes"]
        self.image = ImageFormat(**fields["image"])
        self.mean, self.std = fields["mean"], fields["std"]
        self._in_place = fields.get("in_place", False)
        self._names = fields.get("names")
        self._by_identity, self._digests = holdout.follows_rule(fields), fields.get("digests")
        self._assets = directory

    def build_model(self) -> nn.Module:
        config = self.config
        # On the device now, since an upload in each step would wait for it.
        self._mean = torch.tensor(self.mean, device=self.context.device).view(-1, 1, 1)
        self._std = torch.tensor(self.std, device=self.context.device).view(-1, 1, 1)
        if config.model == "convnet":
            return models.convnet(
                self.image.channels, self.image.size, len(self.classes), config.width, config.dropout
            )
        hub = models.hub_config(str(self._assets), [str(label) for label in self.classes])
        model = models.hub_model(config.model, hub, config.pretrained and not self.context.restoring)
        # A vision transformer takes images of another size only when told to.
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        return model

    def dataset(self, split: str) -> Any:
        spec = SplitSpec(self.image, self.classes, by_identity=self._by_identity)
        if split in ("train", "val") and self._holds_out:
            spec = replace(spec, fraction=self.config.val_fraction, held_out=split == "val")
            split = "train"
        if (source := self._source(split, warns=self.context.restoring)) is None:  # or else `prepare` has
            return None
        if not self.context.restoring:
            require_same(self._digests, f"{split} images", source.name, source.digests(), REPLACING)
        self._check_labels(
            source, source.listed_labels() if isinstance(source, ImageShards) else source.labels()
        )
        if isinstance(source, ParquetFiles):
            next(source.images(), None)  # a wrong column fails here, and not inside Ray
        return source.dataset(spec)

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        images = self._augment(batch["image"]) if model.training else batch["image"]
        return F.cross_entropy(self._logits(model, images), batch["label"])

    def evaluate(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = self._logits(model, batch["image"])
        labels = batch["label"]
        return {
            "loss": F.cross_entropy(logits, labels, reduction="none"),
            "accuracy": logits.argmax(1) == labels,
        }

    def predict(self, model: nn.Module, source: Path, output: Path) -> None:
        """Label an image, a folder of them, Parquet or tars: JSON lines with `label` and `probability`."""
        items = ((self.image(value, where), row) for value, where, row in self._unlabelled(source))
        with output.open("w", encoding="utf-8") as file:
            while batch := list(islice(items, PREDICT_BATCH)):
                images = self.collate([pixels for pixels, _ in batch])
                best = self._logits(model, images.to(self.context.device)).softmax(1).max(1)
                for (_, row), probability, number in zip(batch, *best, strict=True):
                    row |= {"label": self.classes[int(number)], "probability": float(probability)}
                    print(json.dumps(row), file=file)

    def _unlabelled(self, source: Path) -> Iterator[tuple[Any, str, dict[str, Any]]]:
        """Each image to label, its name for an error, and the start of its output row."""
        if source.suffix.lower() in IMAGE_SUFFIXES:
            files = [source]
        elif (source.is_dir() or not holds_tars(str(source))) and (parquet := find_parquet(str(source))):
            table = ParquetFiles(str(source), parquet, *self._columns)
            return ((value, where, {"row": row}) for row, (value, where) in enumerate(table.images()))
        else:
            files = image_files(source)
        if not files:
            if not holds_tars(str(source)):
                raise InputError(f"{source} holds no images, Parquet files or tars.")
            images = ImageShards(str(source), *self._columns).keyed_images(self.image.min_size)
            return ((value, where, {"key": key}) for value, where, key in images)
        return ((path, str(path), {"path": str(path)}) for path in files)

    def _location(self, split: str) -> str | None:
        config = self.config
        own = {"train": config.train, "val": config.val, "test": config.test}.get(split)
        if own is None and config.train is None and split in ("train", "val"):
            return f"{self.context.work_dir}/{split}.parquet"
        return own

    def _open(self, split: str) -> Source | None:
        location = self._location(split)
        return open_source(location, *self._columns, self._in_place) if location else None

    def _source(self, split: str, warns: bool) -> Source | None:
        source = self._open(split)
        if source is None or self._names is None:
            return source
        return naming.named(source, self._names, self.classes, self._warn if warns else lambda text: None)

    def _warn(self, text: str) -> None:
        self.context.note(text, warning=True)

    @property
    def _columns(self) -> tuple[str, str]:
        return self.config.image_column, self.config.label_column

    @property
    def _holds_out(self) -> bool:
        return self._location("val") is None and bool(self.config.val_fraction)

    def _check_labels(self, source: Source, labels: Iterable[Label]) -> None:
        if unknown := sorted(set(map(str, labels)) - set(map(str, self.classes))):
            lacking = "task.classes" if self.config.classes else "the training data"
            raise InputError(f"{source.name} has the class {unknown[0]}, which {lacking} lacks.")

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        inputs = (images / 255 - self._mean) / self._std
        if self.config.model == "convnet":
            return model(inputs).float()
        return model(inputs, **self._options).logits.float()

    def _augment(self, images: Tensor) -> Tensor:
        """Mirror and move each of [batch, channels, size, size] images by chance."""
        count, _, size, _ = images.shape
        device = images.device
        shift = self.config.shift
        if self.config.flip:
            images = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, images.flip(3), images)
        if shift:
            offsets = torch.randint(-shift, shift + 1, (2, count, 1), device=device)
            rows, columns = (torch.arange(size, device=device) + offsets).clamp(0, size - 1)
            images = images.gather(2, rows[:, None, :, None].expand_as(images))
            images = images.gather(3, columns[:, None, None, :].expand_as(images))
        return images
