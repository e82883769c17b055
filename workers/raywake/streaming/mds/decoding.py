"""Turns records into samples, or a whole batch of them into columns."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from raywake.streaming.interface import Map
from raywake.streaming.mds.columns import Columns
from raywake.streaming.mds.encodings import find_encoding
from raywake.streaming.values import UNDECODABLE, Reading, undecodable


class RecordDecoder:
    """The `Decoder` of the records of one layout."""

    def __init__(self, columns: Columns, reading: Reading) -> None:
        self._columns, self._reading = columns, reading
        stored = dict(zip(columns.names, columns.encodings, strict=True))
        wanted = reading.wanted(stored)
        self._parts = [
            (columns.names.index(name), name, reading.encoding(name, stored[name])) for name in wanted
        ]
        self._images = {name for name in wanted if reading.is_image(name, stored[name])}
        self.layout: Hashable = columns.__reduce__()
        self.has_images = bool(self._images)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordDecoder, (self._columns, self._reading)

    def sample(self, record: memoryview) -> dict[str, Any]:
        """Decode one record. Raises ValueError, which names the column."""
        values = self._columns.split(record)
        sample = {}
        for place, name, encoding in self._parts:
            try:
                if encoding.dtype is not None and len(values[place]) != encoding.size:
                    raise ValueError(f"expected {encoding.size} bytes; got {len(values[place])}")
                sample[name] = encoding.decode(values[place])
            except UNDECODABLE as error:
                raise undecodable(name, error) from error
        return sample

    def batch(self, records: Sequence[memoryview], map_images: Map = map) -> dict[str, Any]:
        """Decode by column: to an array if its size is fixed, else a list. Raises one of `UNDECODABLE`."""
        columns = self._columns.split_all(records)
        batch: dict[str, Any] = {}
        for place, name, encoding in self._parts:
            values = columns[place]
            if encoding.dtype is not None:
                if encoding.size != self._columns.sizes[place] and set(map(len, values)) != {encoding.size}:
                    raise ValueError(f"expected {encoding.size} bytes")
                joined = bytearray().join(values)  # the one copy
                batch[name] = np.ndarray((len(values), *encoding.shape), encoding.dtype, joined)
            elif name in self._images:
                batch[name] = list(map_images(encoding.decode, values))
            else:
                batch[name] = list(map(encoding.decode, values))
        return batch

    def samples(self, records: Sequence[memoryview], map_images: Map = map) -> list[dict[str, Any]]:
        """What `sample` gives for each record, decoded by column. Raises one of `UNDECODABLE`."""
        columns = self.batch(records, map_images)
        for _, name, encoding in self._parts:
            if encoding is find_encoding("int"):
                columns[name] = columns[name].tolist()
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(records)
        return [dict(zip(columns, row, strict=True)) for row in rows]
