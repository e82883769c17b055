"""Numbers of bytes, as people write them."""

import math
import re
from numbers import Real
from typing import Any

from raywake.errors import InputError

_PREFIXES = ("", "K", "M", "G", "T", "P")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGTP])I?)?B?\s*")


def parse_size(size: Any, name: str) -> int:
    """Bytes, from a number or from text such as 64MB. Units are powers of 1024, as in mosaicml-streaming."""
    amount = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        amount = float(match[1]) * 1024 ** _PREFIXES.index(match[2] or "")
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 1 <= float(amount) < math.inf:
        raise InputError(f"{name} must be a number of bytes above 0, or text such as 64MB; got {size!r}.")
    return int(float(amount))


def format_size(size: int) -> str:
    """Text such as 1.5GB. It is rounded up, so that a size that a message asks for is enough."""
    power = min((max(size, 1).bit_length() - 1) // 10, len(_PREFIXES) - 1)
    return f"{math.ceil(size * 10 / 1024**power) / 10:g}{_PREFIXES[power]}B"
