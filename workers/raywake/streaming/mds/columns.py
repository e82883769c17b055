"""A shard's columns, and the layout of one sample's record: a header of sizes, then the values."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raywake.errors import InputError
from raywake.streaming.mds.encodings import Encoding, find_encoding


@dataclass(frozen=True, eq=False)
class Columns:
    """A shard's columns. `sizes` has None where the size is in a record's header: always, in version 1.

    `==` goes by identity, which is quicker to look up.
    """

    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]
    version: int = 2

    @classmethod
    def of(cls, encodings: Mapping[str, str], version: int = 2) -> "Columns":
        """The columns for the encodings that a user gives by name."""
        if not (isinstance(encodings, Mapping) and encodings):
            raise InputError(f"columns must map each name to its encoding; got {encodings!r}.")
        sizes = {}
        for name, encoding in encodings.items():
            if not isinstance(name, str):
                raise InputError(f"A column's name must be text; got {name!r}.")
            sizes[name] = encoding_of(name, str(encoding)).size if version == 2 else None
        names = tuple(sorted(encodings) if version == 2 else encodings)
        return cls(names, tuple(encodings[name] for name in names), tuple(map(sizes.get, names)), version)

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self.names, self.encodings, self.sizes, self.version)  # without what is cached

    @cached_property
    def header(self) -> struct.Struct:
        return struct.Struct(f"<{self.sizes.count(None)}{'I' if self.version == 2 else 'Q'}")

    @cached_property
    def least_bytes(self) -> int:
        return self.header.size + sum(filter(None, self.sizes))

    @cached_property
    def _encoders(self) -> list[tuple[str, Any, int | None]]:
        encoders = (encoding_of(*pair).encode for pair in zip(self.names, self.encodings, strict=True))
        return list(zip(self.names, encoders, self.sizes, strict=True))

    def record(self, sample: Mapping[str, Any]) -> bytes:
        """Encode a sample. Bytes are stored as they are. Raises ValueError for a value that does not fit."""
        if len(sample) != len(self.names):
            raise self._wrong_keys(sample)
        values, lengths = [], []
        for name, encode, size in self._encoders:
            if name not in sample:
                raise self._wrong_keys(sample)
            value = sample[name]
            try:
                data = value if isinstance(value, bytes) else encode(value)
                if size is None:
                    lengths.append(len(data))
                elif len(data) != size:
                    raise ValueError(f"expected {size} bytes; got {len(data)}")
            except (ValueError, TypeError, ArithmeticError, OSError) as error:
                encoding = self.encodings[self.names.index(name)]
                raise ValueError(f"the column {name} is {encoding}, and its value is not: {error}") from None
            values.append(data)
        try:
            return b"".join([self.header.pack(*lengths), *values])
        except struct.error:
            raise ValueError("it is too large, since an MDS shard must stay under 4 GiB") from None

    def split(self, record: memoryview) -> list[memoryview]:
        """Each column's bytes."""
        if len(record) < self.least_bytes:
            raise ValueError("its sizes do not add up")
        lengths = iter(self.header.unpack_from(record))
        start = self.header.size
        values = []
        for size in self.sizes:
            stop = start + (next(lengths) if size is None else size)
            values.append(record[start:stop])
            start = stop
        if start != len(record):
            raise ValueError("its sizes do not add up")
        return values

    def split_all(self, records: Sequence[memoryview]) -> Sequence[Sequence[memoryview]]:
        """Each column's bytes in many records. Faster than `split` where at most one size varies."""
        if self._places is None:
            return list(zip(*map(self.split, records), strict=True))
        least = self.least_bytes
        unpack = self.header.unpack_from
        if self.header.size:
            valid = [unpack(record)[0] + least for record in records] == list(map(len, records))
        else:
            valid = set(map(len, records)) == {least}
        if not valid:
            raise ValueError("its sizes do not add up")
        if self._places == [slice(0, None)]:
            return [records]
        return [[record[place] for record in records] for place in self._places]

    @cached_property
    def _places(self) -> list[slice] | None:
        """Each column's slice of any record, or None if several columns vary in size.

        Columns after the one that varies are found from the record's end.
        """
        if self.sizes.count(None) > 1:
            return None
        places = []
        start = self.header.size
        for size in self.sizes:
            stop = start - self.least_bytes if size is None else start + size
            places.append(slice(start, stop))
            start = stop
        return [*places[:-1], slice(places[-1].start, None)]

    def _wrong_keys(self, sample: Mapping[str, Any]) -> ValueError:
        return ValueError(f"expected the columns {list(self.names)}; got {list(sample)}")


def encoding_of(column: str, encoding: str) -> Encoding:
    try:
        return find_encoding(encoding)
    except InputError as error:
        raise InputError(f"Column {column}: {error}") from None
