"""Runs as a job, to report what a cluster has installed. It needs only Python 3.8 and its library."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import sys
from importlib import metadata, util
from pathlib import Path

PACKAGES = "raywake", "raywake_service"
PREFIX = "raywake-report "


def digest() -> str | None:
    """Of the Raywake that this Python would import. Its version alone does not tell checkouts apart."""
    total = hashlib.sha256()
    for name in PACKAGES:
        if (spec := util.find_spec(name)) is None or spec.origin is None:
            return None
        folder = Path(spec.origin).parent
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.c")]):  # not the binaries: builds differ
            if "configs" not in (parts := path.relative_to(folder).parts):
                total.update("/".join(parts).encode() + path.read_bytes())
    return total.hexdigest()


def machine() -> str:
    return f"{sys.platform} {platform.machine()}"


def rays_python() -> str:
    """The one that the node's workers run, which need not be the first on the PATH."""
    pid = os.getppid()
    try:
        while pid > 1:
            for argument in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
                if argument.startswith("--python_worker_command="):
                    return argument.partition("=")[2].split()[0]
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        pass
    return sys.executable


if __name__ == "__main__":
    if not sys.argv[1:] and os.path.exists(python := rays_python()):
        os.execv(python, [python, __file__, "found"])
    report = {
        "python": platform.python_version(),
        "executable": sys.executable,
        "machine": machine(),
        "digest": digest(),
        "packages": {
            item.metadata["Name"] or "": item.version for item in reversed(list(metadata.distributions()))
        },
    }
    print(PREFIX + json.dumps(report))
