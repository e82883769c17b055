"""The file, sent with a job's code, that holds its config and its secrets.

They travel apart from the job's entrypoint and variables, since Ray shows and logs both. Every process of
the job imports this module, so it imports little.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NAME = ".raywake-job.json"
FORMAT, VERSION = "raywake.job", 1
HOOK = f"{__name__}.unpack"  # each of the job's Ray workers runs it first


def encode(config: Mapping[str, Any] | None, secrets: Mapping[str, str]) -> bytes:
    return json.dumps(
        {"format": FORMAT, "version": VERSION, "config": config, "secrets": dict(secrets)}
    ).encode()


def unpack() -> dict[str, Any] | None:
    """Go to this node's copy of the job's files, and set its secrets. Returns its config's keys."""
    folder = next(item for item in os.environ["PYTHONPATH"].split(os.pathsep) if Path(item, NAME).exists())
    payload = json.loads(Path(folder, NAME).read_bytes())
    os.chdir(folder)
    os.environ.update(payload["secrets"])
    return payload["config"]
