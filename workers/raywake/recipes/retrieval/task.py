"""The `retrieval` recipe."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raywake import Context, InputError, Task
from raywake.recipes.common import holdout, released_holdout
from raywake.recipes.common.assets import read_asset
from raywake.recipes.common.changes import Parts, digest_of, require_same
from raywake.recipes.common.encoders import load_encoder, longest_input, open_encoder
from raywake.recipes.retrieval import batches, ranking
from raywake.recipes.retrieval.batches import PairBatch
from raywake.recipes.retrieval.captions import Caption, CaptionReader
from raywake.recipes.retrieval.loss import circle_loss
from raywake.recipes.retrieval.model import CrossEncoder, count_text_layers
from raywake.recipes.retrieval.pairs import (
    BLOCK,
    AllPairs,
    Positives,
    ScoringSample,
    Split,
    Texts,
    match_images,
)
from raywake.recipes.retrieval.regions import looks_like_features, read_regions
from raywake.recipes.retrieval.settings import SPLITS, Settings
from raywake.recipes.retrieval.store import Converted, RegionStore, convert, glance, stamp
from raywake.streaming import has_index

ASSET, ASSET_VERSION = "retrieval.json", 2
ENCODER = "encoder"  # the assets' folder for its config and tokenizer
ENCODER_DROPOUTS = "hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout"
FEWEST_HELD_OUT, MOST_HELD_OUT = 2, 1000  # images, since scoring takes time by their square
PREDICT_TEXTS = 8  # in a batch, each against a block of images


class Retrieval(Task):
    Config = Settings  # type: ignore[assignment]
    config: Settings
    metric_names = ranking.NAMES

    def __init__(self, config: Settings | None = None, context: Context | None = None) -> None:
        super().__init__(config, context)
        self._splits: dict[str, Split | None] = {}
        self._converted: dict[str, Converted] = {}  # by the file's location
        self._by_identity = self._reads_lists = True
        self._digests: dict[str, Parts] | None = None

    def prepare(self) -> None:
        config = self.config
        width = None
        self.hub, self.tokenizer = open_encoder(config.encoder, config.layers)
        count_text_layers(self.hub, config.joint_layers)  # to refuse before workers start
        self.hub.update({key: config.dropout for key in ENCODER_DROPOUTS if hasattr(self.hub, key)})
        files = {split: location for split in SPLITS if (location := config.captions_of(split))}
        captions = {split: self._reader.read(location) for split, location in files.items()}
        self._digests = {}
        for split in files:
            source = config.features_of(split)
            self._digests[f"{split} captions"] = _parts(captions[split])
            self._digests[f"{split} features"] = {"": glance(source)}
            if source not in self._converted:
                self._converted[source] = convert(
                    source, self.context.work_dir, f"{split}-regions", config.max_regions, width
                )
            width = len(self._converted[source].mean)
            captions[split] = match_images(captions[split], set(self._converted[source].images), source)
            images = len({caption.image for caption in captions[split]})
            size = f"The {split} split has {len(captions[split]):,} captions of {images:,} images"
            if split == "train" and self._holds_out:
                held = len(self._held_out(captions[split], files[split]))
                size += f", of which {held:,} images are held out for validation"
            self.context.note(f"{size}.")

    def save_assets(self, directory: Path) -> None:
        converted = {location: item._asdict() for location, item in self._converted.items()}
        fields = {"version": ASSET_VERSION, "converted": converted, "digests": self._digests, **holdout.RULE}
        (directory / ASSET).write_text(json.dumps(fields))
        self.hub.save_pretrained(directory / ENCODER)
        self.tokenizer.save_pretrained(directory / ENCODER)

    def load_assets(self, directory: Path) -> None:
        fields = read_asset(directory / ASSET, ASSET_VERSION)
        self._converted = {location: Converted(**item) for location, item in fields["converted"].items()}
        self._by_identity, self._digests = holdout.follows_rule(fields), fields.get("digests")
        self._reads_lists = fields["version"] > 1
        self.hub, self.tokenizer = open_encoder(str(directory / ENCODER), None)

    def build_model(self) -> CrossEncoder:
        config = self.config
        encoder = load_encoder(config.encoder, self.hub, config.pretrained and not self.context.restoring)
        return CrossEncoder(encoder, self._trained_on.mean, self._trained_on.deviation, config)

    def dataset(self, split: str) -> Positives | AllPairs | None:
        if (found := self._split(split)) is None:
            return None
        if split != "train":
            return AllPairs(found)
        if len(found.images) < 2:
            raise InputError("Training needs the captions of at least two images, beside those held out.")
        return Positives(found, self.config.negative_images, self.config.negative_captions)

    def collate(self, samples: list[Any]) -> PairBatch:
        if isinstance(samples[0], ScoringSample):
            return batches.for_scoring(samples, self._pad)
        return batches.for_training(samples, self.config.negatives == "batch", self._pad)

    def loss(self, model: CrossEncoder, batch: PairBatch) -> Tensor:
        scores = model(batch)
        return self._circle(scores[..., 0], scores[..., 1:], batch.counted).mean()

    def evaluate(self, model: CrossEncoder, batch: PairBatch) -> dict[str, Any]:
        if self.context.split == "train":
            raise InputError("The train split is not ranked. Give some of its captions as task.test=FILE.")
        return {"loss": 0.0, "scores": [model(batch)]}  # the loss needs all scores, so `summarize` gives it

    def summarize(self, merged: Mapping[str, Any]) -> dict[str, float]:
        split, scores = self._matrix(merged)
        if torch.cat(merged["scores"]).numel() < len(split.texts.distinct) * len(split.images):
            self.context.note("eval.limit_batches leaves pairs out, and they count as wrong.", warning=True)
        loss = ranking.mean_loss(scores, split.owners, self._circle)
        return ranking.recalls(scores, split.owners) | {"loss": loss}

    def write_predictions(self, merged: Mapping[str, Any], output: Path) -> None:
        split, scores = self._matrix(merged)
        parts = scores, split.captions, split.images, self.config.top, self.config.sigmoid
        ranking.write(output, chain(ranking.top_images(*parts), ranking.top_captions(*parts)))

    def predict(self, model: CrossEncoder, source: Path, output: Path) -> None:
        config = self.config
        if source.is_dir():
            raise InputError(f"{source} is a folder. Make features of its pictures with `raywake features`.")
        ranking.write(output, [])  # so that a wrong name is refused before the work
        by_image = looks_like_features(str(source))
        gallery = config.gallery or self._default_gallery(of_captions=by_image)
        if looks_like_features(gallery) == by_image:
            raise InputError(f"Of {source} and task.gallery, one must hold captions and the other features.")
        features, location = (str(source), gallery) if by_image else (gallery, str(source))
        captions = self._reader.read(location, needs_images=False)
        images, scores = self._score_file(model, Texts(captions), features)
        top = ranking.top_captions if by_image else ranking.top_images
        ranking.write(output, top(scores, captions, images, config.top, config.sigmoid))

    def _default_gallery(self, of_captions: bool) -> str:
        try:
            split = next(name for name in ("test", "val", "train") if self.config.captions_of(name))
        except InputError:
            raise InputError(
                "The run's data has gone. Name what to search in with task.gallery=FILE."
            ) from None
        return str(self.config.captions_of(split)) if of_captions else self.config.features_of(split)

    def _score_file(self, model: CrossEncoder, texts: Texts, features: str) -> tuple[list[str], np.ndarray]:
        """The file's images, and [captions, images]. It is read a block at a time."""
        images: list[str] = []
        columns = []
        found = read_regions(features, self.config.max_regions, self.feature_width)
        while block := dict(islice(found, BLOCK)):
            rows = []
            for start in range(0, len(texts.distinct), PREDICT_TEXTS):
                some = texts.distinct[start : start + PREDICT_TEXTS]
                pairs = np.moveaxis(np.indices((len(some), len(block))), 0, -1)
                batch = batches.pack(some, list(block.values()), pairs, self._pad)
                rows.append(model(batch.to(self.context.device)).cpu())
            images += block
            columns.append(torch.cat(rows).numpy())
        return images, np.hstack(columns)[texts.of_captions]

    def _circle(self, positive: Tensor, negatives: Tensor, counted: Tensor) -> Tensor:
        if self.config.sigmoid:
            positive, negatives = positive.sigmoid(), negatives.sigmoid()
        return circle_loss(positive, negatives, counted, self.config.margin, self.config.scale)

    def _matrix(self, merged: Mapping[str, Any]) -> tuple[Split, np.ndarray]:
        split = self._split(self.context.split or "")
        assert split is not None
        return split, AllPairs(split).matrix(torch.cat(merged["scores"]).numpy())

    def _split(self, name: str) -> Split | None:
        if name not in self._splits:
            self._splits[name] = self._read_split(name)
        return self._splits[name]

    def _read_split(self, name: str) -> Split | None:
        config = self.config
        holds_out = name in ("train", "val") and self._holds_out
        origin = "train" if holds_out else name
        location = config.captions_of(origin)
        captions = self._reader.read(location) if location else []
        if not self.context.restoring:
            require_same(
                self._digests,
                f"{name} captions",
                config.captions_of(name),
                _parts(captions) if origin == name else {},
            )
        if location is None:
            return None
        features = config.features_of(origin)
        if self._digests and not self.context.restoring and stamp(features, config.max_regions):
            require_same(self._digests, f"{origin} features", features, {"": glance(features)})
        store = self._store(features)
        captions = match_images(captions, store.rows, features)
        if holds_out:
            held = self._held_out(captions, location)
            captions = [caption for caption in captions if (caption.image in held) == (name == "val")]
        return Split(captions, store)

    @property
    def _holds_out(self) -> bool:
        return bool(self.config.val_fraction) and not self.config.captions_of("val")

    def _held_out(self, captions: Sequence[Caption], location: str) -> set[str]:
        images = list(dict.fromkeys(str(caption.image) for caption in captions))
        fraction, bounds = self.config.val_fraction, (FEWEST_HELD_OUT, MOST_HELD_OUT)
        if self._by_identity:
            return set(compress(images, holdout.are_held_out(images, fraction, location, *bounds)))
        return set(compress(images, released_holdout.evenly(len(images), fraction, *bounds)))

    def _store(self, location: str) -> RegionStore:
        """The regions in a file. Training keeps to the run's shards, and `eval` may convert others."""
        converted = self._converted.get(location)
        most = self.config.max_regions
        if not self.context.restoring:
            if converted is None:
                raise InputError(
                    f"{location} was not there when the run was started. Choose another run.dir."
                )
            return RegionStore(self.context.work_dir, converted)
        if (
            converted
            and stamp(location, most) in (converted.stamp, None)
            and has_index(f"{self.context.work_dir}/{converted.folder}")
        ):
            return RegionStore(self.context.work_dir, converted)
        folder = str(len(self._splits))
        return RegionStore(
            self._scratch.name, convert(location, self._scratch.name, folder, most, self.feature_width)
        )

    @property
    def _trained_on(self) -> Converted:
        return next(iter(self._converted.values()))

    @property
    def feature_width(self) -> int:
        return len(self._trained_on.mean)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="raywake-")

    @property
    def _reader(self) -> CaptionReader:
        longest = min(self.config.max_length, longest_input(self.hub, self.tokenizer))
        return CaptionReader(self.hub, self.tokenizer, longest, self._reads_lists)

    @property
    def _pad(self) -> int:
        return self.tokenizer.pad_token_id or 0


def _parts(captions: Sequence[Caption]) -> Parts:
    return {"": digest_of((item.image, item.number, item.words) for item in captions)} if captions else {}
