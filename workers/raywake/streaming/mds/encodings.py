"""The MDS column encodings: from a value to its bytes, and back."""

import base64
import json
import math
import operator
import pickle
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from raywake.errors import InputError, suggest
from raywake.streaming.mds import images

PICKLE = "pkl"
BYTES_KEY = "__raywake_bytes_v1__"  # JSON holds bytes as an object with this one key, and base64
_BYTES_MARK = BYTES_KEY.encode()
DTYPES = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits}")
    for kind in ("uint", "int", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_DTYPE_BYTES = {dtype: 8 * dtype.itemsize + "uif".index(dtype.kind) for dtype in DTYPES.values()}
_BYTE_DTYPES = {byte: dtype for dtype, byte in _DTYPE_BYTES.items()}
_ARRAY = re.compile(
    rf"ndarray(?::({'|'.join(DTYPES)})(?::( *[1-9]\d{{0,9}}(?:, *[1-9]\d{{0,9}}){{0,31}}))?)?"
)


@dataclass(frozen=True)
class Encoding:
    """How a column's values are stored. `dtype` and `shape` are set for arrays or numbers of one size."""

    encode: Callable[[Any], bytes]
    decode: Callable[[memoryview], Any]
    dtype: np.dtype | None = None
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int | None:
        return None if self.dtype is None else self.dtype.itemsize * math.prod(self.shape)


@cache
def find_encoding(name: str) -> Encoding:
    if name in _NAMED:
        return _NAMED[name]
    if not (match := _ARRAY.fullmatch(name)):
        hint = suggest(name, [*_NAMED, "ndarray"])
        if name.startswith("ndarray"):
            hint = f"Write ndarray, ndarray:DTYPE or ndarray:DTYPE:D0,D1,... with one of {', '.join(DTYPES)}."
        raise InputError(f"there is no encoding {name}. {hint}")
    dtype = DTYPES.get(match[1])
    if dtype is None or match[2] is None:
        return Encoding(partial(_encode_shaped, dtype), partial(_decode_shaped, dtype))
    return _fixed(dtype, tuple(map(int, match[2].split(","))))


def _as_array(value: Any, dtype: np.dtype | None) -> np.ndarray:
    """Cast to `dtype`. Floats may be rounded, but any other change of value is an error."""
    if type(value) is np.ndarray and value.dtype is dtype:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it is masked, and an array in MDS has no nulls")
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any():
        return _from_large_numbers(value, dtype or array.dtype)
    if array.dtype is dtype:
        return array
    if array.dtype.kind not in "buif" or (dtype is None and array.dtype not in _DTYPE_BYTES):
        raise TypeError(f"expected numbers of one of the types {', '.join(DTYPES)}; got {value!r:.60}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype or array.dtype)
        if cast.dtype.kind != "f":
            changed = cast != array
        elif array.dtype.kind == "f":
            changed = np.isfinite(cast) != np.isfinite(array)
        else:  # Python compares an int with a float exactly, where numpy would round it first
            large = np.abs(cast) >= 2.0 ** (np.finfo(cast.dtype).nmant + 1)
            changed = cast[large].astype(object) != array[large].astype(object)
    if changed.any():
        raise ValueError(f"{value!r:.60} does not fit {dtype}")
    return cast


def _from_large_numbers(value: Any, dtype: np.dtype) -> np.ndarray:
    """Cast a list's numbers one by one, since numpy makes floats of them all if their types differ."""
    items = np.asarray(value, object)
    return np.array([_as_array(item, dtype) for item in items.flat], dtype).reshape(items.shape)


def _fixed(dtype: np.dtype, shape: tuple[int, ...]) -> Encoding:
    def encode(value: Any) -> bytes:
        array = _as_array(value, dtype)
        if array.shape != shape:
            raise ValueError(f"expected the shape {shape}; got {array.shape}")
        return array.tobytes()

    def decode(data: memoryview) -> Any:
        array = np.frombuffer(data, dtype)
        return array.reshape(shape).copy() if shape else array[0]

    return Encoding(encode, decode, dtype, shape)


def _encode_shaped(dtype: np.dtype | None, value: Any) -> bytes:
    array = _as_array(value, dtype)
    if not 0 < array.ndim < 64:
        raise ValueError(f"expected an array; got {value!r:.60}")
    power = next(power for power in range(4) if max(array.shape) < 256 ** (2**power))
    shape = struct.pack(f"<B{array.ndim}{'BHIQ'[power]}", 4 * array.ndim + power, *array.shape)
    return b"".join([b"" if dtype else bytes([_DTYPE_BYTES[array.dtype]]), shape, array.tobytes()])


def _decode_shaped(dtype: np.dtype | None, data: memoryview) -> np.ndarray:
    if dtype is None:
        dtype, data = _BYTE_DTYPES[data[0]], data[1:]
    dimensions, power = divmod(data[0], 4)
    shape = struct.unpack_from(f"<{dimensions}{'BHIQ'[power]}", data, 1)
    return np.frombuffer(data[1 + (dimensions << power) :], dtype).reshape(shape).copy()


def _encode_bytes(value: Any) -> bytes:
    if not isinstance(value, bytearray | memoryview):  # bytes themselves are never encoded
        raise TypeError(f"expected bytes; got {type(value).__name__}")
    return bytes(value)


def _encode_str(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"expected text; got {value!r:.60}")
    return value.encode()


def _encode_json(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        if isinstance(item, bytes | bytearray | memoryview):
            return {BYTES_KEY: base64.b64encode(item).decode()}
        is_time = isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "mM"  # may list as an int
        if is_time or not hasattr(item, "tolist"):
            raise TypeError(f"JSON cannot hold {item.dtype if is_time else type(item).__name__}")
        return item.tolist()

    return json.dumps(value, default=plain).encode()


def _decode_json(data: memoryview) -> Any:
    def restored(item: dict[str, Any]) -> Any:
        is_bytes = len(item) == 1 and isinstance(item.get(BYTES_KEY), str)
        return base64.b64decode(item[BYTES_KEY]) if is_bytes else item

    text = data.tobytes()
    return json.loads(text, object_hook=restored) if _BYTES_MARK in text else json.loads(text)


def _as_text(check: Callable[[Any], Any], parse: Callable[[str], Any]) -> Encoding:
    return Encoding(lambda value: str(check(value)).encode(), lambda data: parse(str(data, "ascii")))


def _listed(inner: Encoding, lead: bytes) -> Encoding:
    def encode(values: Sequence[Any]) -> bytes:
        parts = [value if isinstance(value, bytes) else inner.encode(value) for value in values]
        return b"".join([lead, struct.pack(f"<{len(parts) + 1}I", len(parts), *map(len, parts)), *parts])

    def decode(data: memoryview) -> list[Any]:
        (count,) = struct.unpack_from("<I", data, len(lead))
        sizes = struct.unpack_from(f"<{count}I", data, len(lead) + 4)
        bounds = pairwise(accumulate(sizes, initial=len(lead) + 4 + 4 * count))
        return [inner.decode(data[start:stop]) for start, stop in bounds]

    return Encoding(encode, decode)


_IMAGES = {
    "pil": Encoding(images.encode_pixels, images.decode_pixels),
    "jpeg": Encoding(partial(images.encode_file, format="JPEG", quality=95), images.decode_file),
    "png": Encoding(partial(images.encode_file, format="PNG"), images.decode_file),
}
_NAMED = {
    "bytes": Encoding(_encode_bytes, memoryview.tobytes),
    "str": Encoding(_encode_str, lambda data: str(data, "utf-8")),
    "int": Encoding(
        lambda value: operator.index(value).to_bytes(8, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
        DTYPES["int64"],
    ),
    **{name: _fixed(dtype, ()) for name, dtype in DTYPES.items()},
    "str_int": _as_text(operator.index, int),
    "str_float": _as_text(float, float),
    "str_decimal": _as_text(Decimal, Decimal),
    "json": Encoding(_encode_json, _decode_json),
    **_IMAGES,
    **{f"list[{name}]": _listed(inner, bytes(4)) for name, inner in _IMAGES.items()},
    **dict.fromkeys(["jpeg_array", "jpegarray"], _listed(_IMAGES["jpeg"], b"")),
    PICKLE: Encoding(pickle.dumps, pickle.loads),
}
