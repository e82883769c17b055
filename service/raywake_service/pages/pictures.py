"""The pictures that a task has logged with `context.log_image`."""

import io
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

from PIL import Image
from pydantic import BaseModel, Field

from raywake.storage.path import StoragePath
from raywake.storage.run_layout import IMAGES

_FILE = re.compile(r"step-(?P<step>\d{8}|[1-9]\d{8,17})-(?P<key>[\w.~-]+)\.png")
_HASH_MARK = "~"  # in the name of a file whose picture's own name had to be changed


class Pictures(BaseModel):
    name: str = Field(description="As the task gave it.")
    key: str = Field(description="The name as it is in routes and files.")
    steps: list[int]
    changed: int = Field(description="When the newest was stored, in milliseconds since 1970.")


def list_pictures(run: StoragePath) -> list[Pictures]:
    times = defaultdict[str, dict[int, int]](dict)
    for file, info in (run / IMAGES).entries().items():
        if info.is_file and (found := _FILE.fullmatch(file)):
            times[found["key"]][int(found["step"])] = (info.mtime_ns or 0) // 10**6
    return [
        Pictures(name=_name(run, key, min(steps)), key=key, steps=sorted(steps), changed=max(steps.values()))
        for key, steps in sorted(times.items())
    ]


def read_picture(run: StoragePath, key: str, step: int) -> bytes | None:
    """The PNG file, if there is one."""
    file = f"step-{step:08d}-{key}.png"
    if _FILE.fullmatch(file) and len(file.encode()) < 256 and (run / IMAGES / file).info().is_file:
        with suppress(FileNotFoundError):  # a resume deletes those of lost steps
            return (run / IMAGES).read(file)
    return None


def _name(run: StoragePath, key: str, step: int) -> str:
    if _HASH_MARK not in key:
        return key.replace(".", "/")
    title = _cached_title(key)
    if not title:
        content = io.BytesIO(read_picture(run, key, step) or b"")
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            title.append(str(Image.open(content, formats=["PNG"]).info.get("Title", key)))
    return title[0] if title else key


@lru_cache(4096)
def _cached_title(key: str) -> list[str]:
    """Empty until the caller fills it. The key has a hash of the title, so it stands for it in any run."""
    return []
