"""Changes the tensors and other values inside nested containers, such as a batch."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same form, in which `change` has replaced each value that is not a container."""
    if isinstance(batch, PackedSequence):  # a tuple, but its `batch_sizes` must stay on the host
        return change(batch)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        changed.update({key: map_leaves(value, change) for key, value in batch.items()})
        return changed
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(
            batch, **{name: map_leaves(getattr(batch, name), change) for name in names}
        )
    return change(batch)


def leaves(batch: Any) -> Iterator[Any]:
    """The values that `map_leaves` would change. No container is built anew."""
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        parts = list(batch)
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        parts = [getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init]
    else:
        yield batch
        return
    for part in parts:
        yield from leaves(part)
