"""What kinds of values a column has, and the MDS encoding and the Arrow type that hold them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raywake.files.cell_types import EXACT_IN_FLOAT
from raywake.streaming.mds.encodings import DTYPES

DEEPEST = 32  # levels of lists and dicts that are looked into
_MAGIC = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png"}
_BINARY = {"bytes", *_MAGIC.values()}
_NAMES = {type(None): "null", bool: "bool", float: "float64"}
_ARROW = {"bool": pa.bool_(), "str": pa.string(), "int64": pa.int64(), "float64": pa.float64()}


@dataclass
class ColumnType:
    """`kinds` has null, bool, str, numpy's names of numbers, bytes, jpeg, png, list, dict and other."""

    kinds: dict[str, None] = field(default_factory=dict)  # in the order in which they came
    is_large: bool = False  # whether a float would round one of its whole numbers
    is_uneven: bool = False  # whether its dicts differ in their keys, or a list of lists is no array
    items: "ColumnType | None" = None  # of its lists
    fields: "dict[str, ColumnType] | None" = None  # of its dicts

    @classmethod
    def of(cls, values: Sequence[Any], depth: int = 0) -> "ColumnType":
        found = cls()
        types = dict.fromkeys(map(type, values))
        for kind in types:
            alike = values if len(types) == 1 else [value for value in values if type(value) is kind]
            found.add(cls._of_one_type(kind, alike, depth) if depth < DEEPEST else cls({"other": None}))
        return found

    @classmethod
    def _of_one_type(cls, kind: type, values: Sequence[Any], depth: int) -> "ColumnType":
        if kind is int:
            ends = min(values), max(values)
            kinds = dict.fromkeys(map(_integer_kind, ends))
            return cls(kinds, is_large=max(map(abs, ends)) > EXACT_IN_FLOAT)
        if kind is str:
            return cls({"str" if all(map(_is_unicode, values)) else "other": None})
        if kind is bytes:
            return cls(dict.fromkeys(map(_image_format, values)))
        if kind is np.ndarray:
            return cls({"list": None}, items=cls._of_dtypes({value.dtype for value in values}))
        if kind is list:
            items = cls.of(list(chain.from_iterable(values)), depth + 1)
            is_uneven = not depth and items.items is not None and not all(map(_is_rectangular, values))
            return cls({"list": None}, is_uneven=is_uneven, items=items)
        if kind is dict:
            keys = values[0].keys()
            if any(value.keys() != keys for value in values):
                return cls({"dict": None}, is_uneven=True)
            fields = {key: cls.of([value[key] for value in values], depth + 1) for key in keys}
            return cls({"dict": None}, fields=fields)
        if issubclass(kind, np.generic):
            return cls._of_dtypes({np.dtype(kind)})
        return cls({_NAMES.get(kind, "other"): None})

    @classmethod
    def _of_dtypes(cls, dtypes: set[np.dtype]) -> "ColumnType":
        names = sorted(dtype.name if dtype.name in DTYPES else "other" for dtype in dtypes)
        return cls(dict.fromkeys(names), is_large="int64" in names)

    def add(self, later: "ColumnType") -> None:
        """Take in what later rows have. Parts of `later` become parts of this."""
        self.kinds |= later.kinds
        self.is_large |= later.is_large
        self.is_uneven |= later.is_uneven
        if self.items and later.items:
            self.items.add(later.items)
        self.items = self.items or later.items
        if self.fields is None:
            self.fields = later.fields
        elif later.fields is not None and later.fields.keys() != self.fields.keys():
            self.is_uneven = True
        else:
            for key, inner in (later.fields or {}).items():
                self.fields[key].add(inner)

    @property
    def has_bytes(self) -> bool:
        return not _BINARY.isdisjoint(self.kinds)

    def encoding(self) -> str:
        """The MDS encoding that fits every value; json if no other does."""
        kinds = self.kinds.keys()
        if kinds == {"str"}:
            return "str"
        if kinds <= _BINARY:
            return "bytes" if "bytes" in kinds else next(iter(kinds))  # an image's bytes tell its format
        if kinds == {"list"} and not self.is_uneven:
            dtype = self._leaves()._dtype()
            return f"ndarray:{dtype}" if dtype else "json"
        dtype = self._dtype()
        return "int" if dtype == "int64" else dtype or "json"

    def arrow_type(self) -> pa.DataType | None:
        """The type that gives back every value of JSON or CSV, if Arrow has one."""
        kinds = self.kinds.keys() - {"null"}
        if not kinds:
            return pa.null()
        if kinds == {"list"} and self.items:
            inner = self.items.arrow_type()
            return None if inner is None else pa.list_(inner)
        if kinds == {"dict"} and self.fields and not self.is_uneven:
            fields = {key: inner.arrow_type() for key, inner in self.fields.items()}
            is_typed = all(inner is not None and _is_unicode(key) for key, inner in fields.items())
            return pa.struct(fields) if is_typed else None
        if kinds == {"int64", "float64"} and not self.is_large:
            return pa.float64()
        return _ARROW.get(kinds.pop()) if len(kinds) == 1 else None

    def _leaves(self) -> "ColumnType":
        """The type of what is not a list, at any depth of lists."""
        leaves = ColumnType({kind: None for kind in self.kinds if kind != "list"}, self.is_large)
        if self.items:
            leaves.add(self.items._leaves())
        return leaves

    def _dtype(self) -> str | None:
        kinds = self.kinds.keys()
        if not kinds or not kinds <= DTYPES.keys() or (len(kinds) > 1 and "uint64" in kinds):
            return None
        dtype = np.result_type(*kinds)
        return None if dtype.kind == "f" and self.is_large else dtype.name


def _integer_kind(value: int) -> str:
    return "int64" if -(2**63) <= value < 2**63 else "uint64" if 0 < value < 2**64 else "other"


def _image_format(data: bytes) -> str:
    """jpeg or png, or bytes for anything else."""
    return next((name for magic, name in _MAGIC.items() if data.startswith(magic)), "bytes")


def _is_unicode(text: str) -> bool:
    """False for half a surrogate pair, which JSON can hold and UTF-8 cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _is_rectangular(value: list[Any]) -> bool:
    if not any(isinstance(item, list) for item in value):
        return True
    try:
        return not np.asarray(value).dtype.hasobject
    except ValueError:
        return False
