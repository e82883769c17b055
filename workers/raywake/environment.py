"""This process's environment variables."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOOPBACK = (
    "lo0" if sys.platform == "darwin" else "lo"
)  # the interface, as gloo's and NCCL's variables name it


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
