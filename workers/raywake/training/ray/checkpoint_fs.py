"""The file system through which Ray's checkpoint store reaches a run.

Ray prunes by deleting a directory with all that is in it, in any order. On this file system the writes and
deletes are ours, so a prune is atomic and spares the user's files.
"""

import io
import logging
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import fs

from raywake.checkpoint.store import remove_pruned
from raywake.errors import RaywakeError
from raywake.ray_internals import SNAPSHOT, forget_checkpoints
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.storage.run_layout import CHECKPOINTS


def filesystem(run: StoragePath) -> fs.FileSystem:
    """For Ray's `storage_filesystem`, and for the checkpoints that are reported to it."""
    return fs.PyFileSystem(_Handler(run))


def for_new_trainer(run: StoragePath) -> fs.FileSystem:
    """The same, after deleting Ray's list of the run's checkpoints. The workers report them again."""
    forget_checkpoints(run)
    return filesystem(run)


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
        remove_pruned(self._at(path))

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
