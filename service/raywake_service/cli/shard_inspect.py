"""The output of `raywake shard cat`, `info` and `verify`."""

import base64
import json
import math
import sys
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from raywake.errors import DamageError
from raywake.sizes import format_size
from raywake.streaming.inspection import verify
from raywake_service.console.progress import Display

PROBLEMS_SHOWN = 20


def as_json_line(sample: dict[str, Any]) -> str:
    return json.dumps(_plain(sample), ensure_ascii=False, default=repr)


def _plain(value: Any) -> Any:
    """The value as JSON can hold it. An image is only described."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.dtype.kind == "f" else value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Image.Image):
        return {
            "image": value.format or "pixels",
            "mode": value.mode,
            "width": value.width,
            "height": value.height,
        }
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def as_text(facts: dict[str, Any]) -> str:
    """A line for each known fact of `inspection.describe`."""
    lines = [
        f"{name.replace('_', ' '):21}{_fact_text(name, value) or 'none'}"
        for name, value in facts.items()
        if value is not None
    ]
    return "\n".join(lines)


def _fact_text(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item!s:.200}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(value)
    if name.endswith("bytes"):
        return format_size(value)
    return f"{value:,}" if isinstance(value, int) else value


def verify_with_progress(location: str) -> str:
    """Return a summary if all shards are valid. Otherwise raise one error that lists the bad ones."""
    with Display(sys.stderr) as display:
        found = verify(location, partial(display.counted, "Verifying"))
    if found.problems:
        count = f"{len(found.problems):,} of {found.shards:,} shards are not sound."
        raise DamageError("\n".join([count, *found.problems[:PROBLEMS_SHOWN]]))
    summary = f"{found.samples:,} samples in {found.shards:,} shards are sound."
    if unhashed := found.unhashed_shards:
        summary += f" {unhashed:,} have no hash in the index, so an altered value in them would not show."
    return summary
