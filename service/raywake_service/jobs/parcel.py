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
HOOK = f"{__name__}.load_secrets"


def encode(config: Mapping[str, Any] | None, secrets: Mapping[str, str]) -> bytes:
    return json.dumps(
        {"format": FORMAT, "version": VERSION, "config": config, "secrets": dict(secrets)}
    ).encode()


def read() -> dict[str, Any]:
    """Ray starts each of a job's processes in that node's copy of the job's files."""
    return json.loads(Path(NAME).read_bytes())


def load_secrets() -> None:
    os.environ.update(read()["secrets"])
