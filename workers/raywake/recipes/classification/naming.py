"""Decides what the numbers in each split's labels stand for, so that splits are matched by name."""

from collections.abc import Callable, Sequence

from raywake.recipes.classification.labels import Label, are_numbers, require_distinct
from raywake.recipes.classification.locations import Source
from raywake.recipes.classification.shards import ImageShards
from raywake.recipes.classification.sources import ImageFolder

Warn = Callable[[str], None]


def class_label_names(source: Source, warn: Warn) -> Sequence[Label]:
    """Those of Hugging Face's `ClassLabel`, if the source is Parquet that has them."""
    names = () if isinstance(source, ImageFolder) else source.class_label_names()
    if names is None:
        warn(
            f"Class names are not read from {source.name}, so its labels are taken as numbers. To match "
            "splits by name, give a folder or a file, or call the column `label`."
        )
    require_distinct(names or (), source.name)
    return names or ()


def index_names(source: Source) -> Sequence[Label]:
    """Those that MDS shards list."""
    return source.index_names if isinstance(source, ImageShards) else ()


def named(source: Source, trained: Sequence[Label], classes: Sequence[Label], warn: Warn) -> Source:
    """The source with its own names, or else with those of the training data's `ClassLabel`, `trained`."""
    if isinstance(source, ImageFolder):
        return source
    if listed := index_names(source):
        return source.with_names(listed)
    own = class_label_names(source, warn)
    if not own and trained:
        warn(f"{source.name} lists no class names, so any numbers are read as in the training data.")
    is_unmatched = not trained and {*map(str, own)}.isdisjoint(map(str, classes))
    if own and is_unmatched and are_numbers(classes) and len(own) >= len(classes):
        warn(f"The training data has no class names, so {source.name} is matched to it by number.")
        return source.with_names(range(len(own)))
    return source.with_names(own or trained)
