"""Turns records into samples, or a whole batch of them into columns."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from raywake.errors import InputError
from raywake.streaming.mds.columns import Columns, encoding_of
from raywake.streaming.mds.encodings import PICKLE, Encoding, find_encoding

Decoders = Mapping[str, str | Callable[[bytes], Any]]
# What bytes that are not a value of their encoding can raise.
UNDECODABLE = (
    *(ValueError, LookupError, ArithmeticError, OSError, EOFError, SyntaxError, RecursionError),
    *(struct.error, Image.DecompressionBombError),
)


class Decoder:
    """Decodes records of one layout. `wanted` picks columns, and `decoders` replaces their encodings."""

    def __init__(
        self, columns: Columns, wanted: Sequence[str] | None, decoders: Decoders, allow_pickle: bool
    ) -> None:
        self._arguments = columns, wanted, decoders, allow_pickle
        self._columns = columns
        self._parts: list[tuple[int, str, Encoding]] = []
        for name in columns.names if wanted is None else wanted:
            if name not in columns.names:
                raise InputError(f"There is no column {name}. There are: {', '.join(columns.names)}.")
            place = columns.names.index(name)
            how = decoders.get(name, columns.encodings[place])
            if how == PICKLE and not allow_pickle:
                raise InputError(
                    f"The column {name} is pickled, and unpickling can run any code. If you trust the data, "
                    "pass allow_pickle=True; or choose the other columns."
                )
            encoding = encoding_of(name, how) if isinstance(how, str) else _user_encoding(how)
            self._parts.append((place, name, encoding))

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, self._arguments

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
                raise ValueError(f"its column {name} does not decode ({error})") from error
        return sample

    def batch(self, records: Sequence[memoryview]) -> dict[str, Any]:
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
            else:
                batch[name] = list(map(encoding.decode, values))
        return batch

    def samples(self, records: Sequence[memoryview]) -> list[dict[str, Any]]:
        """What `sample` gives for each record, decoded by column. Raises one of `UNDECODABLE`."""
        columns = self.batch(records)
        for _, name, encoding in self._parts:
            if encoding is find_encoding("int"):
                columns[name] = columns[name].tolist()
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(records)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def _user_encoding(decode: Callable[[bytes], Any]) -> Encoding:
    return Encoding(bytes, lambda data: decode(data.tobytes()))
