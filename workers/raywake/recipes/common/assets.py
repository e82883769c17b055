"""Reads the JSON files that recipes keep in a run's assets."""

import json
from pathlib import Path
from typing import Any

from raywake import InputError


def read_asset(path: Path, version: int) -> dict[str, Any]:
    """A JSON file that the recipe wrote itself, with this format version or an earlier one."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] <= version:
            return fields
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"assets/{path.name} is missing or damaged ({error}). Restore it.") from None
    raise InputError(
        f"assets/{path.name} has format version {fields['version']}. Upgrade Raywake to read it."
    )
