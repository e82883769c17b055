"""A file or a directory on a local disk or in an object store, through `pyarrow.fs`."""

import json
import math
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from raywake.errors import DamageError, InputError, StorageError
from raywake.storage import faults
from raywake.storage.object_store import BY_SCHEME, ObjectStore, Sender
from raywake.storage.retry import RetryPolicy
from raywake.storage.transfer import (
    COPY_BYTES,
    UNFINISHED,
    Bytes,
    read_chunks,
    read_in_order,
    replace_file,
    send,
)
from raywake.storage.uri import Uri

T = TypeVar("T")
Entries = dict[str, fs.FileInfo]
REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class StoragePath:
    """The path of a file or a directory. Methods that take a `name` act on that entry of a directory.

    Transient errors are retried. A `StorageError` says that they lasted, or that the disk is full.
    """

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""  # such as "s3://"; empty on a local disk
    retry: RetryPolicy = field(default_factory=RetryPolicy, compare=False)
    store: ObjectStore | None = field(default=None, compare=False)

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "StoragePath":
        """The path for a URI, or for a local path that may be relative."""
        text = os.fspath(location)
        if "://" in text:
            uri, retry = Uri.parse(text), RetryPolicy()
            filesystem, text = _open(uri)
            if kind := BY_SCHEME.get(uri.scheme):
                return _in_store(kind(uri, filesystem, text), text.rstrip("/"), f"{uri.scheme}://", retry)
            if not isinstance(filesystem, fs.LocalFileSystem):
                return cls(filesystem, text.rstrip("/"), f"{uri.scheme}://", retry)
        return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))

    @classmethod
    def for_runs(cls, location: str, key: str = "run.dir") -> "StoragePath":
        """As `at`, but only on storage that is known to replace a file atomically and to list what it has."""
        scheme, is_uri, _ = location.partition("://")
        if is_uri and scheme not in ("file", *BY_SCHEME):
            raise InputError(
                f"{key}: a run cannot be kept on {scheme}://, where a kill could leave its files cut off. "
                "Give a directory, or an s3://, gs:// or abfs:// URI."
            )
        return cls.at(location)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.store:
            return _in_store, (self.store, self.path, self.scheme, self.retry)
        return StoragePath, (self.filesystem, self.path, self.scheme, self.retry)

    def __str__(self) -> str:
        """For messages. `address` and `uri` are for opening it again."""
        return self.store.name(self.path) if self.store else self.scheme + self.path

    @property
    def uri(self) -> str:
        """The location with all its options, and any secret among them. It must not be stored."""
        return str(self.store.uri(self.path) if self.store else self)

    @property
    def address(self) -> str:
        """The location with its options, but without secrets."""
        return str(self.store.uri(self.path).without_secrets() if self.store else self)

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

    def entries(self, recursive: bool = False) -> Entries:
        """What this directory holds, sorted by relative path. A missing directory is empty."""
        if self.store:
            listing = partial(self.store.entries, self.path, recursive)
        else:
            listing = partial(self.filesystem.get_file_info, fs.FileSelector(self.path, True, recursive))
        start = len(posixpath.join(self.path, ""))
        relative = (lambda path: path[start:]) if self.store else partial(posixpath.relpath, start=self.path)
        return dict(sorted((relative(info.path), info) for info in self._attempt(listing, "list")))

    def folders(self) -> list["StoragePath"]:
        return [self / name for name, info in self.entries().items() if info.type == fs.FileType.Directory]

    def for_each_folder(self, function: Callable[["StoragePath", Entries], T]) -> list[T]:
        """Map `function` over the subdirectories and their entries.

        Requests to an object store are slow, so there it runs in parallel, after one listing if that can be.
        """
        if self.is_local:
            return [function(folder, folder.entries()) for folder in self.folders()]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            if not (self.store and self.store.LISTS_A_TREE_AT_ONCE):
                return list(pool.map(lambda folder: function(folder, folder.entries()), self.folders()))
            inside: dict[str, Entries] = {}
            for path, info in self.entries(recursive=True).items():
                folder, _, name = path.partition("/")
                if name or not info.is_file:
                    entries = inside.setdefault(folder, {})
                    if name and "/" not in name:
                        entries[name] = info
            return list(pool.map(function, (self / folder for folder in inside), inside.values()))

    def chunks(self, name: str) -> Iterator[bytes]:
        """One try at reading a file, for an operation that is retried as a whole."""
        path = (self / name).path
        return self.store.read(path, self.retry) if self.store else read_in_order(self.filesystem, path)

    def consume(self, name: str, use: Callable[[Iterator[bytes]], T]) -> T:
        """Return `use(chunks of the file)`. After a transient error, `use` is called again from the start."""
        return (self / name)._attempt(lambda: use(self.retry.moving(self.chunks(name))), "read")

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
        self.write_from(name, lambda: chunks, sum(map(len, chunks)))

    def write_record(self, name: str, kind: str, version: int, fields: dict[str, Any]) -> None:
        record = {"format": kind, "version": version, **fields}
        self.write(name, json.dumps(finite_json(record), indent=1).encode())

    def upload(self, source: Path, name: str) -> None:
        self.write_from(name, lambda: read_chunks(source), source.stat().st_size)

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
        found = list(filter(UNFINISHED.fullmatch, names))
        for name in found:
            self.delete(name)
        return found

    def write_from(self, name: str, chunks: Callable[[], Iterable[Bytes]], size: int) -> None:
        """Write a file of `size` bytes, so that readers see the old one or the new one.

        The exception is an upload of more than one chunk, whose failure can leave a partial object.
        """
        file = self / name
        file.check_size(size)
        sender = file._sender(size)

        def write() -> None:
            try:
                sender(self.retry.moving(_sliced(chunks())))
            except FileNotFoundError as error:
                if self.store is None:
                    raise
                # An object store has no folders that could be missing.
                raise OSError(f"NoSuchBucket, or the upload was lost: {faults.summary(error)}") from None

        file._attempt(write, "write")

    def check_size(self, size: int) -> None:
        """Raise if this file cannot be so large."""
        if self.store and size > self.store.LARGEST_FILE:
            raise StorageError(
                f"{self} would have {size / 2**30:.1f} GiB, and pyarrow can write at most "
                f"{self.store.LARGEST_FILE / 2**30:.1f} GiB to one file there. Keep it on a disk."
            )

    def _sender(self, size: int) -> Sender:
        if self.store:
            return self.store.sender(self.path, size, self.retry)
        return (
            partial(replace_file, Path(self.path))
            if self.is_local
            else partial(send, self.filesystem, self.path)
        )

    def _attempt(self, operation: Callable[[], T], verb: str) -> T:
        return self.retry.attempt(operation, f"{verb} {self}")


def _open(uri: Uri) -> tuple[fs.FileSystem, str]:
    """For S3 this may be a request, which asks for the bucket's region."""
    name = uri.without_secrets()._replace(options="")

    def connect() -> tuple[fs.FileSystem, str]:
        try:
            return fs.FileSystem.from_uri(uri.escaped())
        except (pa.ArrowException, OSError) as error:
            if "AWS Error" in str(error):
                raise
            raise InputError(f"Cannot open {name}: {error}") from None

    return RetryPolicy().attempt(connect, f"open {name}")


def _in_store(store: ObjectStore, path: str, scheme: str, retry: RetryPolicy) -> StoragePath:
    return StoragePath(store.client, path, scheme, retry, store)


def _sliced(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    for chunk in chunks:
        for start in range(0, len(chunk), COPY_BYTES):
            yield memoryview(chunk)[start : start + COPY_BYTES]


def finite_json(value: Any) -> Any:
    """`value` with NaN and infinities as null, since JSON has no way to write them."""
    if isinstance(value, dict):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
