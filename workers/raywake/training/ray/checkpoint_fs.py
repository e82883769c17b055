"""Ray's checkpoint store, on our storage. This is all that knows of Ray's private files.

Ray keeps its list of checkpoints in a snapshot, and fails for good if that is stale, cut off or cannot be
written. It also prunes by deleting a directory with all that is in it, in any order. So the snapshot is
made anew from the manifests at each start, and Ray gets a file system whose writes and deletes are ours.
"""

import io
import json
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import fs

from raywake.checkpoint import atomic
from raywake.checkpoint.manifest import MANIFEST, Checkpoint
from raywake.checkpoint.scan import lost_averages
from raywake.errors import RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.storage.run_layout import CHECKPOINTS

SNAPSHOT = "checkpoint_manager_snapshot.json"


def forget(run: StoragePath) -> None:
    """Before `fit`. The workers then report the checkpoints that are really there."""
    run.delete(SNAPSHOT)


def drop_missing(run: StoragePath) -> None:
    """Take checkpoints that went behind Ray's back off its list, so that `Result.from_path` reads it."""
    with suppress(FileNotFoundError, RaywakeError, LookupError, TypeError):  # the next start makes it anew
        snapshot = run.read_json(SNAPSHOT)
        pairs = list(zip(snapshot["checkpoint_results"], snapshot["checkpoint_report_indices"], strict=False))
        kept = [pair for pair in pairs if (run / pair[0]["checkpoint_dir_name"]).has(MANIFEST)]
        if len(kept) < len(pairs):
            snapshot["checkpoint_results"] = [result for result, _ in kept]
            snapshot["checkpoint_report_indices"] = [index for _, index in kept]
            snapshot["latest_checkpoint_result"] = max(kept, key=lambda pair: pair[1], default=[None])[0]
            run.write(SNAPSHOT, json.dumps(snapshot).encode())


def filesystem(run: StoragePath) -> fs.FileSystem:
    """For Ray's `storage_filesystem`, and for the checkpoints that are reported to it."""
    return fs.PyFileSystem(_Handler(run))


class _Handler(fs.FileSystemHandler):
    def __init__(self, run: StoragePath) -> None:
        self._run = run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and str(other._run) == str(self._run)

    def get_type_name(self) -> str:
        return "raywake"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        # Ray ends the run if a checkpoint that it means to prune has gone, so it is never told.
        store = (self._run / CHECKPOINTS).path
        return [
            fs.FileInfo(item.path, fs.FileType.Directory) if item.parent.path == store else item.info()
            for item in map(self._at, paths)
        ]

    def create_dir(self, path: str, recursive: bool) -> None:
        """The run is there already."""

    def delete_dir(self, path: str) -> None:
        """One that has lost a twin has lost its score too. It stays, for a `Survey` to set aside."""
        with suppress(FileNotFoundError):
            checkpoint = Checkpoint.read(self._at(path))
            if not lost_averages(checkpoint, checkpoint.folder.entries()):
                atomic.remove(checkpoint)

    def open_input_stream(self, path: str) -> pa.NativeFile:
        file = self._at(path)
        return pa.BufferReader(file.parent.read(file.name))

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_WholeFile(self._at(path)), mode="w")

    def _at(self, path: str) -> StoragePath:
        return replace(self._run, path=path)

    def _unused(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("Ray's checkpoint store has no need of this.")

    get_file_info_selector = open_input_file = open_append_stream = copy_file = move = _unused
    delete_file = delete_dir_contents = delete_root_dir_contents = _unused


class _WholeFile(io.BytesIO):
    """Written in one piece when it is closed."""

    def __init__(self, file: StoragePath) -> None:
        self._file = file

    def close(self) -> None:
        if self.closed:
            return
        folder, name, data = self._file.parent, self._file.name, self.getvalue()
        super().close()
        if name != SNAPSHOT:
            folder.write(name, data)
            return
        try:  # it is derived, so it is worth neither a wait nor the run
            replace(folder, retry=RetryPolicy(0)).write(name, data)
        except RaywakeError as error:
            logging.getLogger(__name__).warning("%s", error)
