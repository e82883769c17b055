"""Decodes a sample's members by the endings of their names, as WebDataset's conventions have it."""

import io
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgpack
import numpy as np

from raywake.files.finding import IMAGE_SUFFIXES
from raywake.streaming.interface import Map
from raywake.streaming.mds.encodings import PICKLE
from raywake.streaming.values import UNDECODABLE, Reading, undecodable
from raywake.streaming.webdataset.members import KEY

Record = dict[str, memoryview]
_ENCODINGS = {
    **{suffix.removeprefix("."): "png" if suffix == ".png" else "jpeg" for suffix in IMAGE_SUFFIXES},
    **dict.fromkeys(["txt", "text", "transcript"], "text"),
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], "str_int"),
    **dict.fromkeys(["json", "jsn"], "json"),
    **dict.fromkeys(["mp", "msgpack", "msg"], "msgpack"),
    **dict.fromkeys(["pyd", "pickle", "pkl"], PICKLE),
    "npy": "npy",
    "npz": "npz",
    KEY: "key",
}
# The encodings that MDS does not have.
_OWN: dict[str, Callable[[memoryview], Any]] = {
    "text": lambda data: str(data, "utf-8-sig"),
    "msgpack": lambda data: msgpack.unpackb(data, strict_map_key=False),
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
    "key": lambda data: str(data, "utf-8", "surrogateescape"),
}


def encoding_of(column: str) -> str:
    """A column such as `left.jpg` goes by its last ending. One that is not known stays bytes."""
    return _ENCODINGS.get(column.rpartition(".")[2], "bytes")


class MemberDecoder:
    """The `Decoder` of samples with these columns. A member that a sample lacks is None."""

    def __init__(self, columns: Sequence[str], reading: Reading) -> None:
        self._columns, self._reading = columns, reading
        self._decoders = {}
        for name in reading.wanted(columns):
            stored = encoding_of(name)
            if stored in _OWN and name not in reading.decoders:
                self._decoders[name] = _OWN[stored]
            else:
                self._decoders[name] = reading.encoding(name, stored, upright=True).decode
        self.layout: Hashable = "webdataset", *self._decoders
        self.has_images = any(reading.is_image(name, encoding_of(name)) for name in self._decoders)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemberDecoder, (self._columns, self._reading)

    def sample(self, record: Record) -> dict[str, Any]:
        sample = {}
        for name, decode in self._decoders.items():
            try:
                sample[name] = decode(record[name]) if name in record else None
            except UNDECODABLE as error:
                raise undecodable(f"{name} (of {_OWN['key'](record[KEY])})", error) from error
        return sample

    def batch(self, records: Sequence[Record], map_images: Map = map) -> dict[str, Any]:
        samples = self.samples(records, map_images)
        return {name: [sample[name] for sample in samples] for name in self._decoders}

    def samples(self, records: Sequence[Record], map_images: Map = map) -> list[dict[str, Any]]:
        return list(map_images(self.sample, records))
