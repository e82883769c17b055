"""A directory on a local disk or in an object store, through `pyarrow.fs`."""

import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raywake.errors import InputError

COPY_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    path: str
    scheme: str = ""  # such as "s3://"; empty on a local disk

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        """From a URI, or from a path that may be relative."""
        text = os.fspath(location)
        if "://" in text:
            try:
                filesystem, text = fs.FileSystem.from_uri(uri := text)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot open {text}: {error}") from None
            if not isinstance(filesystem, fs.LocalFileSystem):
                return cls(filesystem, text.rstrip("/"), uri.partition("://")[0] + "://")
        return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Folder":
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def has(self, name: str) -> bool:
        return self.filesystem.get_file_info((self / name).path).type != fs.FileType.NotFound

    def entries(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """By path from this folder, sorted. A missing folder has none."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive))
        return dict(sorted((posixpath.relpath(info.path, self.path), info) for info in found))

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream((self / name).path, compression=None) as stream:
            return stream.read()

    def read_record(self, name: str, kind: str, version: int) -> dict[str, Any]:
        """A JSON file of ours, checked to be of this kind and no newer than `version`."""
        try:
            record = json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self / name} is damaged: {error}") from None
        if not isinstance(record, dict) or record.get("format") != kind or "version" not in record:
            raise InputError(f"{self / name} is not a {kind} file.")
        if record["version"] not in range(1, version + 1):
            raise InputError(
                f"{self / name} has format version {record['version']}. Upgrade Raywake to read it."
            )
        return record

    def write_record(self, name: str, kind: str, version: int, fields: dict[str, Any]) -> None:
        record = {"format": kind, "version": version, **fields}
        self.write(name, json.dumps(finite_json(record), indent=1).encode())

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Readers see the old file or the new one, never a part."""
        if not self.is_local:
            with self.filesystem.open_output_stream((self / name).path, compression=None) as stream:
                stream.write(data)
            return
        with self.writing(name, durable) as path:
            path.write_bytes(data)

    @contextmanager
    def writing(self, name: str, durable: bool = True) -> Iterator[Path]:
        """A local path to write to, which becomes `name` when the block ends without an error."""
        target = Path(self.path, name)
        if not self.is_local:
            with tempfile.TemporaryDirectory(prefix="raywake-") as staging:
                yield Path(staging, target.name)
                self.upload(Path(staging, target.name), name)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            yield partial
            if durable:
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """A local path that holds the file during the block."""
        if self.is_local:
            yield Path(self.path, name)
            return
        with tempfile.TemporaryDirectory(prefix="raywake-") as staging:
            self.download(name, path := Path(staging, posixpath.basename(name)))
            yield path

    def upload(self, source: Path, name: str) -> None:
        if self.is_local:
            with self.writing(name) as path:
                shutil.copyfile(source, path)
            return
        target = (self / name).path
        with (
            source.open("rb") as file,
            self.filesystem.open_output_stream(target, compression=None) as stream,
        ):
            shutil.copyfileobj(file, stream, COPY_BYTES)

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source = (self / name).path
        with self.filesystem.open_input_stream(source, compression=None) as stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, COPY_BYTES)

    def upload_tree(self, source: Path) -> None:
        for path in sorted(source.rglob("*")):
            if path.is_file():
                self.upload(path, path.relative_to(source).as_posix())

    def download_tree(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for name, info in self.entries(recursive=True).items():
            if info.is_file:
                self.download(name, target / name)

    def delete(self, name: str) -> None:
        """Remove a file or a whole directory, if it is there."""
        info = self.filesystem.get_file_info((self / name).path)
        if info.is_file:
            self.filesystem.delete_file(info.path)
        elif info.type == fs.FileType.Directory:
            self.filesystem.delete_dir(info.path)


def finite_json(value: Any) -> Any:
    """With NaN and infinities as null, since JSON has no way to write them."""
    if isinstance(value, dict):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    return None if isinstance(value, float) and value - value != 0 else value
