"""A file or a directory on a local disk or in an object store, through `pyarrow.fs`."""

import copy
import json
import math
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from raywake.errors import DamageError, InputError
from raywake.storage.retry import RetryPolicy

T = TypeVar("T")
Bytes = bytes | memoryview
COPY_BYTES = 8 * 2**20
UNSENT_BYTES = 64 * 2**20  # the most that an upload holds in memory
REQUESTS_AT_ONCE = 16
_URI_SYNTAX = "%/:?&=@+,;!$*()"  # the rest, such as a space or a bracket, is part of a name
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def _escaped(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    host, slash, path = rest.partition("/")  # an IPv6 address is in brackets
    return f"{scheme}://{quote(host, safe=_URI_SYNTAX + '[]')}{slash}{quote(path, safe=_URI_SYNTAX)}"


@dataclass(frozen=True)
class StoragePath:
    """The path of a file or a directory. Methods that take a `name` act on that entry of a directory.

    Transient errors are retried. A `StorageError` says that they lasted, or that the disk is full.
    """

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""  # such as "s3://"; empty on a local disk
    retry: RetryPolicy = field(default_factory=RetryPolicy, compare=False)

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "StoragePath":
        """The path for a URI, or for a local path that may be relative."""
        text = os.fspath(location)
        if "://" in text:
            uri = text
            try:
                filesystem, text = fs.FileSystem.from_uri(_escaped(uri))
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot open {uri}: {error}") from None
            if isinstance(filesystem, fs.S3FileSystem):
                # One from a URI tries a request some 30 times, which takes minutes on a frozen store.
                # A copy, such as each worker gets, tries 3 times.
                filesystem = copy.copy(filesystem)
            if not isinstance(filesystem, fs.LocalFileSystem):
                return cls(filesystem, text.rstrip("/"), uri.partition("://")[0] + "://")
        return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def info(self) -> fs.FileInfo:
        return self._attempt(lambda: self.filesystem.get_file_info(self.path), "read")

    def has(self, name: str) -> bool:
        return (self / name).info().type != fs.FileType.NotFound

    def entries(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """What this directory holds, sorted by relative path. A missing directory is empty."""
        selector = fs.FileSelector(self.path, True, recursive)
        found = self._attempt(lambda: self.filesystem.get_file_info(selector), "list")
        return dict(sorted((posixpath.relpath(info.path, self.path), info) for info in found))

    def folders(self) -> list["StoragePath"]:
        return [self / name for name, info in self.entries().items() if info.type == fs.FileType.Directory]

    def for_each_folder(self, function: Callable[["StoragePath"], T]) -> list[T]:
        """Map `function` over the subdirectories: in parallel on an object store, where requests are slow."""
        if self.is_local:
            return list(map(function, self.folders()))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(function, self.folders()))

    def consume(self, name: str, use: Callable[[Iterator[bytes]], T]) -> T:
        """Return `use(chunks of the file)`. After a transient error, `use` is called again from the start."""

        def read() -> T:
            with self.filesystem.open_input_stream((self / name).path, compression=None) as stream:
                return use(iter(partial(stream.read, COPY_BYTES), b""))

        return (self / name)._attempt(read, "read")

    def read(self, name: str) -> bytes:
        return self.consume(name, b"".join)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise DamageError(f"{self / name} is damaged: {error}.") from None

    def read_record(self, name: str, kind: str, version: int) -> dict[str, Any]:
        """A JSON file of ours, checked to be of this kind and no newer than `version`."""
        record = self.read_json(name)
        if not (isinstance(record, dict) and record.get("format") == kind and "version" in record):
            raise DamageError(f"{self / name} is not a {kind} file.")
        if record["version"] not in range(1, version + 1):
            raise InputError(
                f"{self / name} has format version {record['version']}. Upgrade Raywake to read it."
            )
        return record

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """A local path that holds the file during the block."""
        if self.is_local:
            yield Path(self.path, name)
            return
        with tempfile.TemporaryDirectory(prefix="raywake-") as staging:
            path = Path(staging, posixpath.basename(name))
            self.download(name, path)
            yield path

    def download(self, name: str, target: Path) -> None:
        def store(chunks: Iterator[bytes]) -> None:
            with target.open("wb") as file:
                file.writelines(chunks)

        target.parent.mkdir(parents=True, exist_ok=True)
        self.consume(name, store)

    def download_tree(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for name, info in self.entries(recursive=True).items():
            if info.is_file:
                self.download(name, target / name)

    def write(self, name: str, *chunks: Bytes) -> None:
        self._put(name, lambda: chunks)

    def write_record(self, name: str, kind: str, version: int, fields: dict[str, Any]) -> None:
        record = {"format": kind, "version": version, **fields}
        self.write(name, json.dumps(finite_json(record), indent=1).encode())

    def upload(self, source: Path, name: str) -> None:
        self._put(name, lambda: read_chunks(source))

    def upload_tree(self, source: Path) -> None:
        for path in sorted(source.rglob("*")):
            if path.is_file():
                self.upload(path, path.relative_to(source).as_posix())

    def rename(self, name: str, new_name: str) -> None:
        """Rename atomically, which works only on a local disk."""
        source, target = self / name, self / new_name

        def move() -> None:
            os.makedirs(target.parent.path, exist_ok=True)
            os.rename(source.path, target.path)

        source._attempt(move, "move")

    def delete(self, name: str) -> None:
        """Remove a file or a whole directory, if it is there."""

        def remove() -> None:
            info = self.filesystem.get_file_info((self / name).path)
            if info.is_file:
                self.filesystem.delete_file(info.path)
            elif info.type == fs.FileType.Directory:
                self.filesystem.delete_dir(info.path)

        with suppress(FileNotFoundError):
            (self / name)._attempt(remove, "delete")

    def delete_if_empty(self) -> None:
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)
        elif not self.entries():
            self.parent.delete(self.name)

    def clear_partial_files(self, names: Iterable[str]) -> Sequence[str]:
        """Delete those of these entries that a killed `write` has left, and return them."""
        found = list(filter(_PARTIAL.fullmatch, names))
        for name in found:
            self.delete(name)
        return found

    def _put(self, name: str, chunks: Callable[[], Iterable[Bytes]]) -> None:
        """Write a file, so that readers see the old one or the new one.

        The exception is an upload of many chunks, whose failure can leave a partial object.
        """
        file = self / name
        send = partial(_replace, Path(file.path)) if self.is_local else file._send
        file._attempt(lambda: send(chunks()), "write")

    def _send(self, chunks: Iterable[Bytes]) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            flushed = 0
            for chunk in chunks:
                for start in range(0, len(chunk), COPY_BYTES):
                    stream.write(memoryview(chunk)[start : start + COPY_BYTES])
                    if stream.tell() - flushed >= UNSENT_BYTES:
                        stream.flush()
                        flushed = stream.tell()

    def _attempt(self, operation: Callable[[], T], verb: str) -> T:
        return self.retry.attempt(operation, f"{verb} {self}")


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, COPY_BYTES), b"")


def _replace(target: Path, chunks: Iterable[Bytes]) -> None:
    """Replace a local file atomically, and return once it would outlast a power cut."""
    made = [folder for folder in target.parents if not folder.is_dir()]
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with unfinished.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
    for entry in (target, *made):
        with suppress(OSError):  # not every file system can
            descriptor = os.open(entry.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def finite_json(value: Any) -> Any:
    """`value` with NaN and infinities as null, since JSON has no way to write them."""
    if isinstance(value, dict):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
