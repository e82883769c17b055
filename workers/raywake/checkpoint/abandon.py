"""Moves what a run has stored after some step into another folder, for a rollback.

Nothing leaves the run before that folder has it, so after a kill the same call finishes the work.
"""

import json
import re
from collections.abc import Iterator

from tensorboardX.proto.event_pb2 import Event

from raywake import ray_internals
from raywake.checkpoint import atomic
from raywake.checkpoint.manifest import MANIFEST, Checkpoint, list_checkpoints, read_final
from raywake.storage import metrics_log
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import (
    ASSET_MANIFEST,
    ASSETS,
    CHECKPOINTS,
    FILE_PATTERNS,
    FINAL,
    IMAGES,
    METRICS,
    MODEL_CONFIG,
    POSTHOC_SCORES,
    PREDICTIONS,
    SNAPSHOTS,
    TENSORBOARD,
    TRACES,
)

_STEP = re.compile(r"\d{8,}")  # the first such number in a file's name
# An event file is a series of records: a length and its checksum, then the event and its checksum.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def abandon_after(run: StoragePath, step: int, aside: StoragePath) -> None:
    """No worker may be running. `aside` gets the layout of a run, with the whole history and the assets."""
    for name in (METRICS, TENSORBOARD, ASSETS, MODEL_CONFIG):
        for file in _files(run / name):
            _copy_once(run / name, aside / name, file)
    if run.has(ASSET_MANIFEST):
        _copy_once(run, aside, ASSET_MANIFEST)
    if final := read_final(run):
        _move_checkpoint(final, aside / FINAL)
    for kind in (CHECKPOINTS, SNAPSHOTS):
        for checkpoint in list_checkpoints(run, kind):
            if checkpoint.step > step:
                _move_checkpoint(checkpoint, aside / kind / checkpoint.name)
    ray_internals.drop_missing_checkpoints(run, lambda name: (run / name).has(MANIFEST))
    for name in (IMAGES, PREDICTIONS, POSTHOC_SCORES, TRACES):
        for file in _own_files(run, name):
            if int(_STEP.findall(file)[0]) > step:
                _copy(run / name, aside / name, file)
                (run / name).delete(file)
    _cut_history(run, step)
    for file in _own_files(run, TENSORBOARD):
        _cut_events(run / TENSORBOARD, file, step)


def _files(folder: StoragePath) -> list[str]:
    return [name for name, info in folder.entries(recursive=True).items() if info.is_file]


def _own_files(run: StoragePath, folder: str) -> list[str]:
    return [name for name in _files(run / folder) if re.fullmatch(FILE_PATTERNS[folder], name)]


def _copy(source: StoragePath, target: StoragePath, name: str) -> None:
    with source.reading(name) as path:
        target.upload(path, name)


def _copy_once(source: StoragePath, target: StoragePath, name: str) -> None:
    """The source may have been cut since an earlier copy, so only a copy that is too short is made again."""
    if ((target / name).info().size or 0) < (source / name).info().size or not target.has(name):
        _copy(source, target, name)


def _move_checkpoint(checkpoint: Checkpoint, target: StoragePath) -> None:
    folder = checkpoint.folder
    if folder.is_local:
        folder.parent.rename(folder.name, target.path)
        return
    names = [name for name in _files(folder) if name != MANIFEST]
    for name in [*names, MANIFEST]:
        _copy(folder, target, name)
    for name in set(names) - checkpoint.files.keys():  # the user's own, which a rename takes along too
        folder.delete(name)
    atomic.remove(checkpoint)


def _cut_history(run: StoragePath, step: int) -> None:
    folder, attempts = run / METRICS, set[int]()
    for segment in metrics_log.segments(run):
        with metrics_log.opened(run, segment) as (resumed_from, lines):
            rows = lines.splitlines(keepends=True)
            kept = [row for row in rows if json.loads(row)["step"] <= step]
        # An attempt's first file stays even without rows, since its header hides the steps that were lost.
        if resumed_from > step or (not kept and segment.attempt in attempts):
            folder.delete(segment.name)
        elif kept != rows:
            folder.write(segment.name, folder.read(segment.name).removesuffix(lines), *kept)
        attempts.add(segment.attempt)


def _cut_events(folder: StoragePath, name: str, step: int) -> None:
    data = folder.read(name)
    kept = b"".join(record for record, event in _events(data) if event.step <= step)
    if kept != data:
        folder.write(name, kept)


def _events(data: bytes) -> Iterator[tuple[bytes, Event]]:
    """Each record with its event, up to the first that is cut off or damaged, as TensorBoard reads them."""
    start = 0
    while start < len(data):
        body = start + _LENGTH_BYTES + _CHECKSUM_BYTES
        end = body + int.from_bytes(data[start : start + _LENGTH_BYTES], "little")
        if end + _CHECKSUM_BYTES > len(data):
            return
        try:
            event = Event.FromString(data[body:end])
        except Exception:  # protobuf's DecodeError
            return
        yield data[start : end + _CHECKSUM_BYTES], event
        start = end + _CHECKSUM_BYTES
